"""The Python API, which is also behind the commands of the same names.

Imports are inside the functions, so that `import rlhf_flows` is quick.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from rlhf_core.errors import InputError
from rlhf_core.runtime.process_setup import prepare_environment

from .api_types import AnyPath, Compared, Generated, JobPlan, RewardLike, RoundsResult
from .user_functions import plain_value, sharing_module_path


@sharing_module_path()
def init(
    folder: AnyPath, *, blank: bool = False, recipe: str | None = None, settings: Mapping[str, Any] | None = None
) -> Path:
    """Create a workspace, and return its path.

    It holds an example that runs as it is, unless `blank` is set or a `recipe` such as "mix" is named. `settings` maps
    dotted keys to values, as in `{"ppo.steps": 4}`.
    """
    from rlhf_core.workspace.scaffold import create_workspace

    prepare_environment()
    root = Path(folder).resolve()
    create_workspace(root, blank, plain_value(settings or {}, root), recipe)
    return root


@sharing_module_path()
def run(
    workspace: AnyPath = ".",
    stages: Sequence[str] = (),
    *,
    settings: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Run the pipeline up to `stages`, by default all of it, and return each stage's metrics.

    `settings` are written to the workspace's settings files first. With a `name`, the result is kept as an experiment.
    """
    from rlhf_core.config.files import load_settings
    from rlhf_core.runtime import fork_server
    from rlhf_core.stages.table import STAGES
    from rlhf_core.storage.journal import is_locked
    from rlhf_core.workspace.dvc.repository import require_known
    from rlhf_core.workspace.experiments.names import require_free_name
    from rlhf_core.workspace.scaffold import find_workspace, stage_names

    from .preloading import start_fork_server

    prepare_environment()
    # Mistakes are reported before the seconds that Prefect takes to start.
    root = find_workspace(Path(workspace))
    changes = plain_value(settings or {}, root)
    load_settings(root, changes)
    for stage in stages:
        require_known(stage, stage_names(root))
    if name is not None:
        require_free_name(root, name)

    has_new_stage = not all((root / "metrics" / f"{stage}.json").exists() for stage in stages or STAGES)
    with fork_server.shared():
        # A stage that has never finished is going to run, so its libraries can load while Prefect starts.
        if has_new_stage and not is_locked(root, "run"):
            start_fork_server()

        from .pipeline import pipeline
        from .server import prefect_server

        with prefect_server(root):
            return pipeline(str(root), list(stages), changes, name)


@sharing_module_path()
def run_rounds(
    workspace: AnyPath = ".",
    rounds: int = 1,
    *,
    settings: Mapping[str, Any] | None = None,
    new_line: bool = False,
    candidate: AnyPath | None = None,
) -> RoundsResult:
    """Run rounds, each of which trains a candidate and puts it to the promotion gate.

    The result has each round's outcome under `rounds` and, if they had to stop, the reason under `stopped`.
    `settings` are written to the settings files first. `new_line` starts again from the SFT model. `candidate` is a
    model that the first round puts to the gate as it is, in place of training one.
    """
    from rlhf_core.config.files import load_settings
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    root = find_workspace(Path(workspace))
    changes = plain_value(settings or {}, root)
    load_settings(root, changes)
    if rounds < 1:
        raise InputError(f"The number of rounds is {rounds}, but must be 1 or more.")
    if candidate is not None:
        candidate = os.fspath(candidate)
        if Path(candidate, "config.json").is_file() and Path.cwd() != root:
            candidate = str(Path(candidate).resolve())  # the round looks for it from the workspace

    from .rounds import dpo_round
    from .server import prefect_server

    with prefect_server(root):
        return cast(RoundsResult, dpo_round(str(root), rounds, changes, new_line, candidate))


@sharing_module_path()
def compare(
    models: Sequence[AnyPath],
    *,
    workspace: AnyPath = ".",
    fresh: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Compared:
    """Score models on the same held-out prompts and benchmarks, and return what `rlhf compare --json` prints.

    Each gain is over the first model. A model that was scored in the same way before is not run again, unless `fresh`
    is set. `settings` count for this call only.
    """
    from rlhf_core.workspace.scaffold import find_workspace

    from .comparing import compare_models

    prepare_environment()
    if isinstance(models, str | os.PathLike) or not models:
        raise InputError('compare takes a list of models, such as ["sft", "ppo"].')
    root = find_workspace(Path(workspace))
    names = [os.fspath(model) for model in models]
    return compare_models(root, names, plain_value(settings or {}, root), fresh)


def rollback(workspace: AnyPath, to: int | str) -> None:
    """Make a round's model the champion. `to` is the round's number or tag, or `sft`."""
    from rlhf_core.rounds.history import parse_round
    from rlhf_core.workspace.locks import while_idle
    from rlhf_core.workspace.rounds.steps import choose_champion
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    root = find_workspace(Path(workspace))
    with while_idle(root):
        choose_champion(root, parse_round(to))


@sharing_module_path()
def plan(workspace: AnyPath = ".", stage: str | None = None, *, settings: Mapping[str, Any] | None = None) -> JobPlan:
    """Predict whether a stage, or the whole job, fits in memory and on disk. One that does not is no error here.

    It loads no weights and writes nothing, so `settings` count for this call only.
    """
    from rlhf_core.config.files import load_settings
    from rlhf_core.planner.plan_tables import combined_json

    from .commands.options import find_settings_folder
    from .planning import plan_job

    prepare_environment()
    start = Path(workspace).resolve()
    root = find_settings_folder(start) or start
    plans = plan_job(root, load_settings(root, plain_value(settings or {}, root)), stage)
    return cast(JobPlan, combined_json(plans))


@sharing_module_path()
def generate(
    model: AnyPath,
    file: AnyPath,
    output: AnyPath,
    *,
    workspace: AnyPath = ".",
    samples: int = 1,
    task: str | None = None,
    reward: RewardLike | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    reading: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Generated:
    """Have a model answer each row of a file, and write the rows to `output` with `responses` and `scores`.

    The same call resumes one that was cut short. `workspace` may be any folder, and `settings` count for this call
    only. `reading` takes the options of a source, as in `{"columns": {"prompt": "task_text"}}`.
    """
    from rlhf_core.config.files import validate
    from rlhf_core.workspace import generating

    from .commands.file_input import StderrNotices

    prepare_environment()
    here = Path(workspace).resolve()
    if not here.is_dir():
        raise InputError(f"{workspace} is not a folder.")
    root = generating.settings_folder(here) or here
    given = {
        "samples": samples,
        "task": task,
        "reward": reward,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "overwrite": overwrite,
    }
    options = validate(generating.GenerateOptions, plain_value(given, root), "generate")
    changes = plain_value(settings or {}, root)
    counts = generating.generate(
        here, os.fspath(model), os.fspath(file), Path(output), options, changes, reading or {}, StderrNotices()
    )
    return Generated(**counts)
