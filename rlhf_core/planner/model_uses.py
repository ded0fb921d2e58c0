"""How a stage says which models it loads. The memory plan and the launcher read the same list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..config.optimisation import Optimisation
from ..config.params import Params
from ..models.files import ModelSource

Head = Literal["policy", "scorer", "sampler"]
#: Stands for the kind of data where an environment makes the prompts, which are then planned at their limit.
EPISODES = "episodes"


@dataclass(frozen=True)
class Work:
    """The size of one call to a model, over all its ranks. A group is a prompt and its answers."""

    #: The kind of prepared data that the groups come from.
    data: str
    groups: int
    answers: int = 1
    #: The longest answer, where answers are sampled. None where they come with the data.
    new_tokens: int | None = None
    #: A group's answers are compared within one forward pass. Otherwise a long group is cut between its answers.
    stays_whole: bool = False


@dataclass(frozen=True)
class Held:
    """The sampled answers that the driver holds at one time, and the setting that says how many those are."""

    setting: str = ""
    answers: int = 0
    #: For each token of an answer: in the driver's own memory, and in Ray's object store.
    private_bytes: float = 0.0
    shared_bytes: float = 0.0
    #: They include the answers of the sampler's call that is under way.
    is_whole_call: bool = False


@dataclass(frozen=True)
class ModelUse:
    """One model of a stage."""

    name: str
    source: ModelSource
    head: Head
    #: What it reads without gradients or, for the sampler, writes.
    reads: Work
    #: The terms of an optimiser step, and the optimiser's settings with any adapters. A frozen model has neither.
    learns: tuple[Work, ...] = ()
    optimisation: Optimisation | None = None
    #: The files hold a language model, which gets a new scoring head.
    new_head: bool = False
    ema_decay: float | None = None
    #: Of a policy: the weights of its best step so far are kept in the store.
    keeps_best: bool = False
    #: Of a sampler: it gets the policy's weights before each of its turns.
    is_always_synced: bool = False
    #: Of a sampler: what the driver holds of its answers, where that grows with the job.
    held: Held = Held()

    def max_length(self, params: Params) -> int:
        """The longest prompt and answer that a sampler is started for."""
        return params.data.max_length + (self.reads.new_tokens or 0)


@dataclass(frozen=True)
class StageModels:
    """A stage's models as a function of the settings, since the search for remedies tries other settings."""

    name: str
    under: Callable[[Params], Sequence[ModelUse]]
    #: Its last checkpoint may stay after it has finished.
    can_be_extended: bool = False


def role_of(name: str) -> str:
    """The block of `roles` that a model runs under. Further reward models and the judge run under `reward`."""
    return name if name in ("policy", "critic", "reference", "teacher", "sampler") else "reward"
