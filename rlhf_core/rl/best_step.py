"""The weights of an RL run's best validated step. They lie beside its checkpoints, for as long as one needs them."""

from collections.abc import Mapping, Sequence
from functools import partial

from ..runtime.threads import side_by_side
from ..stage_inputs.context import Context
from ..storage.store import TRANSFERS, Store
from ..training.export import export_to_store
from ..workers.remote import RemoteModel
from .learner import TrainerState

PREFIX = "model-"
History = Sequence[Mapping[str, float]]


def best_step(history: History) -> int | None:
    """The step with the highest validation reward. Of equal ones it is the first, which has moved least."""
    validated = [row for row in history if "validation_reward" in row]
    return int(max(validated, key=lambda row: row["validation_reward"])["step"]) if validated else None


class BestStep:
    def __init__(self, context: Context) -> None:
        self.context, self.checkpoints = context, context.checkpoints

    def place(self, step: int | None) -> Store:
        return self.checkpoints.place / f"{PREFIX}{step}"

    def save(self, policy: RemoteModel, step: int) -> None:
        self.context.report.emit("activity", name="keeping the best step")
        self.place(step).remove()
        export_to_store(self.context, policy, self.place(step))

    def adopt(self, other_run: Store, history: History) -> None:
        """Copy the best weights of the run that this one goes on from."""
        place = self.place(best_step(history))
        files = (other_run / place.name).children()
        side_by_side([partial(file.duplicate, place / file.name) for file in files], TRANSFERS)

    def prune(self, history: History) -> None:
        """Delete the weights of the steps that are the best neither now nor in any checkpoint."""
        histories = [history, *(TrainerState.of(saved).rows for saved in self.checkpoints.states())]
        needed = {self.place(best_step(each)) for each in histories}
        for place in self.checkpoints.place.children():
            if place.name.startswith(PREFIX) and place not in needed:
                place.remove()
