"""Reads the answers of an RL step, a validation or an evaluation, in one form for `rlhf samples` and the report."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.errors import InputError
from rlhf_core.storage.samples import TRAINING, VALIDATION, Answer, SampleLog, by_reward, sample_log, sample_logs
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.dvc.repository import freshness, stages_up_to

from .comparisons import read_sample_rows, samples_file

EVALUATIONS = ("evaluate_ppo", "evaluate_dpo")
#: What is shown for each way in which an episode can end.
ENDINGS = {
    "done": "done",
    "max_turns": "reached ppo.max_turns",
    "max_new_tokens": "reached ppo.max_new_tokens",
    "crashed": "the environment failed",
    "timeout": "the environment timed out",
}


@dataclass(frozen=True)
class RankedAnswers:
    """The stored answers of one step or one evaluation, with the highest reward first."""

    title: str
    step: int | None
    #: How many answers were sampled. There may not have been room to store them all.
    sampled: int
    answers: list[Answer]
    #: A warning that the answers are out of date.
    notice: str | None = None

    def extremes(self, count: int) -> list[tuple[int, Answer]]:
        """Return the `count` best answers and then the `count` worst, each with its rank. None is returned twice."""
        ranked = list(enumerate(self.answers, start=1))
        best = ranked[:count]
        worst = ranked[count:][-count:]
        return [*best, *reversed(worst)]


def _format_reward(answer: Answer) -> str:
    text = "unscored" if answer["reward"] is None else f"reward {answer['reward']:.3g}"
    parts = [f"{name} {value:.3g}" for name, value in answer.get("parts", {}).items()]
    if parts:
        text += f" ({', '.join(parts)})"
    return text


def format_scores(answer: Answer) -> str:
    """Format an answer's scores as one line, such as `reward 0.5; kl 1.2; 40 tokens, cut off`."""
    items = [_format_reward(answer)]
    for name in ("judge", "kl"):
        if answer.get(name) is not None:
            items.append(f"{name} {answer[name]:.3g}")

    length = "1 token" if answer["length"] == 1 else f"{answer['length']} tokens"
    if not answer["finished"]:
        length += ", cut off"
    items.append(length)

    if "turns" in answer:
        items.append(f"turns {answer['turns']}, bad calls {answer['bad_calls']}, {ENDINGS[answer['ending']]}")
    if answer.get("problem"):
        items.append(answer["problem"])
    return "; ".join(items)


def current_log(root: Path) -> SampleLog | None:
    """Return the log of the RL run with the workspace's present settings and inputs, if it has finished a step."""
    try:
        log = sample_log(root, input_hashes(root, "ppo"))
        has_steps = bool(log.steps())
    except InputError:  # an input is missing
        return None
    return log if has_steps else None


def _latest_log(root: Path) -> SampleLog:
    """Return the log of the latest RL run that has finished a step. Raises `InputError` if there is none."""
    for log in sample_logs(root):
        if log.steps():
            return log
    raise InputError("No answers of ppo are stored here. They are kept where it runs, unless samples_mib is 0.")


def read_step_answers(log: SampleLog, step: int, kind: str = TRAINING, notice: str | None = None) -> RankedAnswers:
    """Read the answers of one training step, or of the validation after it."""
    stored = log.read(kind, step)
    title = f"Step {step}" if kind == TRAINING else f"Validation after step {step}"
    return RankedAnswers(title, step, stored.sampled, by_reward(stored.answers), notice)


def read_rl_answers(root: Path, step: int | None, validation: bool) -> RankedAnswers:
    """Read the answers of one RL step, by default the last. If the current run has none, they are the latest run's."""
    notice = None
    log = current_log(root)
    if log is None:
        log = _latest_log(root)
        notice = "No step has finished with the present settings and inputs. These answers are of an earlier run."

    kind = VALIDATION if validation else TRAINING
    steps = log.steps(kind)
    if not steps:
        raise InputError("No step has been validated. ppo.validate_every turns that on.")

    if step is None:
        step = steps[-1]
    if step not in steps:
        if validation or len(steps) == 1:
            available = ", ".join(str(number) for number in steps)
        else:
            available = f"{steps[0]} to {steps[-1]}"
        raise InputError(f"There are no such answers for step {step}. These steps have them: {available}.")
    return read_step_answers(log, step, kind, notice)


def read_evaluation_answers(root: Path, stage: str, model: str = "policy") -> RankedAnswers:
    """Read one model's answers in an evaluation. `model` is `policy`, `baseline` or `champion`."""
    if not samples_file(root, stage).exists():
        raise InputError(f"{stage} has not run here. `rlhf run {stage}` runs it, and `dvc pull` fetches its results.")
    rows = read_sample_rows(root, stage)
    if not rows:
        raise InputError(f"{stage} was skipped, so it has no answers.")
    if model not in rows[0]:
        raise InputError(f"{stage} has no answers of the {model}, since its round started from the SFT model.")

    answers = []
    for number, row in enumerate(rows):
        answers.append({"group": row.get("group", number), "prompt": row["prompt"], **row[model]})
    return RankedAnswers(stage, None, len(answers), by_reward(answers))


def outdated_notice(root: Path, stage: str) -> str | None:
    """Return a warning if a stage, or one that it needs, would run again."""
    states = freshness(root)
    if any(states[name] != "done" for name in stages_up_to(root, [stage])):
        return f"Settings or inputs have changed since these were sampled. `rlhf run {stage}` brings them up to date."
    return None
