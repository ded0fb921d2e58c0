"""Decides which task each row of `rlhf generate` belongs to, and what scores its answers."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.params import NO_REWARD, Params
from ..config.reward_kinds import reward_kind_of
from ..config.tasks import UNNAMED, Task
from ..environments.server_files import files_with_servers
from ..errors import InputError
from ..models.files import local_path
from ..rewards.sources import local_files
from ..runtime.command_files import command_hash
from ..runtime.imports import importable_modules
from ..stage_inputs.generate_request import RequestedReward
from ..stage_inputs.model_locations import REWARD_MODEL
from ..stage_inputs.prompt_spool import TaskChooser
from ..stage_inputs.requests import model_fingerprint
from ..storage.lineage import read_record


def task_of_file(root: Path, params: Params, file: str) -> str | None:
    """Return the name of the task whose `prompts` is this file, if there is just one."""
    names = []
    for name, task in params.tasks.items():
        if task.prompts == file or (root / task.prompts).resolve() == Path(file).resolve():
            names.append(name)
    if len(names) != 1:
        return None
    return names[0]


def task_chooser(params: Params, wanted: str | None, of_file: str | None) -> TaskChooser:
    """Return what names a row's task: `wanted`, or else the row's field `task`, the file's task, or the only task."""
    if wanted is not None and wanted not in params.tasks:
        raise InputError(f"There is no task {wanted}. The settings have {', '.join(params.tasks) or 'no `tasks`'}.")
    default = of_file or UNNAMED
    if len(params.tasks) == 1:
        (default,) = params.tasks

    def task_of(values: dict[str, Any]) -> str:
        if wanted:
            return wanted
        named = values.get("task")
        if isinstance(named, str) and named in params.tasks:
            return named
        return default

    return task_of


def tasks_named(params: Params, names: Collection[str], max_new_tokens: int | None) -> tuple[Task, ...]:
    """Return these tasks as RL runs them. Rows of no task are answered as in a job without `tasks`."""
    without_tasks = params.model_copy(update={"tasks": {}})
    by_name = {task.name: task for task in (*without_tasks.rl_tasks, *params.rl_tasks)}
    tasks = [by_name[name] for name in sorted(names)]
    return tuple(replace(task, max_new_tokens=max_new_tokens or task.max_new_tokens) for task in tasks)


def shared_reward(root: Path, params: Params) -> str | None:
    """Return the reward of the tasks that name none. None stands for a reward model that has not been trained."""
    given = params.shared_reward
    if given and (given == NO_REWARD or reward_kind_of(given) != "model"):
        return given
    if not (root / REWARD_MODEL / "config.json").exists():
        return given

    made_from = read_record(root / REWARD_MODEL).get("settings", {}).get("reward", {}).get("from")
    if made_from == given:  # the stage may have tuned a given model on people's judgements
        return REWARD_MODEL
    return given


def _configured_rewards(root: Path, params: Params, tasks: Sequence[Task]) -> list[RequestedReward]:
    """List the parts of the reward that training gives to these tasks."""
    scoring = params.scoring
    shared = shared_reward(root, params)
    tasks_by_source: dict[str, list[str]] = {}
    for task in tasks:
        source = task.reward or shared
        if source is None and scoring.weight and (scoring.extra or task.has_episodes):
            raise InputError(
                "A part of the reward is a model that has not been trained. Run `rlhf run reward` first, or name "
                "another reward with --reward, which may be `none`."
            )
        if source and source != NO_REWARD and scoring.weight:
            tasks_by_source.setdefault(source, []).append(task.name)

    rewards = []
    for source, names in tasks_by_source.items():
        rewards.append(RequestedReward(key="the reward", source=source, weight=scoring.weight, tasks=tuple(names)))
    all_names = tuple(task.name for task in tasks)
    for extra in scoring.extra:
        rewards.append(RequestedReward(key="scoring.extra", source=extra.source, weight=extra.weight, tasks=all_names))
    return rewards


def _from_here(source: str) -> str:
    """Make a reward's path absolute if it is found from the working folder. Else it starts at the workspace."""
    path = local_files(Path.cwd(), source)
    if path is None:
        return source
    if reward_kind_of(source) != "function":
        return str(path)
    module, _, function = source.rpartition(":")
    if module.endswith(".py"):
        return f"{path}:{function}"
    return source


def rewards_for(root: Path, params: Params, tasks: Sequence[Task], given: str | None) -> dict[str, RequestedReward]:
    """Return the parts of the reward, by the names of their workers: the `given` one, or else those of training."""
    if given == NO_REWARD:
        return {}
    if given:
        names = tuple(task.name for task in tasks)
        rewards = [RequestedReward(key="--reward", source=_from_here(given), weight=1.0, tasks=names)]
    else:
        rewards = _configured_rewards(root, params, tasks)
    worker_names = ["reward", *(f"reward-{number}" for number in range(2, len(rewards) + 1))]
    return dict(zip(worker_names, rewards, strict=False))


def content_hash(root: Path, source: str) -> str:
    """Return a hash of the local files behind a reward or an environment, so that no job resumes after an edit."""
    kind = reward_kind_of(source)
    path = local_path(root, source) if kind in ("model", "judge") else None
    if path and path.is_dir():
        return model_fingerprint(path)

    files = [path] if path else []
    if kind == "function":
        files = [*files_with_servers(root, source), *importable_modules(root, source).values()]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def episode_hashes(root: Path, tasks: Sequence[Task]) -> list[str]:
    """Return a hash of the code of each task's environment or agent."""
    hashes = []
    for task in tasks:
        if task.environment:
            hashes.append(content_hash(root, task.environment))
        elif task.agent:
            hashes.append(command_hash(root, task.agent))
    return hashes
