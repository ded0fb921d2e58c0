"""The RL loop of every algorithm: sample, score, learn, validate and save."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..algorithms.advantages import adapted_kl_coef
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..diagnostics import throughput
from ..diagnostics.collapse import Watch
from ..diagnostics.training import NOTHING_LEARNT, require_finite, why_nothing_was_learnt
from ..errors import RunError
from ..planner.model_uses import role_of
from ..planner.pools import pool_of, pool_sizes
from ..rl.best_step import BestStep, best_step
from ..rl.extending import has_these_rates, learning_rate, starting_points
from ..rl.learner import Learner, TrainerState
from ..rl.rollout_source import RolloutSource
from ..rl.scoring import training_rewards
from ..rl.sync_check import require_small_gap, sync_tolerance
from ..rl.validation import Validation
from ..stage_inputs.context import Context
from ..storage.samples import TRAINING, VALIDATION, sample_log
from ..training.export import publish_policy

OUTPUT = "models/ppo"
#: The figures of a step that its progress line has.
SHOWN = ("reward", "kl", "length", "turns", "bad_calls", "failed_episodes")
#: A run stops if none of its first so many steps has a reward.
MOST_UNSCORED_STEPS = 20


class Trainer:
    def __init__(self, context: Context) -> None:
        self.context, self.ppo = context, context.params.ppo
        self.start = context.root / context.sources.start.name
        self.renderer = Renderer(load_tokenizer(self.start))
        rewards = training_rewards(context, self.renderer)
        self.validation = Validation(context, self.renderer, rewards)
        context.checkpoints.others += starting_points(context)
        self.remotes = context.start(**rewards.specs)
        self.policy = self.remotes["policy"]
        self.source = RolloutSource(context, self.remotes, self.renderer, rewards)
        self.learners = {name: remote for name, remote in self.remotes.items() if name in ("policy", "critic")}
        if self.ppo.max_staleness:
            self.learners["in_flight"] = self.source.in_flight
        self.learner = Learner(context, self.remotes, self.renderer, rewards)
        self.state = TrainerState(self.ppo.first_kl_coef)
        self.best = BestStep(context)
        self.watch = Watch(self.ppo, sync_tolerance(context))
        self.samples = sample_log(context.root, context.inputs)
        files = self.ppo.steps + sum(map(self.validation.is_due, range(self.ppo.steps + 1)))
        self.room_for_samples = int(context.cluster.samples_mib * 2**20) // files

    def restore(self) -> int:
        """Load the newest checkpoint of this run, or of a shorter one. Returns the steps that are done."""
        context, checkpoints = self.context, self.context.checkpoints
        done, saved = checkpoints.restore(self.learners)
        self.state = TrainerState.of(saved) if saved else self.state
        origin = checkpoints.restored_from.parent if checkpoints.restored_from else checkpoints.place
        earlier = sample_log(context.root, context.store.run_at(origin).inputs or context.inputs)
        self.samples.begin(earlier, done, self.room_for_samples)
        if origin != checkpoints.place:
            self.best.adopt(origin, self.state.rows)
        if not has_these_rates(self.ppo, self.state.history):
            context.report.note(
                f"The first steps had the warm-up or decay of a run of another length, so the result will differ from "
                f"one run of {self.ppo.steps}. ppo.extend=restart gives that one."
            )
        for sign, alarm in self.state.alarms.items():
            context.report.emit("warning", sign=sign, **alarm)
        return done

    def offer_checkpoint(self) -> None:
        done = len(self.state.history)
        self.source.in_flight.advance(done)
        self.context.checkpoints.offer(done, asdict(self.state), self.learners, is_last=done == self.ppo.steps)

    def speed(self, tokens: int, seconds: float) -> dict[str, float]:
        """Measure the policy's updates, and the whole step over all of the stage's devices."""
        devices = sum(pool_sizes(self.context.cluster, map(role_of, self.remotes)).values())
        speed = throughput.learning_speed(self.policy.take_effort())
        return speed | {"step_tokens_per_device_second": tokens / seconds / devices}

    def require_some_reward(self) -> None:
        """Stop a run whose reward applies to nothing. It may well apply to none of the prompts of a single step."""
        history = self.state.history
        if len(history) >= min(self.ppo.steps, MOST_UNSCORED_STEPS) and not any("reward" in row for row in history):
            raise RunError(
                f"None of the answers of {len(history)} steps has a reward: each function gave None, or they failed."
            )

    def end_step(self, row: dict[str, float], tokens: int, began: float) -> None:
        """Check a step's statistics, update what follows from them, and report them."""
        context, ppo = self.context, self.ppo
        require_finite(int(row["step"]), row, context.precision)
        require_small_gap(context, row["sampler_gap"])
        if ppo.ema_decay:
            self.policy.update_average()
        if ppo.kl_target:
            self.state.kl_coef = adapted_kl_coef(
                self.state.kl_coef, row["kl"], ppo.kl_target, ppo.rollout_batch_size, ppo.kl_horizon
            )
        self.state.history.append(row)
        self.require_some_reward()
        waits = self.source.take_waits()
        self.state.waits = {name: self.state.waits.get(name, 0) + seconds for name, seconds in waits.items()}
        seconds = time.monotonic() - began
        speed = self.speed(tokens, seconds)
        context.report.emit("step", values=row | waits | speed)
        shown = {name: row[name] for name in SHOWN if name in row}
        context.report.advance(1, shown | {"answers/s": ppo.rollout_batch_size / seconds} | throughput.shown(speed))
        for alarm in self.watch.alarms(self.state.history):
            if alarm.sign not in self.state.alarms:
                self.state.alarms[alarm.sign] = {"began": alarm.began, "text": alarm.text}
                context.report.emit("warning", **asdict(alarm))

    def take_step(self, step: int) -> None:
        began = time.monotonic()
        experience, row, answers = self.learner.collect(step, self.source.take(step), self.state)
        self.samples.write(TRAINING, step + 1, answers, self.room_for_samples)
        tokens = sum(group.unshared_tokens for group in experience.groups)
        with self.context.checkpoints.taking_step():
            row |= self.learner.learn(step, experience, self.state)
            self.end_step({"step": step + 1, "learning_rate": learning_rate(self.ppo, step), **row}, tokens, began)
            self.offer_checkpoint()

    def validate(self, done: int) -> None:
        """Validate the policy after `done` steps, if that is due and no checkpoint has brought the result."""
        state = self.state
        if not self.validation.is_due(done) or (done and "validation_reward" in state.history[-1]):
            return
        statistics, answers = self.validation(self.remotes, done)
        self.samples.write(VALIDATION, done, answers, self.room_for_samples)
        validated = {"step": done, **statistics}
        is_best = best_step([*state.rows, validated]) == done
        if is_best and self.ppo.keep == "best":
            self.best.prune(state.rows)
            self.best.save(self.policy, done)
        if done:
            state.history[-1] = state.history[-1] | validated
        else:
            state.first_validation = validated
        self.context.report.emit("step", values=validated)
        remark = ", the best so far" if is_best else ""
        self.context.report.note(f"Validation reward after step {done}: {statistics['validation_reward']:.3g}{remark}.")

    def train(self) -> None:
        done = self.restore()
        self.context.report.phase("training", self.ppo.steps, "steps", done)
        self.validate(done)
        for step in range(done, self.ppo.steps):
            self.take_step(step)
            self.validate(step + 1)
        restored = self.context.checkpoints.restored_from
        if done < self.ppo.steps or (restored and restored.parent != self.context.checkpoints.place):
            self.offer_checkpoint()  # now with the last validation

    def publish(self) -> None:
        context, ppo, history = self.context, self.ppo, self.state.history
        # The average will take the weights' place, so a stop could not save them later.
        if context.cluster.keep_last_checkpoint or ppo.ema_decay:
            context.checkpoints.start_saving()
        kept = best_step(self.state.rows) if ppo.keep == "best" else None
        details = {} if kept is None else {"kept_step": kept}
        if kept is not None:
            context.report.note(f"Step {kept} of {ppo.steps} had the best validation reward, and is published.")
        if not has_these_rates(ppo, history):
            details["extended_at_other_rates"] = True
        weights = self.policy if kept is None else self.best.place(kept)
        publish_policy(context, weights, OUTPUT, self.start, self.renderer, averaged=False, **details)
        if ppo.ema_decay:
            publish_policy(context, self.policy, f"{OUTPUT}/ema", self.start, self.renderer, averaged=True)
        self.best.prune(self.state.rows)
        self.write_results(ppo.steps if kept is None else kept)

    def final_alarms(self, kept: int) -> dict[str, dict[str, Any]]:
        """Warn if the published model is no better than the one that the run began with."""
        text = why_nothing_was_learnt(self.state.history, self.state.steps_without_signal)
        if not text and kept == 0:
            text = "This run learnt nothing: no step validated better than step 0, so the first policy is published."
        if not text:
            return {}
        self.context.report.emit("warning", sign=NOTHING_LEARNT, began=1, text=text)
        return {NOTHING_LEARNT: {"began": 1, "text": text}}

    def write_results(self, kept: int) -> None:
        context, ppo, history = self.context, self.ppo, self.state.history
        row = next(row for row in self.state.rows if row["step"] == kept)
        if kept == 0:  # the first step's answers are that policy's
            row = history[0] | row
        figures: dict[str, float] = {
            name: row[name] for name in ("reward", "kl", "length", "validation_reward") if name in row
        }
        skipped, unscored = (sum(row.get(name, 0) for row in history) for name in ("skipped", "unscored"))
        counts = {"steps": ppo.steps, "kept_step": row["step"], "skipped_steps": skipped, "unscored": unscored}
        if ppo.environment:
            counts["failed_episodes"] = sum(row["failed_episodes"] for row in history)
        if ppo.max_staleness:
            figures |= self.state.waits
        if self.state.first_validation:
            figures["first_validation_reward"] = self.state.first_validation["validation_reward"]
        alarms = self.state.alarms | self.final_alarms(kept)
        context.write_results({**counts, **figures, "alarms": alarms}, history)


def _limits(context: Context, engine: str) -> Iterator[str]:
    """Say where the layout gives less than the settings suggest."""
    ppo, cluster = context.params.ppo, context.cluster
    if ppo.max_staleness and pool_of(cluster, "sampler") == pool_of(cluster, "policy"):
        yield "The sampler takes turns with the policy, so only scoring runs ahead. placement=paired separates them."
    if ppo.environment and engine == "vllm" and not cluster.roles.sampler.lockstep:
        yield "vLLM's rounding depends on which episodes it batches. For an exact repeat, set roles.sampler.lockstep."


def run(context: Context) -> None:
    if not context.uses:
        context.report.note("Skipped: there is no reward to optimise.")
        context.write_record(OUTPUT, skipped=True)
        context.write_results({"skipped": True}, [])
        return
    ppo = context.params.ppo
    if ppo.kl_coef is None and ppo.kl_penalty is None and not ppo.needs.kl_penalty:
        context.report.note(
            f"{ppo.algorithm} has no KL penalty. ppo.kl_coef adds one, and ppo.report_kl=true only measures the KL."
        )
    trainer = Trainer(context)
    for note in _limits(context, trainer.remotes["sampler"].engine):
        context.report.note(note)
    trainer.train()
    trainer.publish()
