"""Opens the reward function, reward service or LLM judge that a setting names.

A reward that is invalid or late is never taken as 0.
"""

from collections.abc import Callable
from pathlib import Path

from ..config.cluster import Cluster
from ..config.reward_kinds import reward_kind_of
from .function import RewardFunction
from .interface import ExternalReward
from .judge import LlmJudge
from .service import RewardService


def open_reward(root: Path, source: str, cluster: Cluster, warn: Callable[[str], None]) -> ExternalReward:
    """Open the reward that `source` names. The caller must close it."""
    timeout = cluster.reward_timeout_seconds
    retries = cluster.reward_retries
    wait_seconds = cluster.reward_wait_seconds
    openers: dict[str, Callable[[], ExternalReward]] = {
        "function": lambda: RewardFunction(root, source, timeout, cluster.reward_processes, warn),
        "service": lambda: RewardService(source, timeout, retries, warn, wait_seconds),
        "judge": lambda: LlmJudge(root, source, timeout, retries, cluster.judge_requests, warn, wait_seconds),
    }
    reward = openers[reward_kind_of(source)]()

    if isinstance(reward, RewardService | LlmJudge):
        reward.endpoint.has_had_trial = cluster.reward_trial
    return reward
