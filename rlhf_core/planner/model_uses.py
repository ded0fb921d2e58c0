"""The types in which a stage lists the models that it loads. The planner and the launcher read the same list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..config.optimisation import Optimisation
from ..config.params import Params
from ..config.tasks import Task
from ..models.files import ModelSource

#: What a model gives: log-probs, scores or sampled answers.
ModelKind = Literal["policy", "scorer", "sampler"]
#: The value of `Work.data` where an environment or an agent makes the prompts. They are planned at their limit.
EPISODES = "episodes"


@dataclass(frozen=True)
class Work:
    """The size of one call to a model, over all its ranks. A group is a prompt and its answers.

    For example, `Work("prompts", groups=64, answers=8, new_tokens=512)` is 8 sampled answers to each of 64 prompts.
    """

    #: The kind of prepared data that the groups come from.
    data: str
    groups: int
    #: The answers in each group.
    answers: int = 1
    #: The longest answer, where answers are sampled. None where they come with the data.
    new_tokens: int | None = None
    #: Whether a group's answers are compared within one forward pass. If not, a long group is cut between its answers.
    stays_whole: bool = False
    #: The most tokens that a benchmark's item and its answer may have, if the model also gets those.
    benchmark_length: int = 0
    #: The most sequences in one answer. Each call of an agent may start another.
    sequences: int = 1


@dataclass(frozen=True)
class HeldAnswers:
    """The sampled answers that the driver holds at one time."""

    #: The setting that decides how many they are.
    setting: str = ""
    answers: int = 0
    #: The bytes that each token of an answer takes in the driver's own memory, and in Ray's object store.
    private_bytes: float = 0.0
    shared_bytes: float = 0.0
    #: Whether they include the answers of the sampler's call that is under way.
    includes_current_call: bool = False


@dataclass(frozen=True)
class ModelUse:
    """One model of a stage, and what the stage does with it."""

    name: str
    source: ModelSource
    head: ModelKind
    #: What it reads without gradients or, for the sampler, writes.
    reads: Work
    #: The batch of each loss term in an optimiser step. A frozen model has none.
    learns: tuple[Work, ...] = ()
    #: The optimiser's settings, with any adapters. A frozen model has none.
    optimisation: Optimisation | None = None
    #: Whether the files hold a language model that gets a new scoring head.
    new_head: bool = False
    ema_decay: float | None = None
    #: For a policy: whether the weights of its best step so far are kept in the store.
    keeps_best: bool = False
    #: For a sampler: whether it gets the policy's weights before each of its turns.
    is_always_synced: bool = False
    #: For a sampler: what the driver holds of its answers, where that grows with the job.
    held: HeldAnswers = HeldAnswers()
    #: For a sampler: the tasks that it answers, with the stage's limits.
    tasks: tuple[Task, ...] = ()

    def max_length(self, params: Params) -> int:
        """Return the tokens of the longest prompt and answer that a sampler is started for."""
        return max(params.data.max_length + (self.reads.new_tokens or 0), self.reads.benchmark_length)


@dataclass(frozen=True)
class StageModels:
    """A stage's name and its models."""

    name: str
    #: Returns the models under given settings. It is a function because the search for remedies tries other settings.
    under: Callable[[Params], Sequence[ModelUse]]
    #: Whether the stage's last checkpoint may stay after it has finished.
    can_be_extended: bool = False


def role_of(name: str) -> str:
    """Return the block of `roles` that a model runs under. Further reward models and the judge run under `reward`."""
    if name in ("policy", "critic", "reference", "teacher", "sampler"):
        return name
    return "reward"
