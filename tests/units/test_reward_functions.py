import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
from reward_kit import episodes
from tokenizer_kit import tiny_tokenizer

from rlhf_core.datasets.prepared import PreparedRow, write_prepared
from rlhf_core.errors import InputError, RunError
from rlhf_core.rewards import function as functions
from rlhf_core.rewards import function_process, message_probe
from rlhf_core.rewards.function import RewardFunction
from rlhf_core.rl.trial_answers import TrialAnswers
from rlhf_core.runtime.functions import forget_files
from rlhf_core.runtime.processes import descendants, is_running
from rlhf_core.trajectories import Group

SUMS = episodes("12", "13", answer="12", data_source="sums", reward_model={"ground_truth": "12"})
#: Each gives 1 for "12" and 0 for "13".
AS_WRITTEN = """
import asyncio, os, signal, sys

def with_alarm(completions, answer):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(0)
    os.write(1, b"noise"), sys.stdin.read()
    return [text == wanted and "torch" not in sys.modules for text, wanted in zip(completions, answer)]

def like_trl(prompts, completions, answer, **kwargs):
    return [float(turns[-1]["content"] == wanted) for turns, wanted in zip(completions, answer)]

def like_verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth and data_source == "sums"), "note": object()}

def like_openrlhf(queries, prompts, labels):
    return {"rewards": [float(q.removeprefix(p).startswith(label)) for q, p, label in zip(queries, prompts, labels)]}

async def awaited(completions, answer):
    await asyncio.sleep(0)
    return [float(text == wanted) for text, wanted in zip(completions, answer)]

def catches(completions, answer, **kwargs):
    try:
        return [turns[0].get("content") == wanted for turns, wanted in zip(completions, answer)]
    except Exception:
        return [0, 0]

def checks_the_type(completions, **kwargs):
    return [isinstance(turns, list) and turns[0]["content"] == "12" for turns in completions]

def takes_both(completions, **kwargs):
    return [text == "12" if type(text) is str else -len(text[0]["content"]) for text in completions]

def on_strings(**columns):
    return [text == "12" and len(columns) == 7 for text, *_ in zip(columns["completions"], *columns.values())]

def told(completions):
    return [turns == [{"role": "assistant", "content": "12"}] for turns in completions]
told.takes_messages = True
"""
#: Starts a child that leaves the process group, says so, and then is stuck where no signal handler runs.
STUCK = """
import os, re, subprocess
def reward():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(child.pid, os.getpid(), os.getppid())
    re.match("(a+)+$", "a" * 80 + "b")
"""


@pytest.fixture
def load(tmp_path):
    loaded = []

    def load(code, name="reward", timeout=60, **options):
        (tmp_path / "mine.py").write_text(code)
        loaded.append(RewardFunction(tmp_path, f"mine.py:{name}", timeout, **options))
        return loaded[-1]

    yield load
    for reward in loaded:
        reward.close()


class SameProcess:
    """Stands in for a function's process where only the arguments and results matter. Closing it drops all state."""

    has_ended = False

    def call(self, seconds, function, *arguments):
        return function(*arguments)

    def close(self):
        function_process.load_function.cache_clear()
        message_probe._used_as_dictionary.clear()
        forget_files()


@pytest.fixture
def same_process(monkeypatch):
    monkeypatch.setattr(functions, "IsolatedProcess", SameProcess)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    "name", ["like_verl", "like_openrlhf", "awaited", "catches", "checks_the_type", "takes_both", "on_strings", "told"]
)
def test_a_function_runs_as_it_was_written(load, same_process, name):
    assert load(AS_WRITTEN, name, processes=1)(SUMS) == [1, 0]


@pytest.mark.parametrize("name", ["with_alarm", "like_trl"])
def test_a_function_runs_on_the_main_thread_of_its_own_process(load, name, monkeypatch):
    monkeypatch.delitem(sys.modules, "rlhf_user_mine", raising=False)  # another test's loss may have that name
    assert load(AS_WRITTEN, name, processes=1)(SUMS) == [1, 0]
    assert "rlhf_user_mine" not in sys.modules


