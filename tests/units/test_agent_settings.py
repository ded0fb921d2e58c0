"""An agent in the settings: its command's files, and all that depends on them. No agent runs here."""

import os

import pytest
from pydantic import TypeAdapter
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.files import build_settings, load_settings, parse_assignments, update_settings
from rlhf_core.config.unused import unused_in_parts
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.errors import InputError
from rlhf_core.rewards.totals import Reward
from rlhf_core.rl.metrics import describe, episode_metrics
from rlhf_core.runtime.command_files import MAX_FILE_BYTES, command_files, command_hash
from rlhf_core.stage_inputs.evaluation_requests import CompareRequest
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.storage.runs import family_of
from rlhf_core.storage.samples import TRAINING, sample_log
from rlhf_core.trajectories import Trajectory, Transcript
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.experiments.cell_folders import make_cell
from rlhf_core.workspace.experiments.grid import combinations, parse_grid
from rlhf_core.workspace.experiments.saving import take_snapshot
from rlhf_core.workspace.generation_rewards import episode_hashes
from rlhf_core.workspace.git import git
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.scaffold import create_workspace
from rlhf_flows.commands.samples import _print_extremes
from rlhf_flows.samples import RankedAnswers, answer_text, format_scores, other_conversations

AGENT = ["python", "agent.py"]
FILES = {
    "agent.py": "import json, helper\n",
    "helper.py": "",
    "my agent.py": "",
    "run.sh": '#!/bin/sh\n# python "my agent.py"\necho a > made.yaml\npython "$HERE/agent.py" --config made.yaml\n',
    "bin/start": "#!/usr/bin/env python\nimport helper\n",
    "bot/__init__.py": "",
    "bot/__main__.py": "from . import tools\n",
    "bot/tools.py": "",
    "js/go.sh": 'cd "$(dirname "$0")"\nnode main.js\n',
    "js/main.js": "",
    "keys.yaml": "",
    "made.yaml": "",
    "prompt.txt": "",
    "agent.log": "",
    "out.json": "",
    "big.yaml": "x" * (MAX_FILE_BYTES + 1),
    "venv/pyvenv.cfg": "",
    "venv/bin/mini": "#!/usr/bin/env python\n",
}


def write_files(root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    create_workspace(tmp_path / "workspace", blank=True, changes={"model.name": "../base", "reward.from": "x.py:f"})
    return write_files(tmp_path / "workspace")


# The settings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ppo.agent": "python agent.py"}, r'a list of words, such as \["python", "agent.py"\]'),
        ({"ppo.agent": []}, "begins with a program"),
        ({"ppo.agent": [""]}, "begins with a program"),
        ({"ppo.agent": [*AGENT, "--rate", 0.1]}, "put 0.1 in quotes"),
        ({"ppo.agent": [*AGENT, "a\0"]}, "null character"),
        ({"ppo.agent": [*AGENT, "http://me:secret@127.0.0.1"]}, "no credentials"),
        ({"ppo.agent": [*AGENT, "--judge-api-key", "secret"]}, "may hold no key"),
        ({"ppo.agent": [*AGENT, "--token=secret"]}, "may hold no key"),
        ({"ppo.agent": ["env", "HF_TOKEN=secret", *AGENT]}, "may hold no key"),
        ({"ppo.agent": [*AGENT, "-k", "sk-" + "secret" * 4]}, "may hold no key"),
        ({"ppo.agent": "python agent.py --password secret"}, "may hold no key"),
        ({"ppo.agent": AGENT, "ppo.environment": "a.py:A"}, "ppo: .* either agent or environment"),
        ({"tasks.a": {"prompts": "a", "agent": AGENT, "environment": "a.py:A"}}, r"tasks.a: .* or environment, and"),
        ({"tasks.a": {"prompts": "a", "agent": "go"}}, r'tasks.a.agent is .* \["go"\]\.$'),
        ({"tasks.a": {"prompts": "a", "max_turn_tokens": 9}}, "tasks.a.max_turn_tokens has no effect"),
    ],
)
def test_a_wrong_agent_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message) as refusal:
        build_settings(changes)
    assert "secret" not in str(refusal.value) and "auto" not in str(refusal.value)


