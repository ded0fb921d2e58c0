"""What the driver and the workers say to each other. Plain data."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..config.cluster import Layout, SamplerRole
from ..config.optimisation import Optimisation
from ..planner.pools import Transport
from ..storage.store import Store
from ..trajectories import Group, SamplingRequest

if TYPE_CHECKING:
    from ..algorithms.objectives import Objective


@dataclass(frozen=True)
class ModelSpec:
    files: Store
    kind: Literal["policy", "scorer"]
    layout: Layout
    #: None for a model that is not trained.
    optimisation: Optimisation | None = None
    #: The files hold a language model, which gets a new scoring head.
    new_head: bool = False
    seed: int = 0
    ema_decay: float | None = None

    @property
    def is_quantised(self) -> bool:
        return bool(self.optimisation and self.optimisation.lora.quantize)


@dataclass(frozen=True)
class ClassifierSpec:
    files: Store
    layout: Layout
    #: The label that scores 1, all others scoring 0. None reads the model's single output.
    label: int | None = None


@dataclass(frozen=True)
class SamplerSpec:
    files: Store
    role: SamplerRole
    #: The longest prompt and answer together.
    max_length: int
    transport: Transport = "store"
    #: A sync comes before each of its turns, so it need not keep its weights while it sleeps.
    is_always_synced: bool = False


@dataclass(frozen=True)
class TrainingExample:
    """A group, and what its objective needs to be given: one value per trained token, or per answer."""

    group: Group
    given: dict[str, np.ndarray] = field(default_factory=dict)

    def only(self, *answers: int) -> "TrainingExample":
        """Keep these of the group's answers. If those are not all, `given` must hold a value per trained token."""
        if len(answers) == len(self.group.answers):
            return self
        ends = np.cumsum(self.group.trained_lengths)[:-1]
        given = {}
        for name, values in self.given.items():
            by_answer = np.split(values, ends)
            given[name] = np.concatenate([by_answer[number] for number in answers])
        return TrainingExample(self.group.only(*answers), given)


@dataclass(frozen=True)
class LossTask:
    """One term of an optimiser step's loss."""

    objective: "Objective"
    examples: list[TrainingExample]
    temperature: float = 1.0
    #: The model keeps what its forward passes gave, for `RemoteModel.step_with_outputs`.
    keeps_outputs: bool = False
    #: The objective reads the policy's entropy at each token.
    with_entropy: bool = False


@dataclass(frozen=True)
class AnswerOutput:
    """A model's output for one answer."""

    tokens: np.ndarray
    score: float | None


@dataclass(frozen=True)
class SamplingJob:
    """One call's requests, in the items that an engine takes from the queue at a time."""

    #: It tells this call's queue from the others'.
    name: str
    items: list[list[SamplingRequest]]

    @property
    def sizes(self) -> list[int]:
        """Each item's number of answers."""
        return [sum(len(request.seeds) for request in item) for item in self.items]


#: Tensors as raw bytes with their shape and type, which Ray passes without a copy.
Bucket = dict[str, tuple[np.ndarray, tuple[int, ...], str]]