def test_each_tool_gets_its_own_extras(load, same_process):
    code = """
def trl(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("length", 1)
    return [len(ids) + trainer_state.global_step / trainer_state.max_steps for ids in completion_ids]
def openrlhf(queries, prompts, labels):
    return [(queries, prompts, labels) == (["<user>7 + 5?<bot>12<end>"], ["<user>7 + 5?<bot>"], [12])]
def verl(solution_strs, ground_truths, extra_infos):
    return [{"score": ground_truths[0] + extra_infos[0]["index"]}]
"""
    details = {"completion_ids": [5, 6], "rendered_prompt": "<user>7 + 5?<bot>", "ending": "<end>", "progress": (1, 4)}
    batch = [replace(episodes("12", answer=12, extra_info={"index": 3})[0], **details)]
    assert [load(code, name)(batch) for name in ("trl", "openrlhf", "verl")] == [[2.25], [1], [15]]


def test_a_field_named_ground_truth_is_not_replaced_by_the_rows_answer(load, same_process):
    reward = load(AS_WRITTEN, "like_verl", processes=1)
    assert reward(episodes("12", "13", data_source="sums", ground_truth="12", answer="7 + 5 is 12.")) == [1, 0]


def test_rows_that_a_function_does_not_apply_to_leave_its_kind_open(load, same_process):
    reward = load("""
def reward(completions, task, **kwargs):
    try:
        return [len(turns[0]["content"]) if kind == "math" else None for turns, kind in zip(completions, task)]
    except TypeError:
        return [0]
""")
    assert reward(episodes("abc", task="code")) == [None]
    assert reward(episodes("abc", task="math")) == [3]


RARE_FIELDS = """
def ours(completions, rare):
    return rare
def trl(completions, **kwargs):
    return kwargs["rare"]
def verl(solution_str, rare):
    return rare
def verl_batch(solution_strs, rare):
    return rare
def openrlhf(queries, rare):
    return rare
def reference(completions, answer):
    return answer
def verl_reference(solution_str, ground_truth):
    return ground_truth
def verl_batch_reference(solution_strs, ground_truths):
    return ground_truths
def with_default(solution_str, rare=5):
    return rare
def misspelt(completions, raer):
    return raer
"""


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """A trial on prompts of which only one has fields, and that one is not among those that a trial looks at."""
    rows = [PreparedRow(Group([5], []), [{"role": "user", "content": "Hi"}], [], None, {}) for _ in range(2500)]
    rows[2499] = replace(rows[0], fields={"rare": 3, "solution": 3})
    root = tmp_path_factory.mktemp("trial")
    write_prepared(root / "data/prepared/prompts", rows)
    return TrialAnswers(root, tiny_tokenizer()).made_up()


@pytest.mark.parametrize(
    "name", ["ours", "trl", "verl", "verl_batch", "openrlhf", "reference", "verl_reference", "verl_batch_reference"]
)
def test_a_field_is_none_for_rows_that_lack_it_even_if_all_of_a_batch_do(load, same_process, trial, name):
    reward = load(RARE_FIELDS, name, processes=1)
    reward.adapt_to(trial)
    assert reward(episodes("a", "b")) == [None, None]
    assert reward(episodes("a") + episodes("b", rare=3, solution=3)) == [None, 3]


def test_a_function_for_one_answer_keeps_its_default_for_a_field_that_the_row_lacks(load, same_process, trial):
    assert load(RARE_FIELDS, "with_default", processes=1)(trial[:1] + episodes("b", rare=3)) == [5, 3]


def test_a_field_that_no_prompt_has_is_refused_before_training(load, trial):
    load(RARE_FIELDS, "ours").try_out([trial])
    reward = load(RARE_FIELDS, "misspelt")
    with pytest.raises(InputError, match=r"asks for `raer`.*rare"):
        reward.try_out([trial])
    with pytest.raises(InputError, match=r"asks for `raer`.*rare"):
        reward.adapt_to(trial)


def test_a_batch_function_keeps_its_batch_and_its_state_and_no_probe_changes_that(load):
    reward = load(
        "calls = []\ndef reward(completions, **_):\n    calls.extend(completions)\n    return [len(calls)] * 2"
    )
    assert [reward(SUMS), reward(SUMS)] == [[2, 2], [4, 4]]


