"""`rlhf init --recipe`. The test of the wheel checks that an installed package has the recipes too."""

import runpy
from pathlib import Path

import pytest

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.preparation import list_all_sources
from rlhf_core.errors import InputError
from rlhf_core.workspace.git import git
from rlhf_core.workspace.inputs.links import check_links
from rlhf_core.workspace.recipes import describe_recipe, known_recipes, recipe_copied
from rlhf_core.workspace.scaffold import create_workspace

RECIPES = Path(__file__).parents[2] / "recipes"
NAMES = sorted(path.stem for path in RECIPES.glob("[a-z]*"))


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_comes_with_what_its_settings_name(tmp_path, name):
    with recipe_copied(name, tmp_path, with_data=True):
        assert describe_recipe(name)
    recipe = known_recipes()[name]
    if recipe.is_file():
        assert (tmp_path / recipe.name).read_bytes() == recipe.read_bytes()
        return

    params = load_settings(tmp_path).params
    check_links(tmp_path, params)
    prompts = list_all_sources(tmp_path, params.data, params.task_sources)["prompts"]
    assert all(prompts.values()) == (recipe / "make_data.py").exists()


def test_a_recipe_becomes_a_committed_workspace_with_the_users_changes(tmp_path):
    root = tmp_path / "new"
    assert not create_workspace(root, False, {"tasks.counting.weight": 3}, "mix")
    tasks = load_settings(root).params.rl_tasks
    assert {task.name: task.weight for task in tasks} == {"counting": 3, "sentences": 1, "stories": 1}
    assert len((root / "data/raw/prompts/stories.jsonl").read_text().splitlines()) == 600
    assert not (root / "data/raw/README.md").exists()
    assert not git(root, "status", "--porcelain").strip()


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("../recipes/mix", {}, "There is no recipe `../recipes/mix`. The recipes are agent, arithmetic, calculator"),
        ("mix", {"ppo.step": 3}, "ppo.step"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, recipe, changes, message):
    with pytest.raises(InputError, match=message):
        create_workspace(tmp_path / "new", False, changes, recipe)
    assert not list(tmp_path.iterdir())


def test_a_recipe_replaces_no_file(tmp_path):
    (tmp_path / "form.py").write_text("mine")
    with pytest.raises(InputError, match=r"already holds form\.py"):
        create_workspace(tmp_path, False, {}, "mix")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_rule_of_form():
    short_sentence = runpy.run_path(str(RECIPES / "mix/form.py"))["short_sentence"]
    answers = [
        "The old dog sleeps.",
        "Dog.",
        "The cat sleeps.",
        "The dog sleeps",
        "A dog. A dog.",
        f"A{' big' * 7} dog.",
    ]
    assert short_sentence(answers, ["dog"] * 6) == [1, 0, 0, 0, 0, 0]
