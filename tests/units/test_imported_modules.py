import pytest

from rlhf_core.config.params import Params
from rlhf_core.runtime.imports import local_modules
from rlhf_core.stage_inputs.snapshots import PLACEHOLDER
from rlhf_core.workspace.inputs.links import refresh_links

FILES = {
    "checks/mine.py": "import json, beside\ndef reward():\n    from kit import text\n",
    "checks/beside.py": "import sys, importlib\nsys.path.insert(0, 'lib')\nimportlib.import_module('far')",
    "kit/__init__.py": "",
    "kit/text.py": "from . import text\nfrom .deep.words import *",
    "kit/deep/words.py": "def broken(:",
    "kit/unused.py": "",
    "lib/far.py": "",
}


@pytest.fixture
def root(tmp_path):
    for name, code in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    return tmp_path


def test_imports_are_followed_without_running_them(root):
    def found(source):
        return {str(path.relative_to(root)) for path in local_modules(root, source)}

    assert found("checks/mine.py:reward") == FILES.keys() - {"kit/unused.py"}
    assert found("kit.text:reward") == {"kit/__init__.py", "kit/text.py", "kit/deep/words.py"}


@pytest.mark.parametrize(
    ("link", "settings"),
    [
        ("reward_imports", {"reward": {"from": "kit/text.py:f"}}),
        ("scoring_imports", {"scoring": {"extra": [{"source": "kit/text.py:f"}]}}),
        ("judge_imports", {"evaluate": {"judge": {"model": "kit/text.py:f"}}}),
        ("ppo_imports", {"ppo": {"advantage": "kit/text.py:f"}}),
        ("dpo_imports", {"dpo": {"loss": "kit/text.py:f"}}),
    ],
)
def test_the_links_follow_the_imports(root, link, settings):
    link, params = root / "data/links" / link, Params.model_validate(settings)
    refresh_links(root, Params())
    refresh_links(root, params)
    assert [path.resolve() for path in link.iterdir()] == [root / "kit/deep/words.py"]
    (root / "kit/text.py").write_text("")
    refresh_links(root, params)
    assert link.read_text() == PLACEHOLDER
