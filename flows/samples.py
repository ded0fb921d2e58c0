"""Reads the answers of an RL step, a validation or an evaluation, in one form for `rlhf samples` and the report."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rlhf_core.datasets.message_text import conversation_text
from rlhf_core.errors import InputError
from rlhf_core.storage.samples import TRAINING, VALIDATION, Answer, SampleLog, by_reward, sample_log, sample_logs
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.dvc.repository import freshness, stages_up_to

from .comparisons import read_sample_rows, samples_file

EVALUATIONS = ("evaluate_ppo", "evaluate_dpo")
#: The most prompts that an error lists when a text matches several.
MOST_MATCHES = 8
#: What is shown for each way in which an episode can end.
ENDINGS = {
    "done": "done",
    "max_turns": "reached max_turns",
    "max_new_tokens": "reached max_new_tokens",
    "turn_limit": "its last turn was cut off",
    "crashed": "the {player} failed",
    "timeout": "the {player} timed out",
}


def first_words(text: str, length: int) -> str:
    """Return the start of a text as one line, of about `length` characters at most."""
    line = " ".join(text.split())
    if len(line) > length:
        return f"{line[:length]}..."
    return line


def require_task(task: str | None, known: Collection[str]) -> None:
    """Refuse a task that is not among those that have answers. None stands for all of them."""
    names = sorted(name for name in known if name)
    if task is None or task in names:
        return
    if not names:
        raise InputError(f"There are no answers of the task {task}: these were sampled without `tasks`.")
    raise InputError(f"There are no answers of the task {task} here. These tasks have some: {', '.join(names)}.")


def choose_prompt(wanted: str, prompts: Iterable[tuple[str, str]]) -> str:
    """Return the id of the one prompt that has this id, is this text, or else contains it. Each is an id and a text."""
    equal = {}
    containing = {}
    for prompt_id, text in prompts:
        if wanted in (prompt_id, text):
            equal[prompt_id] = text
        elif wanted in text:
            containing[prompt_id] = text

    matches = equal or containing
    if not matches:
        raise InputError(f"No prompt that was answered here has the id or the text {wanted!r}.")
    if len(matches) > 1:
        shown = list(matches.items())[:MOST_MATCHES]
        lines = "".join(f"\n  {prompt_id}  {first_words(text, 80)}" for prompt_id, text in shown)
        raise InputError(f"{len(matches)} prompts have the text {wanted!r}. Give more of it, or an id such as:{lines}")
    return next(iter(matches))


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

    def of_task(self, task: str) -> Self:
        """Keep one task's answers."""
        require_task(task, {answer.get("task", "") for answer in self.answers})
        return self._keeping([answer for answer in self.answers if answer.get("task") == task], f"task {task}")

    def of_prompt(self, prompt: str) -> Self:
        """Keep the answers to one prompt, which is named by its id or a piece of its text."""
        ids = [answer.get("id", f"group {answer['group']}") for answer in self.answers]
        chosen = choose_prompt(prompt, zip(ids, [answer["prompt"] for answer in self.answers], strict=True))
        kept = [answer for prompt_id, answer in zip(ids, self.answers, strict=True) if prompt_id == chosen]
        return self._keeping(kept, f"prompt {chosen}")

    def _keeping(self, answers: list[Answer], label: str) -> Self:
        notices = [self.notice]
        if len(self.answers) < self.sampled:
            notices.append(f"samples_mib had room for {len(self.answers)} of the step's {self.sampled} answers.")
        notice = " ".join(filter(None, notices)) or None
        return replace(self, title=f"{self.title}, {label}", sampled=len(answers), answers=answers, notice=notice)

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


def _format_episode(answer: Answer) -> str:
    counts = f"turns {answer['turns']}, bad calls {answer['bad_calls']}"
    player = "environment"
    if "branches" in answer:
        counts += f", branches {answer['branches']}"
        player = "agent"
    return f"{counts}, {ENDINGS[answer['ending']].format(player=player)}"


def answer_text(answer: Answer) -> str:
    """Return the text to show for an answer.

    An agent writes its own prompts, so its last conversation is shown whole if there was room to store that.
    """
    if "branches" in answer and answer.get("messages"):
        return conversation_text(answer["messages"])
    return answer["text"]


def other_conversations(answer: Answer) -> list[str]:
    """Return the texts of an agent's conversations other than its last. Any other answer has none."""
    return [conversation_text(messages) for messages in answer.get("other_conversations", ())]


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
        items.append(_format_episode(answer))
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


def rl_log(root: Path, kind: str) -> tuple[SampleLog, str | None]:
    """Return the current RL run's log. If it has no step yet, return the latest run's, with a notice that says so."""
    notice = None
    log = current_log(root)
    if log is None:
        log = _latest_log(root)
        notice = "No step has finished with the present settings and inputs. These answers are of an earlier run."
    if not log.steps(kind):
        raise InputError("No step has been validated. ppo.validate_every turns that on.")
    return log, notice


def read_rl_answers(root: Path, step: int | None, validation: bool) -> RankedAnswers:
    """Read the answers of one RL step, by default the last. If the current run has none, they are the latest run's."""
    kind = VALIDATION if validation else TRAINING
    log, notice = rl_log(root, kind)
    steps = log.steps(kind)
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
        about_prompt = {name: row[name] for name in ("id", "prompt", "fields", "task") if name in row}
        answers.append({"group": row.get("group", number), **about_prompt, **row[model]})
    return RankedAnswers(stage, None, len(answers), by_reward(answers))


def outdated_notice(root: Path, stage: str) -> str | None:
    """Return a warning if a stage, or one that it needs, would run again."""
    states = freshness(root)
    if any(states[name] != "done" for name in stages_up_to(root, [stage])):
        return f"Settings or inputs have changed since these were sampled. `rlhf run {stage}` brings them up to date."
    return None


def require_source(stage: str, model: str) -> None:
    """Refuse a stage that has no answers, and a model that does not answer in it."""
    if stage not in ("ppo", *EVALUATIONS):
        raise InputError(f"{stage} has no answers to show. Name ppo, {' or '.join(EVALUATIONS)}.")
    if stage == "ppo" and model != "policy":
        raise InputError("--model goes with an evaluation. In ppo, only the policy answers.")


def read_answers(
    root: Path, stage: str, step: int | None, validation: bool, model: str, task: str | None, prompt: str | None
) -> RankedAnswers:
    """Read the answers of an RL step or an evaluation, or only those of one task or one prompt."""
    require_source(stage, model)
    if stage == "ppo":
        ranked = read_rl_answers(root, step, validation)
    elif step is not None or validation:
        raise InputError(f"--step and --validation go with ppo, and {stage} has no steps.")
    else:
        ranked = read_evaluation_answers(root, stage, model)
        ranked = replace(ranked, notice=outdated_notice(root, stage))

    if task is not None:
        ranked = ranked.of_task(task)
    if prompt is not None:
        ranked = ranked.of_prompt(prompt)
    return ranked
