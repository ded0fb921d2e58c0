"""The `ppo` stage: runs RL with any of the algorithms, and publishes the policy. The loop is in `rl/trainer.py`."""

from typing import Any

from ..diagnostics.training import NOTHING_LEARNT, why_nothing_was_learnt
from ..planner.pools import pool_of
from ..rl.extending import has_these_rates
from ..rl.state import Metrics, TrainerState, best_step
from ..rl.trainer import Trainer
from ..stage_inputs.context import Context
from ..training.export import publish_policy

OUTPUT = "models/ppo"


def run(context: Context) -> None:
    """Train the policy with RL, unless there is no reward."""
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
    _note_limits_of_layout(context, trainer.models["sampler"].engine)
    state = trainer.train()
    published_step = _publish(context, trainer, state)
    _write_results(context, state, published_step)


def _note_limits_of_layout(context: Context, engine: str) -> None:
    """Say where the layout gives less than the settings suggest."""
    ppo = context.params.ppo
    cluster = context.cluster
    if ppo.max_staleness and pool_of(cluster, "sampler") == pool_of(cluster, "policy"):
        context.report.note(
            "The sampler takes turns with the policy, so only scoring runs ahead. placement=paired separates them."
        )
    if context.plays_episodes and engine == "vllm" and not cluster.roles.sampler.lockstep:
        context.report.note(
            "vLLM's rounding depends on which episodes it batches. For an exact repeat, set roles.sampler.lockstep."
        )


def _publish(context: Context, trainer: Trainer, state: TrainerState) -> int:
    """Write the last or the best policy, and any moving average. Returns the step of the policy that was written."""
    ppo = context.params.ppo
    policy = trainer.models["policy"]
    # Exporting the average puts it in the weights' place, so a stop could not save them later.
    if context.cluster.keep_last_checkpoint or ppo.ema_decay:
        context.checkpoints.start_saving()

    step = ppo.steps
    weights = policy
    details: dict[str, Any] = {}
    best = best_step(state.rows)
    if ppo.keep == "best" and best is not None:
        context.report.note(f"Step {best} of {ppo.steps} had the best validation reward, and is published.")
        step = best
        weights = trainer.checkpoints.best_weights(best)
        details["kept_step"] = best
    if not has_these_rates(ppo, state.history):
        details["extended_at_other_rates"] = True

    publish_policy(context, weights, OUTPUT, trainer.start_folder, trainer.renderer, averaged=False, **details)
    if ppo.ema_decay:
        publish_policy(context, policy, f"{OUTPUT}/ema", trainer.start_folder, trainer.renderer, averaged=True)
    trainer.checkpoints.prune_best_weights(state)
    return step


def _write_results(context: Context, state: TrainerState, published_step: int) -> None:
    """Write the run's totals, and the metrics of the step that was published."""
    ppo = context.params.ppo
    history = state.history
    results: dict[str, Any] = {
        "steps": ppo.steps,
        "kept_step": published_step,
        "skipped_steps": sum(row.get("skipped", 0) for row in history),
        "unscored": sum(row.get("unscored", 0) for row in history),
    }
    if context.plays_episodes:
        results["failed_episodes"] = sum(row.get("failed_episodes", 0) for row in history)

    published = next(row for row in state.rows if row["step"] == published_step)
    if published_step == 0:  # the first step's answers are that policy's
        published = history[0] | published
    for name in ("reward", "kl", "length", "validation_reward"):
        if name in published:
            results[name] = published[name]
    tasks = _results_by_task(context, state, published)
    if tasks:
        results["tasks"] = tasks

    if ppo.max_staleness:
        results |= state.waits
    if state.first_validation:
        results["first_validation_reward"] = state.first_validation["validation_reward"]
    results["alarms"] = state.alarms | _final_alarms(context, state, published_step)
    context.write_results(results, history)


def _results_by_task(context: Context, state: TrainerState, published: Metrics) -> dict[str, Metrics]:
    """Return each named task's figures of the published step, and its validation reward before the first step."""
    first_validation = state.first_validation or {}
    results: dict[str, Metrics] = {}
    for task in context.tasks:
        prefix = f"task/{task.name}/"
        figures = {}
        for name in ("reward", "length", "validation_reward"):
            if prefix + name in published:
                figures[name] = published[prefix + name]
        if f"{prefix}validation_reward" in first_validation:
            figures["first_validation_reward"] = first_validation[f"{prefix}validation_reward"]
        if figures:
            results[task.name] = figures
    return results


def _final_alarms(context: Context, state: TrainerState, published_step: int) -> dict[str, dict[str, Any]]:
    """Warn if the published model is no better than the one that the run began with."""
    text = why_nothing_was_learnt(state.history, state.steps_without_signal)
    if not text and published_step == 0:
        text = "This run learnt nothing: no step validated better than step 0, so the first policy is published."
    if not text:
        return {}
    context.report.emit("warning", sign=NOTHING_LEARNT, began=1, text=text)
    return {NOTHING_LEARNT: {"began": 1, "text": text}}
