"""The command `rlhf samples`, which shows a stage's best and worst answers, one prompt's, or the unsolved prompts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from rlhf_core.errors import InputError
from rlhf_core.storage.samples import Answer
from rlhf_core.workspace.scaffold import find_workspace

from ..display import as_code_block, plain
from ..sample_types import NeverSolved, PromptHistory
from ..samples import (
    RankedAnswers,
    answer_text,
    first_words,
    format_scores,
    other_conversations,
    read_answers,
    require_source,
)
from ..samples_api import follow_prompt, never_solved
from ..terminal import Screen
from .options import AsJson

#: How many answers of each end, and how many unsolved prompts, are shown unless `--count` says otherwise.
SHOWN_ANSWERS = 3
SHOWN_PROMPTS = 20


def _print_heading(console: Screen, heading: str, notice: str | None) -> None:
    console.print(plain(f"{heading}.", "bold"), soft_wrap=True)
    if notice:
        console.print(plain(notice, "yellow"), soft_wrap=True)


def _prompt_label(answer: Answer) -> str:
    label = "Prompt"
    if "id" in answer:
        label += f" {answer['id']}"
    if "task" in answer:
        label += f", task {answer['task']}"
    return label


def _print_other_conversations(console: Screen, answer: Answer) -> None:
    texts = other_conversations(answer)
    for number, text in enumerate(texts, start=1):
        console.print(plain(f"  Other conversation {number} of {len(texts)}\n{as_code_block(text)}"), soft_wrap=True)


def _print_extremes(stage: str, ranked: RankedAnswers, count: int) -> None:
    """Print the `count` best answers and the `count` worst."""
    console = Screen()
    stored = len(ranked.answers)

    heading = f"{ranked.title}: {ranked.sampled} answers"
    if ranked.step is not None:
        heading = f"{stage}. {heading}"
    if stored != ranked.sampled:
        heading += f", of which samples_mib had room for {stored}"
    _print_heading(console, heading, ranked.notice)

    for position, (rank, answer) in enumerate(ranked.extremes(count)):
        if position == 0:
            console.print("\nThe best", style="bold")
        elif position == count:
            console.print("\nThe worst", style="bold")
        console.print(plain(f"\n{rank} of {stored}: {format_scores(answer)}", "cyan"), soft_wrap=True)
        console.print(plain(f"  {_prompt_label(answer)}\n{as_code_block(answer['prompt'])}"), soft_wrap=True)
        console.print(plain(f"  Answer\n{as_code_block(answer_text(answer))}"), soft_wrap=True)
        _print_other_conversations(console, answer)


def _print_history(history: PromptHistory, count: int) -> None:
    """Print a prompt, and for each step that drew it the rewards and the `count` best answers."""
    console = Screen()
    _print_heading(console, f"Prompt {history.id}, in {len(history.visits)} of the run's steps", history.notice)
    console.print(plain(as_code_block(history.prompt or "")), soft_wrap=True)

    for visit in history.visits:
        rewards = "unscored"
        if visit.scored:
            rewards = f"mean reward {visit.mean:.3g}, best {visit.best:.3g} of {visit.scored}"
        console.print(plain(f"\nStep {visit.step}: {rewards}", "bold"), soft_wrap=True)
        for answer in visit.answers[:count]:
            console.print(plain(f"  {format_scores(answer)}", "cyan"), soft_wrap=True)
            console.print(plain(as_code_block(answer_text(answer))), soft_wrap=True)
            _print_other_conversations(console, answer)


def _print_never_solved(unsolved: NeverSolved, count: int) -> None:
    """Print the `count` unsolved prompts that were tried most."""
    console = Screen()
    total = len(unsolved.prompts)
    heading = f"{total} of the {unsolved.tried} prompts that were tried never got a reward of {unsolved.pass_score:g}"
    _print_heading(console, heading, unsolved.notice)

    for summary in unsolved.prompts[:count]:
        label = summary.id
        if summary.task:
            label += f", task {summary.task}"
        console.print(plain(f"\n{label}: best {summary.best:.3g} of {summary.scored}", "cyan"), soft_wrap=True)
        if summary.prompt:
            console.print(plain(as_code_block(first_words(summary.prompt, 300))), soft_wrap=True)
    if total > count:
        console.print(f"\nThese are {count} of {total}. --count or --json shows more.")


def _print_json(value: dict[str, object]) -> None:
    print(json.dumps(value, indent=2))


def samples(
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="ppo, evaluate_ppo or evaluate_dpo.")],
    step: Annotated[int | None, typer.Option(help="A step of ppo. By default, the last.")] = None,
    validation: Annotated[bool, typer.Option("--validation", help="The held-out answers of that step.")] = False,
    model: Annotated[
        Literal["policy", "baseline", "champion"], typer.Option(help="Whose answers, in an evaluation.")
    ] = "policy",
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task.")] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="ID|TEXT", help="Only this prompt. Without --step, in every step of ppo.")
    ] = None,
    unsolved: Annotated[
        bool, typer.Option("--never-solved", help="List the prompts that no answer in ppo has solved.")
    ] = False,
    pass_score: Annotated[
        float | None, typer.Option(help="The lowest reward that solves. By default, evaluate.pass_score.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="How many answers or prompts to show. JSON has all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the answers of an RL step or an evaluation, with each part of their reward. It works during a run."""
    root = find_workspace(Path.cwd())
    require_source(stage, model)
    if pass_score is not None and not unsolved:
        raise InputError("--pass-score goes with --never-solved.")

    if unsolved:
        if stage != "ppo" or step is not None or prompt is not None:
            raise InputError(
                "--never-solved looks at a whole run of ppo, so it takes no other stage, --step or --prompt."
            )
        found = never_solved(root, task=task, validation=validation, pass_score=pass_score)
        if as_json:
            _print_json({"stage": stage, **asdict(found)})
        else:
            _print_never_solved(found, count or SHOWN_PROMPTS)
        return

    if stage == "ppo" and prompt is not None and step is None:
        history = follow_prompt(root, prompt=prompt, task=task, validation=validation)
        if as_json:
            _print_json({"stage": stage, **asdict(history)})
        else:
            _print_history(history, count or 1)
        return

    ranked = read_answers(root, stage, step, validation, model, task, prompt)
    if as_json:
        summary = {"stage": stage, "step": ranked.step, "sampled": ranked.sampled, "notice": ranked.notice}
        _print_json({**summary, "answers": ranked.answers})
    else:
        _print_extremes(stage, ranked, count or SHOWN_ANSWERS)
