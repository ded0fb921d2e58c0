"""The plain data that the driver and the workers send each other."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..config.cluster import Layout, SamplerRole
from ..config.optimisation import Optimisation
from ..planner.pools import Transport
from ..storage.store import Store
from ..trajectories import Group, SamplingRequest, Trajectory

if TYPE_CHECKING:
    from ..algorithms.objectives import Objective


@dataclass(frozen=True)
class ModelSpec:
    """What a `ModelWorker` loads, and how it trains it."""

    files: Store
    kind: Literal["policy", "scorer"]
    layout: Layout
    #: None for a model that is not trained.
    optimisation: Optimisation | None = None
    #: The files hold a language model, which gets a new scoring head.
    new_head: bool = False
    #: For the first values of a new head and of LoRA adapters.
    seed: int = 0
    #: The decay of the weights' moving average. None keeps no average.
    ema_decay: float | None = None

    @property
    def is_quantised(self) -> bool:
        """Whether the frozen weights are held in 4 bits, as in QLoRA."""
        return bool(self.optimisation and self.optimisation.lora.quantize)


@dataclass(frozen=True)
class ClassifierSpec:
    """What a `ClassifierWorker` loads, and how it reads a score from it."""

    files: Store
    layout: Layout
    #: The label that scores 1, all others scoring 0. None reads the model's single output.
    label: int | None = None


@dataclass(frozen=True)
class SamplerSpec:
    """What a sampler's engine loads, and how new weights reach it."""

    files: Store
    role: SamplerRole
    #: The longest prompt and answer together.
    max_length: int
    transport: Transport = "store"
    #: A sync comes before each of its turns, so it need not keep its weights while it sleeps.
    is_always_synced: bool = False


@dataclass(frozen=True)
class TrainingExample:
    """A group, and the other inputs of its objective."""

    group: Group
    #: Such as advantages or a reference model's log-probs: one value per trained token, or per answer.
    given: dict[str, np.ndarray] = field(default_factory=dict)

    def only(self, *answers: int) -> "TrainingExample":
        """Keep these of the group's answers. If those are not all, `given` must hold a value per trained token."""
        if len(answers) == len(self.group.answers):
            return self

        boundaries = np.cumsum(self.group.trained_lengths)[:-1]
        kept = {}
        for name, values in self.given.items():
            by_answer = np.split(values, boundaries)
            kept[name] = np.concatenate([by_answer[answer] for answer in answers])
        return TrainingExample(self.group.only(*answers), kept)


@dataclass(frozen=True)
class LossTask:
    """One term of an optimiser step's loss: an objective, and the examples that it is computed on."""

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

    #: For each trained token: a policy's log-prob, or a scorer's value.
    tokens: np.ndarray
    #: A scorer's value at the answer's end.
    score: float | None


@dataclass(frozen=True)
class SamplingJob:
    """One call's requests, divided into the items that an engine takes from the queue at a time."""

    #: It tells this call's queue from the others'.
    name: str
    items: list[list[SamplingRequest]]

    @property
    def sizes(self) -> list[int]:
        """Each item's number of answers."""
        sizes = []
        for requests in self.items:
            sizes.append(sum(len(request.seeds) for request in requests))
        return sizes


#: An engine's result. By the number of each item that it took: the answers to each of the item's requests.
AnswersByItem = dict[int, list[list[Trajectory]]]

#: Tensors by name, each as raw bytes with its shape and type, which Ray passes without a copy.
Bucket = dict[str, tuple[np.ndarray, tuple[int, ...], str]]
