"""The description of an agent that the driver sends to the samplers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class AgentSpec:
    """The user's agent and its limits, in a form that can be sent to a sampler on any node."""

    #: The value of `ppo.agent` or of a task's, such as `("python", "agent.py")`.
    command: tuple[str, ...]
    root: Path
    #: The content of the workspace's files that the command names, and of the local modules that those import.
    files: Mapping[Path, bytes]
    max_turns: int
    max_turn_tokens: int | None
    #: The largest number of tokens in the first request.
    prompt_limit: int
    #: The time limit of an episode, without the time in which it waits for the policy.
    seconds: float
    #: The most episodes that one engine of the sampler runs at once.
    at_once: int
    #: Whether the reward that the agent prints is the only one that the task has.
    gives_only_reward: bool = False
    #: Whether the algorithm passes credit back along an episode's tokens, so that their order has to be that of time.
    needs_time_order: bool = False
