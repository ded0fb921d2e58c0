import pytest

from rlhf_core.config.files import build_settings, load_settings, update_settings, write_settings
from rlhf_core.config.tasks import Task
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.errors import InputError
from rlhf_core.storage.lineage import TARGETS_FILE
from rlhf_core.workspace.inputs.links import refresh_links

MATHS = {"prompts": "maths.jsonl", "reward": "mine.py:right", "weight": 3, "max_new_tokens": 4096}
GAME = {"prompts": "game.jsonl", "environment": "game.py:Game"}


def test_a_task_takes_what_it_leaves_out_from_the_job():
    changes = {"ppo.max_new_tokens": 100, "rollout.max_new_tokens": 50, "ppo.max_turns": 3}
    params = build_settings(changes, {"tasks": {"maths": MATHS, "game": GAME}}).params
    maths = Task("maths", 3, "mine.py:right", None, 3, 4096)
    assert params.rl_tasks == (Task("game", 1, None, "game.py:Game", 3, 100), maths)
    assert params.dpo_tasks == (Task("game", 1, None, "game.py:Game", 3, 50), maths)
    assert params.answer_limits(["ppo"]) == {"ppo.max_new_tokens": 100, "tasks.maths.max_new_tokens": 4096}
    assert build_settings(changes).params.rl_tasks == (Task("", 1, None, None, 3, 100),)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"maths": MATHS | {"weight": -1}}, r"tasks.maths.weight is -1: input should be greater than or equal to 0\.$"),
        ({"maths": MATHS | {"weight": 0}}, "every task's weight is 0"),
        ({"maths": {"reward": "mine.py:right"}}, "tasks.maths.prompts: Field required"),
        ({"maths": MATHS | {"wieght": 2}}, r"unknown key tasks.maths.wieght. Did you mean tasks.maths.weight\?"),
        ({"a/b": MATHS}, "tasks is 'a/b': a task's name may have only"),
        ({"maths": "maths.jsonl"}, "tasks.maths is 'maths.jsonl', but must be a block"),
        ({"maths": MATHS | {"max_turns": 2}}, "tasks.maths.max_turns has no effect"),
        ({"maths": MATHS, "idle": {"prompts": "x", "reward": "none"}}, "nothing scores the task idle"),
    ],
)
def test_a_wrong_task_is_refused_by_name(tasks, message):
    with pytest.raises(InputError, match=message):
        build_settings({"tasks": tasks})


def test_params_yaml_keeps_a_task_as_it_was_written(tmp_path):
    write_settings(tmp_path, build_settings())
    update_settings(tmp_path, {"tasks": {"maths": MATHS}})
    update_settings(tmp_path, {"tasks.maths.weight": 2})
    assert read_yaml(tmp_path / "params.yaml")["tasks"] == {"maths": MATHS | {"weight": 2}}


def test_stages_depend_on_the_tasks_code_and_the_reward_stage_only_on_whether_it_is_needed(tmp_path):
    write_settings(tmp_path, build_settings())
    (tmp_path / "mine.py").write_text("import helper\n")
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "game.py").write_text("")

    def reward_target(changes):
        update_settings(tmp_path, changes)
        refresh_links(tmp_path, load_settings(tmp_path).params)
        return read_yaml(tmp_path / TARGETS_FILE)["reward"]

    unneeded = reward_target({"tasks": {"maths": MATHS, "game": GAME}})
    linked = {path.resolve().name for path in (tmp_path / "data/links").glob("scoring*/*") if path.is_symlink()}
    assert linked == {"mine.py", "helper.py", "game.py"}
    assert reward_target({"tasks.maths.weight": 1}) == unneeded is not None
    assert reward_target({"tasks.chat.prompts": "chat.jsonl"}) is None
