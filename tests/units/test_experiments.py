"""Names, grids and the folders of a sweep's cells. Nothing here trains."""

import pytest

from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.experiments.cell_folders import unfinished_cells
from rlhf_core.workspace.experiments.cells import Sweep
from rlhf_core.workspace.experiments.grid import combinations, first_seeded_stage, parse_grid
from rlhf_core.workspace.experiments.names import require_free_name
from rlhf_core.workspace.git import git
from rlhf_core.workspace.scaffold import create_workspace

UP_TO_PPO = ["prepare", "sft", "reward", "ppo", "evaluate_ppo"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    (folder / "base").mkdir()
    (folder / "base/config.json").write_text("{}")
    root = folder / "workspace"
    create_workspace(root, blank=True, changes={"model.name": "../base"})
    (root / "mine.py").write_text("def score(completions):\n    return [0 for _ in completions]\n")
    (root / "data/raw/sft/part").mkdir()
    (root / "data/raw/sft/part/rows.jsonl").write_text('{"prompt": "1:", "completion": "a"}\n')
    git(root, "branch", "work")
    return root


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sft", "a model of the pipeline"),
        ("champion", "a model of the pipeline"),
        ("round-0002", "a round"),
        ("7", "a round"),
        ("work", "a branch"),
        *((name, "letters and digits") for name in ("", "a b", "a/b", "a:sft", "-a", "a..b", "a.lock", "a" * 101)),
    ],
)
def test_a_name_that_means_something_else_or_that_git_cannot_store_is_refused(root, name, reason):
    with pytest.raises(InputError, match=reason):
        require_free_name(root, name)


def test_a_grids_values_are_yaml():
    grid = parse_grid(["ppo.learning_rate=1e-6, 0.5", "reward.from=a.py:f,null", "evaluate.benchmarks=[a,b],[]"])
    assert grid == {
        "ppo.learning_rate": [1e-6, 0.5],
        "reward.from": ["a.py:f", None],
        "evaluate.benchmarks": [["a", "b"], []],
    }


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["seed"], "takes key=a,b"),
        (["seed="], "one or more values"),
        (["seed=[1"], "not a list of YAML values"),
        (["seed=1", "seed=2"], "twice"),
        (["seed=1,1"], "the same result"),
        (["ppo.stepz=1,2"], "Did you mean ppo.steps"),
        (["ppo.steps=1,0"], "ppo.steps is 0"),
        (["checkpoint_in_background=true,false"], "the same result"),
        (["seed=" + ",".join(map(str, range(13))), "ppo.steps=1,2,3,4,5"], "65 cells"),
    ],
)
def test_a_bad_grid_is_refused(root, arguments, reason):
    with pytest.raises(InputError, match=reason):
        combinations(root, parse_grid(arguments), {})


@pytest.mark.parametrize(
    ("other_key", "chosen", "expected"),
    [
        ("ppo.steps", None, "ppo"),
        ("evaluate.prompts", None, "ppo"),
        ("sft.epochs", None, "sft"),
        ("ppo.steps", "sft", "sft"),
    ],
)
def test_a_cells_seed_counts_from_the_first_stage_that_differs(root, other_key, chosen, expected):
    assert first_seeded_stage(root, UP_TO_PPO, {other_key: [1, 2], "seed": [0, 1]}, chosen) == expected


def test_a_setting_that_no_stage_of_the_sweep_reads_is_refused(root):
    earlier_cells = list(unfinished_cells(root))
    with pytest.raises(InputError, match=r"No stage up to sft reads ppo\.steps"):
        Sweep(root, "sft", {"ppo.steps": [1, 2]}, {}).make_cells(print)
    assert list(unfinished_cells(root)) == earlier_cells


def test_a_cell_keeps_the_code_that_it_began_with_and_is_named_after_it(root):
    sweep = Sweep(root, "ppo", {"seed": [5]}, {"reward.from": "mine.py:score"})
    (cell,) = sweep.make_cells(print)
    assert cell.name == f"seed-5-{cell.digest[:6]}"
    assert cell.seeds == {"prepare": 0, "sft": 0, "reward": 0, "ppo": 5}
    assert (cell.root / "data/links/model").resolve() == root.parent / "base"
    assert load_settings(cell.root).params.reward.from_ == "mine.py:score"
    assert load_settings(root).params.reward.from_ is None
    assert input_hashes(cell.root, "prepare") == input_hashes(root, "prepare")

    (root / "mine.py").write_text("def score(completions):\n    return [1 for _ in completions]\n")
    assert "[0 for" in (cell.root / "mine.py").read_text()
    (again,) = sweep.make_cells(print)
    assert again.root == cell.root and again.name != cell.name
