"""A reward from the user's HTTP service."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from .endpoint import DEFAULT_WAIT_SECONDS, Endpoint
from .interface import BadRewards, ExternalReward, RewardInput, checked_rewards, reward_arguments
from .timeouts import timeout_multiple

TOKEN_VARIABLE = "RLHF_REWARD_TOKEN"


class RewardService(ExternalReward):
    """Posts each batch's `RewardArguments` as JSON to a service, which answers with `{"rewards": [...]}`."""

    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        warn: Callable[[str], None],
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
    ) -> None:
        self.endpoint = Endpoint("reward service", url, TOKEN_VARIABLE, timeout, retries, wait_seconds, warn)

    def __call__(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        return asyncio.run(self._request_rewards(inputs))

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Raise if the service does not score the first batch. A service that has never worked is not waited for."""
        self.endpoint.is_on_trial = True
        self(batches[0])

    def close(self) -> None:
        """Stop waiting for the service."""
        self.endpoint.close()

    async def _request_rewards(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        def read_rewards(reply: Any) -> list[float | None]:
            if not isinstance(reply, dict) or "rewards" not in reply:
                raise BadRewards('did not answer with JSON of the form {"rewards": [...]}')
            return checked_rewards(reply["rewards"], len(inputs))

        body = reward_arguments(inputs)
        async with self.endpoint.client() as client:
            return await self.endpoint.post(client, body, read_rewards, timeout_multiple(len(inputs)))