def test_options_that_only_sound_like_keys_are_accepted():
    words = (*AGENT, "--max-tokens", "9", "--eos-token", "x", "--key", "answer", "--api-key-file", "judge.txt")
    assert build_settings({"ppo.agent": list(words)}).params.ppo.agent == words


@pytest.mark.parametrize("shared", [{"agent": ["shared"]}, {"environment": "shared.py:A"}])
def test_a_tasks_own_agent_or_environment_replaces_either(shared):
    tasks = {
        "a": {"prompts": "a", "agent": ["own"], "max_turn_tokens": 5},
        "b": {"prompts": "b", "environment": "own.py:A"},
        "c": {"prompts": "c"},
    }
    params = build_settings({"ppo": shared | {"max_turn_tokens": 9}, "tasks": tasks}).params
    a, b, c = params.rl_tasks
    assert (a.agent, a.environment, a.max_turn_tokens) == (("own",), None, 5)
    assert (b.agent, b.environment, b.max_turn_tokens) == (None, "own.py:A", 9)
    assert (c.agent, c.environment) == (params.ppo.agent, params.ppo.environment)
    assert [task.has_episodes for task in params.dpo_tasks] == [True, True, False]


def test_an_agent_is_enough_to_learn_from_and_its_limit_is_not_that_of_one_context(tmp_path):
    params = build_settings({"reward.from": "none", "ppo": {"agent": AGENT, "max_turn_tokens": 9}}).params
    assert params.runs_ppo and ModelLocations(tmp_path, params, ahead=True).has_rl_signal
    assert unused_in_parts(params) == []
    assert list(params.answer_limits(["ppo", "rollout"], with_agents=False)) == ["rollout.max_new_tokens"]
    assert build_settings({"tasks.a": {"prompts": "a", "agent": AGENT}}).params.shared_reward == "none"

    (unused,) = unused_in_parts(build_settings({"ppo.max_turn_tokens": 9}).params)
    assert unused.key == "ppo.max_turn_tokens"


def test_a_side_jobs_request_keeps_the_command():
    tasks = build_settings({"ppo.agent": AGENT}).params.rl_tasks
    adapter = TypeAdapter(CompareRequest.model_fields["tasks"].annotation)
    assert adapter.validate_json(adapter.dump_json(tasks)) == tasks


# The command's files


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (AGENT, "agent.py,helper.py"),
        (["python", "my agent.py"], "my agent.py"),
        (["./run.sh"], "agent.py,helper.py,run.sh"),
        (["bash", "js/go.sh"], "js/go.sh,js/main.js"),
        (["sh", "-c", "cd js && node main.js > out.json"], "js/main.js"),
        (["bin/start"], "bin/start,helper.py"),
        (["python", "-m", "bot"], "bot/__init__.py,bot/__main__.py,bot/tools.py"),
        (["python", "-m", "bot.tools"], "bot/__init__.py,bot/tools.py"),
        (["venv/bin/mini", "--config=keys.yaml", "--system-prompt", "prompt.txt"], "keys.yaml,prompt.txt"),
        (["go", "--log", "agent.log", "out.json", "--output=made.yaml", "--config", "big.yaml", "bot"], ""),
        (["go", "x" * 5000, "it's open", "", "."], ""),
    ],
)
def test_a_commands_files_are_its_code_and_not_its_logs_or_data(files, command, expected):
    assert ",".join(str(file.relative_to(files)) for file in command_files(files, command)) == expected


def test_code_beside_the_workspace_is_hashed_and_not_sent(tmp_path):
    root = write_files(tmp_path) / "bot"
    command = ["python", "../agent.py"]
    before = command_hash(root, command)
    (tmp_path / "helper.py").write_text("# edited")
    assert command_files(root, command) == [] and command_hash(root, command) != before


@pytest.mark.parametrize(
    ("assignment", "stale"),
    [
        ("ppo.agent=[python, agent.py, '${HOME}', --log, agent.log]", ["ppo"]),
        ("tasks.a={prompts: a, agent: [./run.sh, agent.log]}", ["ppo", "rollout"]),
    ],
)
def test_an_edit_of_the_agent_changes_the_inputs_of_the_stages_that_play_it(root, assignment, stale):
    def inputs():
        refresh_links(root, params)
        families = {stage: family_of(input_hashes(root, stage)) for stage in ("sft", "ppo", "rollout")}
        return families | {"side jobs": episode_hashes(root, params.rl_tasks)}

    for path in ("sft", "prompts", "pretrain"):
        write_files(root / "data/prepared" / path)
    for path in ("sft", "reward"):
        write_files(root / "models" / path)
    update_settings(root, parse_assignments([assignment]))
    params = load_settings(root).params

    before = inputs()
    (root / "agent.log").write_text("it ran")
    assert inputs() == before
    (root / "helper.py").write_text("# edited")
    assert [stage for stage, found in inputs().items() if found != before[stage]] == [*stale, "side jobs"]

    update_settings(root, {"ppo.agent": None})
    assert load_settings(root).params.ppo.agent is None


