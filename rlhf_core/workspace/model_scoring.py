"""Scores models for `rlhf compare`, each in a job of its own, and remembers the results.

A result is kept under `.rlhf/scores`, under a hash of all that it depends on: the model's files, the prompts, the
reward's code, the benchmarks and the settings.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import __version__
from ..config.files import Settings
from ..config.params import NO_REWARD, Params
from ..config.round import Round
from ..config.tasks import Task
from ..config.yaml_files import write_atomically
from ..datasets.prepared import PreparedRow
from ..datasets.render.chat_template import Unrenderable
from ..datasets.render.renderer import Renderer, load_tokenizer, same_tokens
from ..errors import InputError, RunError
from ..harness.benchmarks import check_benchmarks
from ..harness.task_files import benchmark_files
from ..models.files import ModelSource, find_model
from ..models.given_models import context_length, require_language_model
from ..models.hub_commits import read_commits
from ..rounds.prompts import gate_prompts
from ..runtime.events import Reporter
from ..stage_inputs.evaluation_requests import ANSWER, COMPARE_SAMPLES, CompareRequest, GivenRewardLocations
from ..stage_inputs.requests import RequestedModel
from ..stages.prepare import starting_renderer
from ..storage.journal import FOLDER
from ..storage.lineage import read_ancestors, read_record
from ..storage.runs import digest_of
from .generation_rewards import content_hash, episode_hashes, shared_reward
from .model_hashes import model_hash
from .model_names import open_model
from .scoring_inputs import evaluation_stage, tasks_of
from .side_jobs import open_side_job, side_job_inputs

JOB = "compare"
SCORES = f"{FOLDER}/scores"
FORMAT = 1
#: All that is kept of an answer. Its text may have tens of thousands of tokens.
_KEPT = ("reward", "judge", "problem", "score")


@dataclass(frozen=True)
class ScoredModel:
    """One model's result."""

    name: str
    metrics: dict[str, Any]
    #: As an evaluation's samples, with only the scores.
    rows: list[dict[str, Any]]
    #: The same for models whose training differed in nothing but the seed. None for one that no stage made.
    setting: str | None
    seeds: tuple[Any, ...]


@dataclass(frozen=True)
class _CheckedModel:
    """A model that can be scored, with all that its job needs."""

    request: CompareRequest
    settings: Settings
    inputs: dict[str, Any]

    @property
    def key(self) -> dict[str, Any]:
        """All that the result depends on. What the user calls the model is not among it."""
        key = side_job_inputs(JOB, self.request, self.settings, self.inputs)
        del key["request"]["model"]
        return key


def _setting_and_seeds(folder: Path) -> tuple[str | None, tuple[Any, ...]]:
    """Return a hash of a model's and its ancestors' settings, data and code without their seeds, and those seeds."""
    record = read_record(folder)
    if not record.get("settings"):
        return None, ()

    steps = []
    for step in (record, *read_ancestors(folder).values()):
        settings = dict(step.get("settings", {}))
        seed = settings.pop("seed", None)
        inputs = step.get("inputs", {})
        given = {
            path: md5 for path, md5 in inputs.items() if path.startswith(("data/prepared/", "data/links/", "files"))
        }
        steps.append((json.dumps([step["stage"], settings, step.get("sources"), given], sort_keys=True), str(seed)))
    steps.sort()
    return digest_of({"steps": [step for step, _ in steps]}), tuple(seed for _, seed in steps)


def _present_reward(root: Path, params: Params) -> str:
    """Return the reward of the tasks that name none."""
    if all(task.reward for task in params.rl_tasks) or not params.scoring.weight:
        return NO_REWARD
    reward = shared_reward(root, params)
    if reward is None:
        raise InputError("The reward model has not been trained. Run `rlhf run reward`, or name one in reward.from.")
    return reward


def _shared_inputs(
    root: Path, settings: Settings, records: Sequence[PreparedRow], tasks: Sequence[Task], reward: str
) -> dict[str, Any]:
    """Hash the prompts, and the code, models and data that score the answers."""
    params = settings.params
    sources = [part.source for part in GivenRewardLocations(root, params, reward).rewards.values()]
    if params.evaluate.judge:
        sources.append(params.evaluate.judge.model)
    hashes = [content_hash(root, source) for source in sources] + episode_hashes(root, tasks)
    if not (hashes and records) and not params.evaluate.benchmarks:
        raise InputError(
            "There is nothing to compare by. That takes held-out prompts with a reward or evaluate.judge, or "
            "evaluate.benchmarks."
        )

    benchmark_hashes = []
    for benchmark in params.evaluate.benchmarks:
        for path in benchmark_files(root, benchmark):
            with path.open("rb") as file:
                benchmark_hashes.append(hashlib.file_digest(file, "sha256").hexdigest())

    prompts = [[row.group.prompt, row.prompt, row.tools, row.fields, row.task] for row in records]
    return {
        "version": [__version__, FORMAT],
        "engine": settings.cluster.roles.sampler.engine,
        "prompts": digest_of({"prompts": prompts}),
        "sources": hashes,
        "commits": {name: commit for name, commit in read_commits(root).items() if name.partition("@")[0] in sources},
        "benchmarks": benchmark_hashes,
    }


