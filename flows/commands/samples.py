"""The command `rlhf samples`, which shows the best and the worst answers of a stage."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from rlhf_core.errors import InputError
from rlhf_core.workspace.scaffold import find_workspace

from ..display import as_code_block, plain
from ..samples import (
    EVALUATIONS,
    RankedAnswers,
    format_scores,
    outdated_notice,
    read_evaluation_answers,
    read_rl_answers,
)
from ..terminal import Screen
from .options import AsJson


def _print_extremes(stage: str, ranked: RankedAnswers, count: int) -> None:
    """Print the `count` best answers and the `count` worst."""
    console = Screen()
    stored = len(ranked.answers)

    heading = f"{ranked.title}: {ranked.sampled} answers"
    if ranked.step is not None:
        heading = f"{stage}. {heading}"
    if stored != ranked.sampled:
        heading += f", of which samples_mib had room for {stored}"
    console.print(plain(f"{heading}.", "bold"), soft_wrap=True)
    if ranked.notice:
        console.print(plain(ranked.notice, "yellow"), soft_wrap=True)

    for position, (rank, answer) in enumerate(ranked.extremes(count)):
        if position == 0:
            console.print("\nThe best", style="bold")
        elif position == count:
            console.print("\nThe worst", style="bold")
        console.print(plain(f"\n{rank} of {stored}: {format_scores(answer)}", "cyan"), soft_wrap=True)
        console.print(plain(f"  Prompt\n{as_code_block(answer['prompt'])}"), soft_wrap=True)
        console.print(plain(f"  Answer\n{as_code_block(answer['text'])}"), soft_wrap=True)


def samples(
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="ppo, evaluate_ppo or evaluate_dpo.")],
    step: Annotated[int | None, typer.Option(help="A step of ppo. By default, the last.")] = None,
    validation: Annotated[bool, typer.Option("--validation", help="The held-out answers of that step.")] = False,
    model: Annotated[
        Literal["policy", "baseline", "champion"], typer.Option(help="Whose answers, in an evaluation.")
    ] = "policy",
    count: Annotated[int, typer.Option(min=1, help="The best and the worst to show. JSON has all.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show the answers of an RL step or an evaluation, with each part of their reward. It works during a run."""
    root = find_workspace(Path.cwd())
    if stage == "ppo":
        if model != "policy":
            raise InputError("--model goes with an evaluation. In ppo, only the policy answers.")
        ranked = read_rl_answers(root, step, validation)
    elif stage in EVALUATIONS:
        if step is not None or validation:
            raise InputError(f"--step and --validation go with ppo, and {stage} has no steps.")
        ranked = read_evaluation_answers(root, stage, model)
        ranked = replace(ranked, notice=outdated_notice(root, stage))
    else:
        raise InputError(f"{stage} has no answers to show. Name ppo, {' or '.join(EVALUATIONS)}.")

    if as_json:
        summary = {"stage": stage, "step": ranked.step, "sampled": ranked.sampled, "notice": ranked.notice}
        print(json.dumps({**summary, "answers": ranked.answers}, indent=2))
    else:
        _print_extremes(stage, ranked, count)
