"""A reward from the user's HTTP service."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from .endpoint import DEFAULT_WAIT_SECONDS, Endpoint
from .interface import BadRewards, ExternalReward, RewardInput, checked, columns_of, timeouts_for

TOKEN_VARIABLE = "RLHF_REWARD_TOKEN"


class RewardService(ExternalReward):
    """It is POSTed the lists of `columns_of` as JSON, and answers `{"rewards": [...]}`."""

    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        warn: Callable[[str], None],
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
    ) -> None:
        self.endpoint = Endpoint("reward service", url, TOKEN_VARIABLE, timeout, retries, wait_seconds, warn)

    async def _ask(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        def read(reply: Any) -> list[float | None]:
            if not isinstance(reply, dict) or "rewards" not in reply:
                raise BadRewards('did not answer with JSON of the form {"rewards": [...]}')
            return checked(reply["rewards"], len(episodes))

        async with self.endpoint.client() as client:
            return await self.endpoint.post(client, columns_of(episodes), read, timeouts_for(len(episodes)))

    def __call__(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        return asyncio.run(self._ask(episodes))

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        self.endpoint.is_on_trial = True
        self(batches[0])

    def close(self) -> None:
        self.endpoint.close()
