"""The answers of an RL step, a validation or an evaluation, in one form for the command and the report."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.errors import InputError
from rlhf_core.storage.samples import TRAINING, VALIDATION, Answer, SampleLog, by_reward, sample_log, sample_logs
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.dvc.repository import freshness, stages_up_to

EVALUATIONS = ("evaluate_ppo", "evaluate_dpo")
ENDINGS = {
    "done": "done",
    "max_turns": "reached ppo.max_turns",
    "max_new_tokens": "reached ppo.max_new_tokens",
    "crashed": "the environment failed",
    "timeout": "the environment timed out",
}


@dataclass(frozen=True)
class Shown:
    title: str
    step: int | None
    #: How many answers there were, and those that are stored, the best first.
    sampled: int
    answers: list[Answer]
    notice: str | None = None

    def extremes(self, count: int) -> list[tuple[int, Answer]]:
        """The `count` best answers and then the `count` worst, each with its place among the stored ones."""
        ranked = list(enumerate(self.answers, start=1))
        return [*ranked[:count], *reversed(ranked[count:][-count:])]


def figures_of(answer: Answer) -> str:
    """Put an answer's scores on one line."""
    parts = ", ".join(f"{name} {value:.3g}" for name, value in answer.get("parts", {}).items())
    reward = "unscored" if answer["reward"] is None else f"reward {answer['reward']:.3g}"
    figures = [f"{reward} ({parts})" if parts else reward]
    figures += [f"{name} {answer[name]:.3g}" for name in ("judge", "kl") if answer.get(name) is not None]
    length = "1 token" if answer["length"] == 1 else f"{answer['length']} tokens"
    figures.append(length if answer["finished"] else f"{length}, cut off")
    if "turns" in answer:
        figures.append(f"turns {answer['turns']}, bad calls {answer['bad_calls']}, {ENDINGS[answer['ending']]}")
    return "; ".join([*figures, *filter(None, [answer.get("problem")])])


def current_log(root: Path) -> SampleLog | None:
    """The answers of the RL run that has the workspace's present settings and inputs."""
    with suppress(InputError):  # an input is missing
        log = sample_log(root, input_hashes(root, "ppo"))
        return log if log.steps() else None
    return None


def of_step(log: SampleLog, step: int, kind: str = TRAINING, notice: str | None = None) -> Shown:
    stored = log.read(kind, step)
    title = f"Step {step}" if kind == TRAINING else f"Validation after step {step}"
    return Shown(title, step, stored.sampled, by_reward(stored.answers), notice)


def of_rl(root: Path, step: int | None, validation: bool) -> Shown:
    """Read one step of the current RL run or, if that has none, of the latest. By default it is the last step."""
    log, notice = current_log(root), None
    if log is None:
        log = next((log for log in sample_logs(root) if log.steps()), None)
        notice = "No step has finished with the present settings and inputs. These answers are of an earlier run."
    if log is None:
        raise InputError("No answers of ppo are stored here. They are kept where it runs, unless samples_mib is 0.")
    kind = VALIDATION if validation else TRAINING
    if not (steps := log.steps(kind)):
        raise InputError("No step has been validated. ppo.validate_every turns that on.")
    if step is not None and step not in steps:
        listed = ", ".join(map(str, steps)) if validation or len(steps) == 1 else f"{steps[0]} to {steps[-1]}"
        raise InputError(f"There are no such answers for step {step}. These steps have them: {listed}.")
    return of_step(log, steps[-1] if step is None else step, kind, notice)


def of_evaluation(root: Path, stage: str, model: str = "policy") -> Shown:
    path = root / "samples" / f"{stage}.jsonl"
    if not path.exists():
        raise InputError(f"{stage} has not run here. `rlhf run {stage}` runs it, and `dvc pull` fetches its results.")
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    if not rows:
        raise InputError(f"{stage} was skipped, so it has no answers.")
    if model not in rows[0]:
        raise InputError(f"{stage} has no answers of the {model}, since its round started from the SFT model.")
    answers = [{"group": row.get("group", n), "prompt": row["prompt"], **row[model]} for n, row in enumerate(rows)]
    return Shown(stage, None, len(answers), by_reward(answers))


def outdated_notice(root: Path, stage: str) -> str | None:
    """Say so if a stage, or one that it needs, would run again."""
    states = freshness(root)
    if any(states[name] != "done" for name in stages_up_to(root, [stage])):
        return f"Settings or inputs have changed since these were sampled. `rlhf run {stage}` brings them up to date."
    return None
