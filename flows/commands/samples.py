"""`rlhf samples`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from rlhf_core.errors import InputError
from rlhf_core.workspace.scaffold import find_workspace

from ..display import as_text, plain
from ..samples import EVALUATIONS, Shown, figures_of, of_evaluation, of_rl, outdated_notice
from ..terminal import Screen
from .options import AsJson


def _print(stage: str, shown: Shown, count: int) -> None:
    console, kept = Screen(), len(shown.answers)
    stored = "" if kept == shown.sampled else f", of which samples_mib had room for {kept}"
    heading = shown.title if shown.step is None else f"{stage}. {shown.title}"
    console.print(plain(f"{heading}: {shown.sampled} answers{stored}.", "bold"), soft_wrap=True)
    if shown.notice:
        console.print(plain(shown.notice, "yellow"), soft_wrap=True)
    for number, (place, answer) in enumerate(shown.extremes(count)):
        if number in (0, count):
            console.print("\nThe worst" if number else "\nThe best", style="bold")
        console.print(plain(f"\n{place} of {kept}: {figures_of(answer)}", "cyan"), soft_wrap=True)
        for title, name in (("Prompt", "prompt"), ("Answer", "text")):
            console.print(plain(f"  {title}\n{as_text(answer[name])}"), soft_wrap=True)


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
    if stage not in ("ppo", *EVALUATIONS):
        raise InputError(f"{stage} has no answers to show. Name ppo, {' or '.join(EVALUATIONS)}.")
    if stage != "ppo" and (step is not None or validation):
        raise InputError(f"--step and --validation go with ppo, and {stage} has no steps.")
    if stage == "ppo" and model != "policy":
        raise InputError("--model goes with an evaluation. In ppo, only the policy answers.")
    if stage == "ppo":
        shown = of_rl(root, step, validation)
    else:
        shown = replace(of_evaluation(root, stage, model), notice=outdated_notice(root, stage))
    if as_json:
        about = {"stage": stage, "step": shown.step, "sampled": shown.sampled, "notice": shown.notice}
        print(json.dumps({**about, "answers": shown.answers}, indent=2))
    else:
        _print(stage, shown, count)
