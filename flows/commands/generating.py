"""The command `rlhf generate`, which has a model answer a file of prompts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import parse_assignments

from .. import api
from .file_input import Delimiter, Encoding, Header, MappedColumns, Sheet, reading_options
from .options import AsJson, Assignments


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A stage, round, experiment, folder or hub name.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, folder, glob, s3:// or hf:// path.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The JSON Lines file to write.")],
    samples: Annotated[int, typer.Option(help="Answers to each prompt.")] = 1,
    task: Annotated[str | None, typer.Option(help="The task of all rows. By default, each row's `task`.")] = None,
    reward: Annotated[str | None, typer.Option(help="As reward.from, or none. By default, that of training.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default, that of the task or of ppo.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. By default, that of ppo.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens with this total.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default, that of the settings.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    split: Annotated[str | None, typer.Option(help="The split of a dataset. By default, train.")] = None,
    subset: Annotated[str | None, typer.Option(help="The configuration of a hub dataset.")] = None,
    column: MappedColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Answer a file of prompts, and score the answers. It trains nothing, and the same command resumes it."""
    reading = reading_options(column, header, encoding, delimiter, sheet)
    if split:
        reading["split"] = split
    if subset:
        reading["subset"] = subset

    result = api.generate(
        model,
        file,
        output,
        samples=samples,
        task=task,
        reward=reward,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        overwrite=overwrite,
        reading=reading,
        settings=parse_assignments(assignments or []),
    )
    if as_json:
        print(json.dumps(asdict(result), indent=2, default=str))
        return

    print(f"Wrote {result.rows:,} rows with {result.answers:,} answers to {output}.")
    if result.reward is not None:
        print(f"The mean score is {result.reward:.4g}.")
    if result.truncated:
        print(f"{result.truncated:,} answers were cut off. --max-new-tokens allows longer ones.")
    if result.unanswered:
        print(f"{result.unanswered:,} rows have no answers. Their `error` says why.")
