"""What an RL run stores as it goes: its checkpoints, the weights of its best step, and its sampled answers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any

from ..runtime.threads import run_in_threads
from ..stage_inputs.context import Context
from ..storage.samples import VALIDATION, Answer, Outcome, sample_log
from ..storage.store import TRANSFERS, Store
from ..training.export import export_to_store
from .curriculum import DifficultyCurriculum
from .extending import has_these_rates, starting_points
from .rollout_source import RolloutSource
from .state import TrainerState, best_step
from .validation import Validation, ValidationResult

#: The weights of a best step lie beside the checkpoints, in a folder with this prefix.
BEST_PREFIX = "model-"


class TrainerCheckpoints:
    """Saves and restores the RL loop."""

    def __init__(
        self, context: Context, models: Mapping[str, Any], rollout_source: RolloutSource, validation: Validation
    ) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.checkpoints = context.checkpoints
        self.policy = models["policy"]
        self.in_flight = rollout_source.in_flight
        self._restored_steps = 0

        #: The parts of a checkpoint besides the driver's state.
        self.parts = {name: model for name, model in models.items() if name in ("policy", "critic")}
        if self.ppo.max_staleness:
            self.parts["in_flight"] = self.in_flight
        if isinstance(rollout_source.prompt_source, DifficultyCurriculum):
            self.parts["curriculum"] = rollout_source.prompt_source

        # Each step and each validation writes a file of answers, and the files share `samples_mib` evenly.
        self.sample_log = sample_log(context.root, context.inputs)
        files = self.ppo.steps + len(validation.steps)
        self.bytes_per_sample_file = int(context.cluster.samples_mib * 2**20) // files

    def restore(self) -> TrainerState:
        """Load the newest checkpoint of this run, or of a shorter one. With none, return a new state."""
        context = self.context
        self.checkpoints.others += starting_points(context)
        self._restored_steps, saved = self.checkpoints.restore(self.parts)
        state = TrainerState(self.ppo.first_kl_coef)
        if saved:
            state = TrainerState.from_checkpoint(saved)

        origin = self._origin()
        earlier_log = sample_log(context.root, context.store.run_at(origin).inputs or context.inputs)
        self.sample_log.begin(earlier_log, state.steps_done, self.bytes_per_sample_file)
        if origin != self.checkpoints.place:
            self._copy_best_weights(origin, state)

        if not has_these_rates(self.ppo, state.history):
            context.report.note(
                f"The first steps had the warm-up or decay of a run of another length, so the result will differ from "
                f"one run of {self.ppo.steps}. ppo.extend=restart gives that one."
            )
        for sign, alarm in state.alarms.items():
            context.report.emit("warning", sign=sign, **alarm)
        return state

    def changing_weights(self) -> AbstractContextManager[None]:
        """Return a block whose end a request to stop waits for. It must end with `offer`."""
        return self.checkpoints.taking_step()

    def offer(self, state: TrainerState) -> None:
        """Make this the state that a stop saves, and start to save it now if a checkpoint is due."""
        self.in_flight.advance(state.steps_done)
        is_last = state.steps_done == self.ppo.steps
        self.checkpoints.offer(state.steps_done, asdict(state), self.parts, is_last=is_last)

    def offer_final(self, state: TrainerState) -> None:
        """Offer the last step again, now with its validation, unless this run's own checkpoint holds it already."""
        has_trained = self._restored_steps < self.ppo.steps
        if has_trained or self._origin() != self.checkpoints.place:
            self.offer(state)

    def log_answers(self, kind: str, step: int, answers: Sequence[Answer], outcomes: Sequence[Outcome]) -> None:
        """Keep the answers of a step or a validation, for `rlhf samples`."""
        if self.bytes_per_sample_file:
            self.sample_log.write_outcomes(kind, step, outcomes)
        self.sample_log.write(kind, step, answers, self.bytes_per_sample_file)

    def keep_validation(self, result: ValidationResult, state: TrainerState) -> None:
        """Log a validation's answers. Under `ppo.keep: best`, also store the policy if it beats all earlier ones."""
        self.log_answers(VALIDATION, result.step, result.answers, result.outcomes)
        if result.is_best and self.ppo.keep == "best":
            self.prune_best_weights(state)
            self.context.report.emit("activity", name="keeping the best step")
            place = self.best_weights(result.step)
            place.remove()
            export_to_store(self.context, self.policy, place)

    def best_weights(self, step: int | None) -> Store:
        """Return where the weights of a best step are stored."""
        return self.checkpoints.place / f"{BEST_PREFIX}{step}"

    def prune_best_weights(self, state: TrainerState) -> None:
        """Delete the weights of steps that are the best neither in this state nor in that of any checkpoint."""
        states = [state]
        states += [TrainerState.from_checkpoint(saved) for saved in self.checkpoints.states()]
        needed = {self.best_weights(best_step(each.rows)) for each in states}
        for place in self.checkpoints.place.children():
            if place.name.startswith(BEST_PREFIX) and place not in needed:
                place.remove()

    def _origin(self) -> Store:
        """Return the folder of the run whose checkpoint was restored. With no checkpoint, that is this run's."""
        if self.checkpoints.restored_from:
            return self.checkpoints.restored_from.parent
        return self.checkpoints.place

    def _copy_best_weights(self, other_run: Store, state: TrainerState) -> None:
        place = self.best_weights(best_step(state.rows))
        files = (other_run / place.name).children()
        run_in_threads([partial(file.duplicate, place / file.name) for file in files], TRANSFERS)
