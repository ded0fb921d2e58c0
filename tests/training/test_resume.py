import json
import signal
import time
from pathlib import Path

import pytest
import torch
from model_kit import save_model
from rig import copy_workspace
from workspace_kit import weights, write_rows

from rlhf_core.config.files import update_settings
from rlhf_core.diagnostics.diagnosis import StageFailure, make_diagnosis
from rlhf_core.errors import DoesNotFitError, InputError, RunError
from rlhf_core.runtime import signals
from rlhf_core.training.data_order import batch_rows
from rlhf_core.workers.remote import RemoteModel

pytestmark = pytest.mark.actors


class Stop(KeyboardInterrupt):
    pass


def stop_after(workers, root, stage, saves, settings=None, is_forced=False):
    """Run until that many more checkpoints have been begun. The stop lets the last become whole."""
    count = 0

    def listener(event):
        nonlocal count
        count += event["kind"] == "activity" and event["name"] is None
        if count == saves:
            raise Stop

    with pytest.raises(Stop):
        settings = {"checkpoint_every_steps": 1, **(settings or {})}
        workers.run(root, stage, settings=settings, listener=listener, is_forced=is_forced)


def resumed_after(events):
    notes = [event["text"] for event in events if event["kind"] == "note" and "Resuming" in event["text"]]
    return int(notes[0].split()[-1].rstrip(".")) if notes else None


def result(root, stage):
    return weights(root / "models" / stage), json.loads((root / "plots" / f"{stage}.json").read_text())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=0, rtol=0)
    assert actual[1] == expected[1]


