"""What `rlhf generate` does: it checks and tokenises a file, has the `generate` job answer it, and hands over."""

import itertools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from ..config.cluster import Cluster
from ..config.data import Source
from ..config.files import CLUSTER_FILE, PARAMS_FILE, Settings, build_settings, load_settings, validate
from ..config.params import NO_REWARD, Params
from ..config.section import Section
from ..config.tasks import UNNAMED, Task
from ..datasets.io.locations import DataFile
from ..datasets.io.sources import list_files
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..datasets.rows import Notices
from ..errors import InputError
from ..models.files import ModelSource, find_model
from ..models.given_models import context_length, require_language_model
from ..models.remote_code import consent_to_code
from ..stage_inputs.generate_request import RESPONSES_FILE, GenerateRequest
from ..stage_inputs.prompt_spool import PromptReader, SpoolSummary, write_spool
from ..stage_inputs.requests import RequestedModel
from .generation_rewards import content_hash, episode_hashes, rewards_for, task_chooser, task_of_file, tasks_named
from .model_names import open_model
from .side_jobs import SideJob, open_side_job

#: A reader would take a file with one of these names for something other than JSON Lines.
_OTHER_FORMATS = (".csv", ".tsv", ".tab", ".parquet", ".arrow", ".xlsx", ".gz", ".bz2", ".xz", ".zst")
#: What `data.max_length` has beyond the longest prompt. A sampler adds the room for its answers to that.
_LEAST_ROOM = 8


class GenerateOptions(Section):
    """How to answer. What is None comes from the settings."""

    samples: int = Field(1, ge=1)
    task: str | None = None
    max_new_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int | None = Field(None, ge=0)
    reward: str | None = Field(None, min_length=1)
    overwrite: bool = False

    @model_validator(mode="after")
    def _check_greedy_sampling(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("at temperature 0 all answers to a prompt are the same, so samples must be 1")
        return self


def generate(
    here: Path,
    model: str,
    file: str,
    output: Path,
    options: GenerateOptions,
    changes: Mapping[str, Any],
    reading: Mapping[str, Any],
    notices: Notices,
) -> dict[str, Any]:
    """Have a model answer each row of a file, and write the rows with their answers to `output`. Return counts.

    The settings are those of the workspace that `here` lies in, or else the defaults, with `changes`. `reading` has
    the options of a source, such as `columns`. `file` and `output` start at the working folder.
    """
    root, settings = _settings_at(here.resolve(), changes)
    params = settings.params
    files_task = task_of_file(root, params, file)
    task_of = task_chooser(params, options.task, files_task)
    source = _source(params, file, files_task, reading)
    listing = list_files(Path.cwd(), source)
    for note in listing.notes:
        notices.note(note)
    output = _checked_output(output, listing.files, options.overwrite)

    with open_model(here, model) as found, open_side_job(root, "generate", {"output": str(output)}) as job:
        consent_to_code(settings.cluster.trust_remote_code)
        find_model(root, ModelSource(model, str(found.folder)))  # raises if its weights are missing
        require_language_model(found.folder, model)
        positions = context_length(found.folder, model)
        renderer = Renderer(load_tokenizer(found.folder))
        reader = PromptReader(source, renderer, positions, task_of, params.data.bad_rows == "drop", notices)
        spool = write_spool(job.home, itertools.islice(reader.rows(listing.files), source.max_samples), notices)
        if not spool.by_task:
            raise InputError(f"{file} has no rows that can be answered.")

        request = _request(root, params, RequestedModel.at(model, found.folder), spool, options)
        _say_what_to_expect(params, request, spool, positions, options, notices)
        metrics = job.run(request, _job_settings(job, settings, spool, request.tasks), _inputs(root, request, spool))
        _hand_over(job.home / RESPONSES_FILE, output)
    return {"output": output, "rows": spool.rows, "unanswered": spool.unanswered, **metrics}


def settings_folder(here: Path) -> Path | None:
    """Return the nearest folder that has both settings files. DVC's own projects often have a `params.yaml` alone."""
    for folder in (here, *here.parents):
        if (folder / PARAMS_FILE).is_file() and (folder / CLUSTER_FILE).is_file():
            return folder
    return None


def _settings_at(here: Path, changes: Mapping[str, Any]) -> tuple[Path, Settings]:
    """Return the folder of the nearest settings, and those. Without any, they are `here` and the defaults."""
    root = settings_folder(here)
    if root is None:
        return here, build_settings(changes)
    return root, load_settings(root, changes)


def _source(params: Params, file: str, files_task: str | None, reading: Mapping[str, Any]) -> Source:
    """Describe how the file is read. A task's own file is read with the task's options, but whole."""
    values: dict[str, Any] = {}
    if files_task:
        values = params.task_sources[files_task].model_dump(exclude_defaults=True)
        values.pop("max_samples", None)
        values.pop("held_out_split", None)
    return validate(Source, {**values, **reading, "kind": "prompts", "path": file}, file)


def _partial_name(output: Path) -> Path:
    return output.with_name(f".{output.name}.partial")


def _checked_output(output: Path, inputs: Sequence[DataFile], overwrite: bool) -> Path:
    """Refuse an output that cannot be written, or that would replace data. Return its absolute path."""
    if output.parts and output.parts[0].endswith(":"):
        raise InputError(f"The output has to be a local file, and {output.parts[0]}// is not local.")
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"The output is JSON Lines, so {output.name} would mislead. End its name with .jsonl.")

    if output.exists():
        if not output.is_file():
            raise InputError(f"{output} is not a plain file. Name a file for the output.")
        if any(file.path and output.samefile(file.path) for file in inputs):
            raise InputError(f"{output} is the input too. Name another file for the output.")
        if not overwrite and output.stat().st_size:
            raise InputError(f"{output} exists. Name another file, or let --overwrite replace it.")

    output = output.resolve()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        _partial_name(output).touch()
        _partial_name(output).unlink()
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None
    return output