def _longest_prompt(name: str, tokenizer: Any, records: Sequence[PreparedRow]) -> int:
    renderer = Renderer(tokenizer)
    try:
        return max((len(renderer.prompt_ids(record.prompt, record.tools)) for record in records), default=0)
    except Unrenderable as error:
        raise InputError(f"The chat template of {name} cannot render a held-out prompt: {error}") from None


def _with_room_for(settings: Settings, prompt_tokens: int) -> Settings:
    """Raise the limits on length, since the prompts may have more of another tokenizer's tokens."""
    data = settings.params.data
    more = max(0, prompt_tokens - data.prompt_limit)
    limits = {"max_prompt_length": data.prompt_limit + more, "max_length": data.max_length + more}
    return replace(settings, params=settings.params.model_copy(update={"data": data.model_copy(update=limits)}))


def _check_models(root: Path, settings: Settings, folders: dict[str, Path]) -> list[_CheckedModel]:
    """Check all models before the first is loaded, and work out each one's job."""
    params = settings.params
    records = gate_prompts(root, Round(), params)
    tasks = tasks_of(params, evaluation_stage(folders.values(), "ppo"))
    reward = _present_reward(root, params)
    check_benchmarks(root, params.evaluate, Reporter())
    shared_inputs = _shared_inputs(root, settings, records, tasks, reward)
    prepared_tokenizer = starting_renderer(root, params).tokenizer

    checked = []
    for name, folder in folders.items():
        find_model(root, ModelSource(name, str(folder)))  # raises if its weights are missing
        require_language_model(folder, name)
        positions = context_length(folder, name)
        tokenizer = load_tokenizer(folder)
        reads_prepared_tokens = same_tokens(tokenizer, prepared_tokenizer)
        own_settings = settings
        if not reads_prepared_tokens:
            longest = _longest_prompt(name, tokenizer, records)
            if positions and longest >= positions:
                raise InputError(f"{name} has {positions:,} positions, and a held-out prompt takes {longest:,}.")
            own_settings = _with_room_for(settings, longest)

        model = RequestedModel.at(name, folder)
        request = CompareRequest(model=model, tasks=tasks, reward=reward, reads_prepared_tokens=reads_prepared_tokens)
        checked.append(_CheckedModel(request, own_settings, {**shared_inputs, "files": model_hash(root, name, folder)}))
    return checked


def _require_same_inputs(root: Path, model: _CheckedModel) -> None:
    """Stop if the prompts or the scorers have changed since the check, as by an edit or by a run beside this one."""
    records = gate_prompts(root, Round(), model.settings.params)
    present = _shared_inputs(root, model.settings, records, model.request.tasks, model.request.reward)
    if any(model.inputs[key] != value for key, value in present.items()):
        raise RunError("The prompts, the reward or a benchmark changed during the comparison. Run the command again.")


def _run_job(root: Path, model: _CheckedModel, result_file: Path) -> None:
    with open_side_job(root, JOB, model.key) as job:
        _require_same_inputs(root, model)
        metrics = job.run(model.request, model.settings, model.inputs)
        _require_same_inputs(root, model)

        rows = []
        with (job.home / COMPARE_SAMPLES).open("rb") as lines:
            for line in lines:
                row = json.loads(line)
                row.pop("prompt", None)
                row[ANSWER] = {key: value for key, value in row[ANSWER].items() if key in _KEPT}
                rows.append(row)
        result_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(result_file, json.dumps({"format": FORMAT, "metrics": metrics, "rows": rows}))


def _where_to_look(root: Path) -> Path:
    """Return the working folder if it lies in the workspace, since a model's path may start there."""
    if Path.cwd().is_relative_to(root):
        return Path.cwd()
    return root


def score_models(
    root: Path, names: Sequence[str], settings: Settings, fresh: bool, say: Callable[[str], None]
) -> list[ScoredModel]:
    """Score each model on the held-out prompts and the benchmarks. With `fresh`, no earlier result is used."""
    with ExitStack() as stack:
        folders = {name: stack.enter_context(open_model(_where_to_look(root), name)).folder for name in names}
        models = _check_models(root, settings, folders)
        result_files = [root / SCORES / f"{digest_of(model.key)}.json" for model in models]
        if fresh:
            for result_file in result_files:
                result_file.unlink(missing_ok=True)

        scored: list[ScoredModel] = []
        for name, model, result_file in zip(names, models, result_files, strict=True):
            if result_file.exists():
                say(f"{name} has been scored in the same way before.")
            else:
                say(f"Scoring {name} ({len(scored) + 1} of {len(names)}).")
                _run_job(root, model, result_file)
            result = json.loads(result_file.read_bytes())
            scored.append(ScoredModel(name, result["metrics"], result["rows"], *_setting_and_seeds(folders[name])))
    return scored