def test_each_epoch_has_every_row_once_in_a_new_order():
    epochs = [[row for step in range(start, start + 3) for row in batch_rows(10, 4, step, 0)] for start in (0, 3, 6)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_a_forced_run_resumes_only_a_forced_run(workers, root):
    stop_after(workers, root, "sft", 3, {"sft.max_steps": 4})
    stop_after(workers, root, "sft", 1, is_forced=True)
    assert resumed_after(workers.run(root, "sft", is_forced=True)) == 1
    stop_after(workers, root, "sft", 1)
    assert resumed_after(workers.run(root, "sft", is_forced=True)) is None


def test_stopping_after_each_step_in_turn_changes_nothing(workers, root):
    rows = (root / "data/raw/sft/rows.jsonl").read_text().splitlines()
    write_rows(root / "data/raw/sft/rows.jsonl", map(json.loads, rows[:10]))
    workers.run(root, "prepare", "sft", settings={"sft.batch_size": 4})
    expected = result(root, "sft")
    assert len(expected[1]) == 9
    for _ in range(8):
        stop_after(workers, root, "sft", 1)
    assert resumed_after(workers.run(root, "sft")) == 8
    assert_identical(result(root, "sft"), expected)
    assert not list((root / ".rlhf/store/checkpoints/sft").iterdir())


@pytest.mark.parametrize("stage", ["reward", "dpo"])
def test_the_other_trainers_resume(workers, root, stage):
    workers.run(root, stage, settings={f"{stage}.max_steps": 4, "dpo.pairs": "data/prepared/preference"})
    expected = result(root, stage)
    stop_after(workers, root, stage, 2)
    assert resumed_after(workers.run(root, stage)) == 2
    assert_identical(result(root, stage), expected)


def test_four_ppo_steps_equal_two_and_two_even_when_a_save_fails_between_policy_and_critic(workers, root, monkeypatch):
    ppo = {"steps": 4, "kl_target": 0.01, "kl_horizon": 32, "normalise_reward": True, "ptx_coef": 0.1, "ema_decay": 0.5}
    workers.run(root, "ppo", settings={"ppo": ppo})
    expected, average = result(root, "ppo"), weights(root / "models/ppo/ema")
    save = RemoteModel.start_save

    def failing(self, target, in_background):
        if target.url.endswith("step-00000003/critic"):
            raise Stop
        return save(self, target, in_background)

    with monkeypatch.context() as patch:
        patch.setattr(RemoteModel, "start_save", failing)
        stop_after(workers, root, "ppo", 3)
    assert resumed_after(workers.run(root, "ppo")) == 2
    assert_identical(result(root, "ppo"), expected)
    torch.testing.assert_close(weights(root / "models/ppo/ema"), average, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("stage", "output"), [("rollout", "data/rollout/pairs"), ("evaluate_dpo", "samples/evaluate_dpo.jsonl")]
)
def test_sampling_stages_resume(workers, root, stage, output):
    def content():
        paths = sorted((root / output).iterdir()) if (root / output).is_dir() else [root / output]
        return [path.read_bytes() for path in paths]

    workers.run(root, "rollout", settings={"roles.sampler.batch_size": 16, "dpo.max_steps": 1})
    if stage != "rollout":
        workers.run(root, "dpo", stage)
    expected = content()
    stop_after(workers, root, stage, 3)
    assert resumed_after(workers.run(root, stage)) == 3
    assert content() == expected


def test_a_changed_cluster_file_resumes_and_an_edited_row_starts_afresh(workers, root):
    workers.run(root, "sft", settings={"sft.max_steps": 4, "sft.learning_rate": 0.001})
    expected = weights(root / "models/sft")
    stop_after(workers, root, "sft", 2)
    assert (
        resumed_after(workers.run(root, "sft", settings={"roles.policy": {"zero_stage": 3, "micro_batch_tokens": 30}}))
        == 2
    )
    torch.testing.assert_close(weights(root / "models/sft"), expected, atol=1e-4, rtol=0)

    stop_after(workers, root, "sft", 2)
    rows = root / "data/raw/sft/rows.jsonl"
    rows.write_text(rows.read_text().replace('" a', '" c', 1))
    assert resumed_after(workers.run(root, "prepare", "sft")) is None


@pytest.mark.parametrize("damaged", ["manifest.json", "policy/*1-0.bin", "policy/*0.index.json.gz"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(workers, root, damaged):
    workers.run(root, "sft", settings={"sft.max_steps": 5})
    expected = result(root, "sft")
    stop_after(workers, root, "sft", 3)
    kept = sorted(root.glob(".rlhf/store/checkpoints/sft/*/step-*"))
    assert [path.name for path in kept] == ["step-00000002", "step-00000003"]
    (file,) = kept[1].glob(damaged)
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    events = workers.run(root, "sft")
    assert resumed_after(events) == 2 and any("damaged" in event.get("text", "") for event in events)
    assert_identical(result(root, "sft"), expected)


def test_nothing_of_a_damaged_checkpoint_stays_when_there_is_no_other(workers, root):
    workers.run(root, "sft", settings={"sft.max_steps": 3})
    expected = result(root, "sft")
    stop_after(workers, root, "sft", 1)
    next(root.glob(".rlhf/store/checkpoints/sft/*/*/policy/*1-0.bin")).unlink()
    assert resumed_after(workers.run(root, "sft")) is None
    assert_identical(result(root, "sft"), expected)


def test_after_a_memory_death_a_stage_restarts_only_with_a_smaller_plan(workers, root, tmp_path):
    def run(**settings):
        deaths = [StageFailure(make_diagnosis("host_oom", "A worker was killed.", [], role="policy"))]

        def listener(event):
            if event.get("name") == "training" and deaths:
                raise deaths.pop()

        return workers.run(root, "sft", settings={"sft.max_steps": 1, **settings}, listener=listener)

    with pytest.raises(StageFailure):
        run()
    # With this vocabulary, most of the memory is logits.
    model = save_model(tmp_path / "wide", vocab_size=60_000)
    events = run(**{"model.name": str(model), "sft.batch_size": 200, "roles.policy.micro_batch_tokens": 2048})
    assert any("needs less memory: roles.policy." in event.get("text", "") for event in events)
    assert workers.started["policy"].layout.micro_batch_tokens < 2048


def test_a_stage_that_cannot_be_placed_or_would_not_fit_starts_nothing(workers, root, tmp_path):
    workers.started = {}
    with pytest.raises(InputError, match=r"wants 2000 CPU workers.*have room for"):
        workers.run(root, "sft", settings={"roles.policy.workers": 2000})
    config = save_model(tmp_path / "huge") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "vocab_size": 10**11}))
    with pytest.raises(DoesNotFitError):
        workers.run(root, "sft", settings={"roles.policy.workers": 1, "model.name": str(config.parent)})
    assert not workers.started