def _request(
    root: Path, params: Params, model: RequestedModel, spool: SpoolSummary, options: GenerateOptions
) -> GenerateRequest:
    tasks = tasks_named(params, spool.by_task, options.max_new_tokens)
    rewards = rewards_for(root, params, tasks, options.reward)
    scored = {name for reward in rewards.values() for name in reward.tasks}
    if options.reward != NO_REWARD:
        scored.update(task.name for task in tasks if task.has_episodes)

    defaults = {"temperature": params.ppo.temperature, "seed": params.seed}
    return GenerateRequest(
        **defaults | options.model_dump(include={"temperature", "seed"}, exclude_none=True),
        model=model,
        rows=spool.rows,
        samples=options.samples,
        top_p=options.top_p,
        top_k=options.top_k,
        tasks=tasks,
        rewards=rewards,
        scored_tasks=tuple(sorted(scored)),
    )


def _say_what_to_expect(
    params: Params,
    request: GenerateRequest,
    spool: SpoolSummary,
    positions: int | None,
    options: GenerateOptions,
    notices: Notices,
) -> None:
    """Tell the user of rows that get no answers or no scores, before the long part begins."""
    if spool.unanswered:
        notices.warn(f"{spool.unanswered:,} rows cannot be answered. In the output, their `error` says why.")
    if params.tasks and UNNAMED in spool.by_task:
        notices.warn(f"{spool.by_task[UNNAMED]:,} rows have no known task. --task, or a field `task`, names one.")

    unscored = sum(count for task, count in spool.by_task.items() if task not in request.scored_tasks)
    if unscored and options.reward is None:
        notices.note(f"{unscored:,} rows get no scores: no reward is set for them, and no reward model is trained.")
    # An agent's limit is for all its contexts together, so it says nothing of the longest one.
    new_tokens = max((task.max_new_tokens for task in request.tasks if not task.agent), default=0)
    if positions and spool.longest_prompt + new_tokens > positions:
        notices.warn(
            f"A prompt of {spool.longest_prompt:,} tokens and an answer of {new_tokens:,} are more than the model's "
            f"{positions:,} positions. What it writes past those is likely to be nonsense."
        )


def _job_settings(job: SideJob, settings: Settings, spool: SpoolSummary, tasks: Sequence[Task]) -> Settings:
    """Fit the limits on length to the file, so that the plan is made for its prompts and none has to be cut."""
    data = settings.params.data
    prompt_limit = spool.longest_prompt
    room = _LEAST_ROOM
    if any(task.has_episodes for task in tasks):  # an episode's opening may be longer than its row's prompt
        prompt_limit = max(prompt_limit, data.prompt_limit)
        room = data.max_length - data.prompt_limit
    data = data.model_copy(update={"max_prompt_length": prompt_limit, "max_length": prompt_limit + room})

    cluster = settings.cluster
    if settings_folder(job.root) is None and cluster.store == Cluster().store:  # so that nothing is left behind
        cluster = cluster.model_copy(update={"store": str(job.home / "store")})
    return replace(settings, params=settings.params.model_copy(update={"data": data}), cluster=cluster)


def _inputs(root: Path, request: GenerateRequest, spool: SpoolSummary) -> dict[str, Any]:
    """Return the hashes of the rows, and of the code and models that score them."""
    hashes = [content_hash(root, reward.source) for reward in request.rewards.values()]
    return {"rows": spool.digest, "sources": hashes + episode_hashes(root, request.tasks)}


def _hand_over(finished: Path, output: Path) -> None:
    """Put the finished file in place in one step, even from another disk."""
    partial = _partial_name(output)
    try:
        shutil.move(finished, partial)
        partial.replace(output)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"Cannot write {output}: {error.strerror}. The answers are kept for the next try.") from None