def test_a_sweeps_cell_has_copies_of_the_agent_that_can_be_run(root):
    (root / "js/go.sh").chmod(0o755)
    first, second = combinations(root, parse_grid(["ppo.agent=[js/go.sh],[python, agent.py]"]), {})
    cell = make_cell(root, first)
    (root / "js/main.js").write_text("// edited")
    assert (cell / "js/main.js").read_text() == "" and os.access(cell / "js/go.sh", os.X_OK)
    assert first.label != second.label


def test_an_experiment_keeps_the_agents_code_but_no_config_that_git_ignores(root):
    with (root / ".gitignore").open("a") as ignored:
        ignored.write("keys.yaml\n")
    params = update_settings(root, {"ppo.agent": [*AGENT, "--config", "keys.yaml", "--prompt", "prompt.txt"]}).params
    refresh_links(root, params)
    kept = git(root, "ls-tree", "-r", "--name-only", take_snapshot(root).tree).splitlines()
    assert [name for name in FILES if name in kept] == ["agent.py", "helper.py", "prompt.txt"]


# Its episodes as samples


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def row_of(**transcript):
    episode = Transcript(**{"messages": exchange("So far: 4", "It is 4"), "opening": 1, "ending": "done", **transcript})
    sample = Trajectory.of([5, 6], [0, 0], prompt=[1], transcript=episode)
    return {"group": 0, "prompt": "Add", **describe(sample, Reward(1.0, {}), Renderer(tiny_tokenizer(chat=True)))}


def test_all_conversations_of_an_agent_are_stored_and_shown(tmp_path, capsys):
    row = row_of(is_agent=True, other_conversations=[exchange("Add [bold]2+2", "4")])
    log = sample_log(tmp_path, "run")
    log.write(TRAINING, 1, [row], room=10_000)
    (stored,) = log.read(TRAINING, 1).answers
    assert stored == row and stored["text"] == "assistant: It is 4"
    assert format_scores(stored) == "reward 1; 2 tokens; turns 0, bad calls 0, branches 2, done"

    _print_extremes("ppo", RankedAnswers("Step 1", 1, 1, [stored]), 1)
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.endswith(
        "user: So far: 4 assistant: It is 4 Other conversation 1 of 1 user: Add [bold]2+2 assistant: 4"
    )


def test_an_episode_without_room_keeps_its_last_turns(tmp_path):
    log = sample_log(tmp_path, "run")
    log.write(TRAINING, 1, [row_of(is_agent=True, other_conversations=[exchange("x" * 5000, "4")])], room=1000)
    (stored,) = log.read(TRAINING, 1).answers
    assert (answer_text(stored), other_conversations(stored), stored["branches"]) == ("assistant: It is 4", [], 2)


def test_branches_and_failures_are_told_apart_from_an_environments():
    of_environment = row_of(ending="timeout")
    of_agents = [row_of(is_agent=True, ending="timeout"), row_of(is_agent=True, other_conversations=[[], []])]
    assert episode_metrics([of_environment, *of_agents])["branches"] == 2
    assert "branches" not in episode_metrics([of_environment])
    assert format_scores(of_environment).endswith("the environment timed out")
    assert format_scores(of_agents[0]).endswith("branches 1, the agent timed out")


def test_an_edit_of_an_environments_mcp_server_changes_the_inputs_of_side_jobs(tmp_path):
    (write_files(tmp_path) / "game.py").write_text('tools = [McpServer(command=["python", "agent.py"])]')
    tasks = build_settings({"ppo.environment": "game.py:Game"}).params.rl_tasks
    before = episode_hashes(tmp_path, tasks)
    (tmp_path / "helper.py").write_text("# edited")
    assert episode_hashes(tmp_path, tasks) != before