@pytest.fixture
def notices(monkeypatch):
    """This process takes SIGTERM as a stage's does."""
    monkeypatch.setattr(signals, "state", signals._State())
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM, *signals.NOTICES)}
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    signals.listen()
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("number", "moment", "saved"),
    [(signal.SIGTERM, "scoring", 1), (signal.SIGUSR1, "learning", 2), (signal.SIGINT, "learning", 2)],
)
def test_a_signal_at_any_moment_of_ppo_saves_the_last_whole_step(workers, root, notices, number, moment, saved):
    workers.run(root, "ppo", settings={"ppo": {"steps": 3, "normalise_reward": True}})
    expected, seen = result(root, "ppo"), []

    def listener(event):
        seen.append(event["kind"])
        if event.get("name") == moment and seen.count("step") == 1:
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt):
        workers.run(root, "ppo", listener=listener)
    signals.state.received = None
    assert resumed_after(workers.run(root, "ppo")) == saved
    assert_identical(result(root, "ppo"), expected)


def test_sigterm_while_sharded_ranks_export_saves_the_last_step(workers, root, notices, monkeypatch):
    workers.run(root, "sft", settings={"sft.max_steps": 2, "roles.policy.zero_stage": 3})
    expected = result(root, "sft")

    def export(self, target, averaged):
        exporting = self.ranks.call("export", target, averaged)
        while not Path(target.url).exists():
            time.sleep(0.001)
        signal.raise_signal(signal.SIGTERM)
        return exporting.result()[0]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RemoteModel, "export", export)
        workers.run(root, "sft")
    signals.state.received = None
    assert resumed_after(workers.run(root, "sft")) == 2
    assert_identical(result(root, "sft"), expected)


@pytest.mark.parametrize(("grace", "numbers"), [(0.1, [signal.SIGHUP]), (0.1, [signal.SIGINT, signal.SIGINT])])
def test_a_step_is_not_waited_for_past_the_grace_time_or_a_second_ctrl_c(workers, root, notices, grace, numbers):
    texts, sent = [], []

    def listener(event):
        texts.append(event.get("text", ""))
        if event["kind"] == "step" and event["values"]["step"] == 2:
            for number in numbers:
                sent.append(number)
                signal.raise_signal(number)
                time.sleep(2 * signals.ECHO_SECONDS)
            time.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        workers.run(root, "sft", settings={"stop_grace_seconds": grace}, listener=listener)
    assert sent == numbers  # the grace time does not apply to Ctrl-C
    assert any("stop_grace_seconds passed" in text for text in texts) and not list(
        root.glob(".rlhf/store/checkpoints/sft/*/step-*")
    )


FAILS_WHILE_TOLD = """
from pathlib import Path

def reward(completions, trainer_state):
    if trainer_state.global_step == 2 and Path(__file__).with_name("outage").exists():
        raise OSError("the budget is spent")
    return [text.count("a") for text in completions]
"""


def test_a_reward_that_fails_costs_no_finished_step(workers, root):
    (root / "failing.py").write_text(FAILS_WHILE_TOLD)
    workers.run(root, "reward", "ppo", settings={"reward.from": "failing.py:reward", "ppo.steps": 3})
    expected = result(root, "ppo")
    (root / "outage").touch()
    with pytest.raises(RunError, match="the budget is spent"):
        workers.run(root, "ppo")
    (root / "outage").unlink()
    assert resumed_after(workers.run(root, "ppo")) == 2
    assert_identical(result(root, "ppo"), expected)


def test_a_step_that_fails_half_way_is_not_saved(workers, root):
    def listener(event):
        if event["kind"] == "step" and event["values"]["step"] == 2:
            raise RunError("after the update, and before its end")

    with pytest.raises(RunError):
        workers.run(root, "sft", listener=listener)
    assert not list(root.glob(".rlhf/store/checkpoints/sft/*/step-*"))


def test_a_clone_goes_on_from_anothers_checkpoint_and_leaves_it_there(workers, root, tmp_path):
    update_settings(root, {"store": str(tmp_path / "store"), "sft.max_steps": 4})
    clone = copy_workspace(root, tmp_path / "clone")
    stop_after(workers, root, "sft", 2)
    assert resumed_after(workers.run(clone, "sft")) == 2
    assert resumed_after(workers.run(root, "sft")) == 2
    assert_identical(result(root, "sft"), result(clone, "sft"))
    assert not list(tmp_path.glob("store/checkpoints/sft/*"))


def test_a_run_that_is_repeated_goes_on_from_no_other(workers, root):
    stop_after(workers, root, "ppo", 2, {"ppo.algorithm": "grpo"})
    assert resumed_after(workers.run(root, "ppo", settings={"ppo.steps": 2})) == 2
    assert resumed_after(workers.run(root, "ppo")) is None
    assert len(list(root.glob(".rlhf/store/checkpoints/ppo/*/step-*"))) == 1
