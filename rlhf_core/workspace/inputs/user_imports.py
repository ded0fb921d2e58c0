"""Finds the modules that the user's functions import, and the files of their agents and benchmarks, for DVC.

Each link of `IMPORT_LINKS` is a folder of links to those files or, while there are none, the usual placeholder.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...config.params import NO_REWARD
from ...config.reward_kinds import reward_kind_of
from ...environments.server_files import files_with_servers
from ...harness.task_files import benchmark_files
from ...rewards.sources import local_files
from ...runtime.command_files import command_files_anywhere
from ...runtime.imports import importable_modules
from ...stages.table import OUTPUTS

#: Settings as `params.yaml` or `dvc.lock` holds them. Any block may be missing.
Values = Mapping[str, Any]


def _block(values: Values, name: str) -> Values:
    return values.get(name) or {}


def _reward_sources(values: Values) -> list[str | None]:
    return [_block(values, "reward").get("from")]


def scoring_sources(values: Values) -> list[str]:
    """List what the link `scoring` stands for: the extra rewards, and the tasks' own rewards and environments."""
    sources = [extra["source"] for extra in _block(values, "scoring").get("extra", ())]
    for _, task in sorted(_block(values, "tasks").items()):
        sources += [task.get("reward"), task.get("environment")]
    return [source for source in sources if source and source != NO_REWARD]


def _judge_sources(values: Values) -> list[str | None]:
    evaluate = _block(values, "evaluate")
    return [_block(evaluate, "judge").get("model")]


def _ppo_sources(values: Values) -> list[str | None]:
    ppo = _block(values, "ppo")
    return [ppo.get("loss"), ppo.get("advantage"), ppo.get("environment")]


def _dpo_sources(values: Values) -> list[str | None]:
    return [_block(values, "dpo").get("loss")]


#: The link for what only an evaluation reads. It also holds the task files, the code and the data of benchmarks.
_EVALUATION_LINK = "data/links/judge_imports"
#: For each link, how to read the settings that may name a user's function.
IMPORT_LINKS: dict[str, Callable[[Values], Sequence[str | None]]] = {
    "data/links/reward_imports": _reward_sources,
    "data/links/scoring_imports": scoring_sources,
    _EVALUATION_LINK: _judge_sources,
    "data/links/ppo_imports": _ppo_sources,
    "data/links/dpo_imports": _dpo_sources,
}


def _ppo_agents(values: Values) -> list[Sequence[str] | None]:
    return [_block(values, "ppo").get("agent")]


def _task_agents(values: Values) -> list[Sequence[str] | None]:
    return [task.get("agent") for task in _block(values, "tasks").values()]


#: For the links that also hold the files of agents, how to read those agents' commands.
AGENT_LINKS: dict[str, Callable[[Values], Sequence[Sequence[str] | None]]] = {
    "data/links/ppo_imports": _ppo_agents,
    "data/links/scoring_imports": _task_agents,
}


def agent_files(root: Path, values: Values, links: Collection[str] = AGENT_LINKS.keys()) -> list[Path]:
    """List the files of the agents that belong to these links."""
    files = []
    for link, commands_in in AGENT_LINKS.items():
        if link in links:
            for command in commands_in(values):
                files += command_files_anywhere(root, command or ())
    return files


def _flat_name(root: Path, file: Path) -> str:
    """Name the link to a file after its path: `kit/text.py` becomes `kit-text.py`."""
    base = root if file.is_relative_to(root) else file.anchor
    return "-".join(file.relative_to(base).parts)


def _is_in_an_output(root: Path, file: Path) -> bool:
    return any(file.is_relative_to(root / output) for output in OUTPUTS)


def _functions(link: str, values: Values) -> list[str]:
    if link not in IMPORT_LINKS:
        return []
    return [source for source in IMPORT_LINKS[link](values) if source and reward_kind_of(source) == "function"]


def workspace_files(root: Path, link: str, values: Values) -> dict[str, Path]:
    """Return the files of a link's folder that are found from the workspace, by their names in that folder.

    A file that defines a function is left out, since it has a link of its own. So are the outputs of stages.
    """
    root = root.resolve()
    files = agent_files(root, values, [link])
    for source in _functions(link, values):
        defining_file = Path(os.path.normpath(local_files(root, source) or root))
        files += [file for file in files_with_servers(root, source) if file != defining_file]

    if link == _EVALUATION_LINK:
        for benchmark in _block(values, "evaluate").get("benchmarks", ()):
            files += benchmark_files(root, benchmark)
    return {_flat_name(root, file): file for file in files if not _is_in_an_output(root, file)}


def imported_files(root: Path, link: str, values: Values) -> dict[str, Path]:
    """Return all files that belong in a link's folder: the workspace's, and those of modules on Python's path."""
    files = workspace_files(root, link, values)
    for source in _functions(link, values):
        for name, file in importable_modules(root.resolve(), source).items():
            files[name.replace("/", "-")] = file
    return files
