"""What the RL loop carries from step to step, and stores in each checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..config.tasks import UNNAMED

#: One step's metrics, by name.
Metrics = dict[str, float]


@dataclass
class TrainerState:
    """The driver's state. It holds no random generator or data position, since both follow from the step's number."""

    #: The weight of the KL penalty. It changes only under `ppo.kl_target`.
    kl_coef: float
    #: The count, mean and variance of each task's rewards so far, for `ppo.normalise_reward`.
    moments: dict[str, list[Any]] = field(default_factory=dict)
    #: The metrics of each finished step, with those of its validation.
    history: list[Metrics] = field(default_factory=list)
    #: The validation of the policy that the run began with.
    first_validation: Metrics | None = None
    #: The number of steps in which the rewards gave no answer an advantage over another.
    steps_without_signal: int = 0
    #: The signs of collapse that have been seen. Each has the step where it `began`, and its `text`.
    alarms: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The seconds that the learner and the sampler have waited in all.
    waits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, saved: Mapping[str, Any]) -> Self:
        """Read the state from a checkpoint, ignoring keys that it does not have."""
        names = [attribute.name for attribute in dataclasses.fields(cls)]
        values = {name: saved[name] for name in names if name in saved}
        if isinstance(values.get("moments"), list):  # checkpoints from before tasks hold one task's
            values["moments"] = {UNNAMED: values["moments"]}
        return cls(**values)

    @property
    def steps_done(self) -> int:
        """The number of finished steps."""
        return len(self.history)

    @property
    def rows(self) -> list[Metrics]:
        """The history, after a row for step 0 if the first policy was validated."""
        if self.first_validation:
            return [self.first_validation, *self.history]
        return self.history

    def add_validation(self, metrics: Metrics) -> None:
        """Add a validation's metrics to those of the last step."""
        if self.history:
            self.history[-1] = self.history[-1] | metrics
        else:
            self.first_validation = metrics


def best_step(rows: Sequence[Mapping[str, float]]) -> int | None:
    """Return the step with the highest validation reward. A tie goes to the earliest, which has moved least."""
    validated = [row for row in rows if "validation_reward" in row]
    if not validated:
        return None
    best = max(validated, key=lambda row: row["validation_reward"])
    return int(best["step"])
