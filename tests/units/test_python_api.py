"""Functions as values of settings, rewards from importable modules, and the API's names."""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
from contextlib import closing

import pytest

import rlhf_flows
from rlhf_core.config.files import build_settings, load_settings, update_settings
from rlhf_core.errors import InputError
from rlhf_core.rewards.answers import exact_answer
from rlhf_core.rewards.function import RewardFunction
from rlhf_core.rewards.interface import RewardInput
from rlhf_core.runtime.imports import MODULE_PATH, importable_modules
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.migrations import format_2, format_3
from rlhf_core.workspace.migrations.upgraded import UpgradedWorkspace
from rlhf_flows.user_functions import plain_value, sharing_module_path

REWARD = (
    "from .units import UNIT\n\n\ndef length(completions):\n    return [UNIT * len(text) for text in completions]\n"
)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A folder on `sys.path`, outside the workspace, with a package and a plain module."""
    folder = tmp_path / "library"
    (folder / "own_kit").mkdir(parents=True)
    (folder / "own_kit/__init__.py").write_text("")
    (folder / "own_kit/units.py").write_text("UNIT = 2\n")
    (folder / "own_kit/scores.py").write_text(REWARD)
    (folder / "own_file.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith(("own_kit", "own_file"))]:
        del sys.modules[name]


def test_no_submodule_hides_a_name_of_the_api():
    submodules = {module.name for module in pkgutil.iter_modules(rlhf_flows.__path__)}
    assert not submodules & set(rlhf_flows.__all__)
    assert list(inspect.signature(rlhf_flows.plan).parameters) == ["workspace", "stage", "settings"]


def test_functions_become_their_names_at_any_depth(modules, tmp_path):
    length = importlib.import_module("own_kit.scores").length
    one = importlib.import_module("own_file").one
    settings = {"reward.from": exact_answer, "tasks": {"a": {"reward": length}}, "scoring.extra": [{"source": one}]}
    assert plain_value(settings, tmp_path) == {
        "reward.from": "rlhf_core.rewards.answers:exact_answer",
        "tasks": {"a": {"reward": "own_kit.scores:length"}},
        "scoring.extra": [{"source": "library/own_file.py:one"}],
    }


def test_functions_that_no_other_process_could_import_are_refused(tmp_path):
    def inner(completions):
        return []

    in_notebook = {"__name__": "__main__"}
    exec("def cell(completions): pass", in_notebook)
    cases = {"made inside": inner, "notebook": in_notebook["cell"], "partial object": functools.partial(exact_answer)}
    for message, function in cases.items():
        with pytest.raises(InputError, match=f"{message}.*at the top level of a module"):
            rlhf_flows.init(tmp_path / "new", settings={"reward.from": function})
    assert not (tmp_path / "new").exists()


def test_a_module_on_sys_path_scores_in_its_own_process(modules, tmp_path):
    with sharing_module_path(), closing(RewardFunction(tmp_path, "own_kit.scores:length", timeout=60)) as reward:
        assert reward([RewardInput("question", "abc", [], {})]) == [6]
    assert MODULE_PATH not in os.environ
    assert "own_kit" not in sys.modules


def test_the_stage_depends_on_the_module_and_on_what_it_imports(root, modules):
    update_settings(root, {"reward.from": "own_kit.scores:length"})
    refresh_links(root, load_settings(root).params)
    links = {link.name: link.resolve() for link in (root / "data/links/reward_imports").iterdir()}
    assert links == {f"own_kit-{name}": modules / "own_kit" / name for name in ("__init__.py", "scores.py", "units.py")}
    assert importable_modules(root, "rlhf_core.rewards.answers:exact_answer") == {}


def test_an_upgrade_reruns_no_stage_for_a_module_that_was_not_tracked_before(modules, tmp_path):
    workspace = UpgradedWorkspace(tmp_path / "old", build_settings(), {})
    link = "data/links/reward_imports"

    def upgraded(recorded):
        inputs = {"params.yaml": {"reward": {"from": "own_kit.scores:length"}}, link: recorded}
        format_3.migrate_inputs("reward", inputs, workspace)
        return inputs[link]

    files = {f"own_kit-{name}": modules / "own_kit" / name for name in ("__init__.py", "scores.py", "units.py")}
    assert upgraded(format_2.PLACEHOLDER_MD5) == format_2.hash_of_link(files)
    assert upgraded("of another file.dir") == "of another file.dir"