def test_answers_are_scored_at_once_where_each_has_its_own_call(load, tmp_path):
    code = f"""
import asyncio, os, pathlib, time
def reward(solution_str):
    pathlib.Path("{tmp_path}", solution_str + ".here").touch()
    while len(list(pathlib.Path("{tmp_path}").glob("*.here"))) < 2:
        time.sleep(0.01)
    return int(solution_str)
both = asyncio.Barrier(2)
async def awaits(solution_str):
    await both.wait()
    return int(solution_str)
"""
    assert load(code, processes=2)(episodes(*"12345")) == [1, 2, 3, 4, 5]
    assert load(code, "awaits", processes=1)(episodes(*"12")) == [1, 2]


def test_a_bad_function_stops_the_run_with_the_cause(load):
    reward = load("import ctypes, os\ndef reward(prompts):\n    return eval(prompts[0])\nreward.takes_messages = False")
    for body, message in [
        ("[1, float('nan')]", "NaN for answer 1"),
        ("[1, 'high']", "'high' for answer 1"),
        ("[1]", "1 rewards for 2 answers"),
        ("1.0", "a float, not a list"),
        ("1 / 0", r"ZeroDivisionError.*mine.py, line 3"),
        ("os._exit(3)", "exit status 3"),
        ("ctypes.string_at(0)", "crashed with SIGSEGV"),
    ]:
        with pytest.raises(RunError, match=rf"mine\.py:reward .*{message}"):
            reward([replace(episode, prompt=body) for episode in SUMS])


def test_a_function_that_cannot_be_used_is_refused(load, monkeypatch):
    with pytest.raises(InputError, match=r"asks for `label`.*answer"):
        load("def reward(label): pass")(SUMS)
    with pytest.raises(InputError, match="SyntaxError"):
        load("def reward(:")
    monkeypatch.setattr(functions, "IMPORT_SECONDS", 0)
    with pytest.raises(RunError, match="while its file was being imported"):
        load("while True: pass", timeout=0.3)


def test_a_stuck_function_is_killed_with_its_children(load, capfd):
    before = set(descendants())
    with pytest.raises(RunError, match=r"did not answer within reward_timeout_seconds \(1\)"):
        load(STUCK, timeout=1)(SUMS)
    pids = list(map(int, capfd.readouterr().out.split()))
    assert len(pids) == 3 and not any(map(psutil.pid_exists, pids)) and set(descendants()) <= before


def test_nothing_outlives_a_caller_that_is_killed(tmp_path):
    (tmp_path / "mine.py").write_text(STUCK)
    script = (
        "import pathlib\n"
        "from rlhf_core.rewards.function import RewardFunction\n"
        "from rlhf_core.rewards.interface import RewardInput\n"
        "RewardFunction(pathlib.Path(), 'mine.py:reward', 600)([RewardInput('', '', [], {})])"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as caller:
        family = [psutil.Process(int(pid)) for pid in caller.stdout.readline().split()]
        caller.kill()
        caller.communicate(timeout=60)  # all of them hold the pipe
    assert len(family) == 3 and not any(map(is_running, psutil.wait_procs(family, timeout=0.5)[1]))


def test_a_module_that_is_loaded_out_of_sight_gets_a_warning(tmp_path):
    (tmp_path / "hidden.py").write_text("def reward(completions): return [1] * len(completions)")
    (tmp_path / "mine.py").write_text("reward = __import__('HIDDEN'.lower()).reward")
    warnings = []
    with closing(RewardFunction(tmp_path, "mine.py:reward", 60, warn=warnings.append)) as reward:
        reward.try_out([SUMS])
    assert len(warnings) == 1 and "loads hidden.py without a plain `import`" in warnings[0]


def test_a_batch_has_the_timeout_for_each_512_of_its_answers(load):
    reward = load(
        "import time\ndef reward(completions):\n    time.sleep(0.5)\n    return [1] * len(completions)", timeout=0.25
    )
    assert reward(SUMS[:1] * 8192) == [1] * 8192
    with pytest.raises(RunError, match=r"within reward_timeout_seconds \(0.25\)"):
        reward(SUMS[:1] * 512)
