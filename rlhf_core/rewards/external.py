"""The rewards that are not models of ours: functions, services and judges. A bad or late one is never taken as 0."""

from collections.abc import Callable
from pathlib import Path

from ..config.cluster import Cluster
from ..config.reward_kinds import kind_of
from .function import RewardFunction
from .interface import ExternalReward, RewardInput
from .judge import LlmJudge
from .service import RewardService

__all__ = ["ExternalReward", "LlmJudge", "RewardFunction", "RewardInput", "RewardService", "open_reward"]


def open_reward(root: Path, source: str, cluster: Cluster, warn: Callable[[str], None]) -> ExternalReward:
    """Load the reward that a setting names. The caller closes it."""
    timeout = cluster.reward_timeout_seconds
    retries = cluster.reward_retries
    wait_seconds = cluster.reward_wait_seconds
    kinds: dict[str, Callable[[], ExternalReward]] = {
        "function": lambda: RewardFunction(root, source, timeout, cluster.reward_processes, warn),
        "service": lambda: RewardService(source, timeout, retries, warn, wait_seconds),
        "judge": lambda: LlmJudge(root, source, timeout, retries, cluster.judge_requests, warn, wait_seconds),
    }
    reward = kinds[kind_of(source)]()
    if isinstance(reward, RewardService | LlmJudge):
        reward.endpoint.has_had_trial = cluster.reward_trial
    return reward
