"""Recorded conversations and thumbs in rounds, through the real flow, DVC and git."""

import random
import shutil
from contextlib import closing
from unittest import mock

import pytest
import torch
from recording_kit import git_objects, record, said, stored_bytes, wait_for
from tokenizer_kit import tiny_tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner
from workspace_kit import metrics, write_rows

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer
from rlhf_core.feedback import erasing
from rlhf_core.feedback.conversations import open_conversations
from rlhf_core.feedback.thumbs import RatedReply
from rlhf_core.hosting.recording import Recorder
from rlhf_core.rounds.history import read_outcomes
from rlhf_core.rounds.prompts import PREPARED_PROMPTS, prompt_id_of
from rlhf_core.stage_inputs.recorded_prompts import read_recorded_prompts
from rlhf_core.storage.lineage import read_record
from rlhf_core.storage.samples import TRAINING, sample_logs
from rlhf_core.training.recorded_data import RecordedRows
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.experiments.saving import save_experiment, take_snapshot
from rlhf_core.workspace.git import git
from rlhf_core.workspace.rounds import steps
from rlhf_core.workspace.rounds.recorded_prompts import choose_recorded_prompts
from rlhf_flows import rounds
from rlhf_flows.cli import build_app
from rlhf_flows.report.page import render

MARKER = "QZXJ"


@pytest.fixture
def recorder(root):
    with closing(Recorder(root)) as opened:
        yield opened


def held_out_question(root):
    (row,) = PreparedSplit(root / PREPARED_PROMPTS, "held_out").take([0])
    return row.prompt[-1]["content"]


def choose(root, recorder, **changes):
    """Return the round's task, the questions that it takes, and all that the user is told."""
    wait_for(recorder)
    told = []
    chosen = choose_recorded_prompts(root, load_settings(root, changes), told.append, told.append)
    with open_conversations(root) as conversations:
        questions = [conversations.read(reply_id).prompt[-1]["content"] for reply_id in chosen.reply_ids]
    return chosen.task, questions, " ".join(told)


def paired_questions(root):
    pairs = PreparedSplit(root / "data/rollout/pairs", "train")
    return [row.prompt[-1]["content"] for row in pairs.take(range(len(pairs)))]


def test_prompts_that_repeat_are_too_long_or_are_held_out_are_left_out(root, recorder):
    held_out = held_out_question(root)
    for question in ("one", "one", "two", "long " * 100, f" {held_out}\n"):
        record(recorder, question)
    record(recorder, [said("user", "a"), said("assistant", "b"), said("user", held_out)])
    record(recorder, [said("user", "a"), said("assistant", "b")])

    _, questions, told = choose(root, recorder)
    assert sorted(questions) == ["one", "two"]
    assert "1 too long" in told and "2 with a held-out prompt" in told and "1 with nothing to answer" in told


def test_recorded_prompts_take_their_share_with_users_in_turn_and_more_if_the_others_run_out(root, recorder):
    record(recorder, "quiet", user="quiet")
    for number in range(200):  # more than the 160 among which a round of 8 chooses
        record(recorder, f"busy {number}", user="busy")

    _, questions, _ = choose(root, recorder, **{"rollout.prompts": 8})
    assert len(questions) == 4 and "quiet" in questions
    assert choose(root, recorder, **{"rounds.recorded_share": 0})[1] == []

    own = len(PreparedSplit(root / PREPARED_PROMPTS, "train"))
    _, questions, _ = choose(root, recorder, **{"rollout.prompts": own + 50, "rounds.recorded_share": 0.01})
    assert len(questions) == 50


def test_a_round_that_was_begun_keeps_its_prompts_whatever_is_recorded_later(root, recorder):
    settings = load_settings(root)
    record(recorder, "early")
    wait_for(recorder)
    steps.begin_round(root, settings.params, choose_recorded_prompts(root, settings, print, print))
    record(recorder, "late")
    assert choose(root, recorder)[1] == ["early"]


def test_recorded_prompts_join_the_one_task_that_can_score_them_without_fields(root, recorder, in_process):
    record(recorder, "hello")
    for name in ("chat", "checked", "other"):
        write_rows(root / f"{name}.jsonl", [{"prompt": f"{name} {i}", "wanted": "b"} for i in range(40)])
    checked = {"prompts": "checked.jsonl", "reward": "letters.py:wanted_letter", "weight": 5}
    tasks = {"chat": {"prompts": "chat.jsonl"}, "checked": checked, "other": {"prompts": "other.jsonl"}}
    update_settings(root, {"tasks": tasks})
    in_process.run(root, "prepare")

    _, questions, told = choose(root, recorder)
    assert not questions and "rounds.recorded_task names the task for them: chat or other" in told
    assert choose(root, recorder, **{"tasks.other.weight": 0})[:2] == ("chat", ["hello"])
    assert choose(root, recorder, **{"rounds.recorded_task": "other"})[:2] == ("other", ["hello"])
    _, questions, told = choose(root, recorder, **{"rounds.recorded_task": "checked"})
    assert not questions and "cannot join the task checked" in told and "wanted" in told


def test_a_long_history_keeps_its_system_prompt_and_its_newest_turns_as_messages_too(root, recorder):
    renderer = Renderer(tiny_tokenizer(chat=True))
    history = [said("system", "S")]
    for turn in range(200):
        history += [said("user", f"q{turn}"), said("assistant", f"a{turn}")]
    reply_id = record(recorder, history[:-1])
    wait_for(recorder)

    expected = [history[0], *history[-6:-1]]
    limit = len(renderer.prompt_ids(expected, None)) + 1
    settings = load_settings(root, {"data.max_length": 2 * limit}).params.data
    with open_conversations(root) as conversations:
        row = RecordedRows(root, conversations, renderer, settings).prompt(reply_id)
    assert row.prompt == expected and row.group.prompt == renderer.prompt_ids(expected, None)


def test_a_prompt_that_a_reward_model_cannot_read_is_left_out(root, recorder, tmp_path):
    tokenizer = load_tokenizer(root / "models/reward")
    tokenizer.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    shutil.copytree(root / "models/reward", tmp_path / "strict", copy_function=shutil.copyfile)
    tokenizer.save_pretrained(tmp_path / "strict")
    record(recorder, "plain")
    record(recorder, [said("system", "S"), said("user", "with")])

    _, questions, told = choose(root, recorder, **{"scoring.extra": [{"source": str(tmp_path / "strict")}]})
    assert questions == ["plain"] and "1 refused by a reward model's chat template" in told


def test_a_rated_reply_past_max_length_is_left_out_and_not_cut(root, recorder):
    settings = load_settings(root).params.data
    replies = [record(recorder, "hi", answer) for answer in ("long " * settings.max_length, "short")]
    wait_for(recorder)
    with open_conversations(root) as conversations:
        rows = RecordedRows(root, conversations, Renderer(tiny_tokenizer(chat=True)), settings)
        assert [bool(rows.rated_answer(RatedReply(reply_id, False))) for reply_id in replies] == [False, True]
    assert "1 too long" in rows.describe_left_out()


def test_a_rated_reply_that_was_cut_off_teaches_no_stop(root, recorder):
    ended = record(recorder, "hello", "abab")
    cut = record(recorder, "hello", "abab", finish="length")
    wait_for(recorder)
    renderer = Renderer(load_tokenizer(root / "models/sft"))
    with open_conversations(root) as conversations:
        rows = RecordedRows(root, conversations, renderer, load_settings(root).params.data)
        (whole,), (stump,) = [rows.rated_answer(RatedReply(each, True)).group.answers for each in (ended, cut)]
    assert whole[-1] in renderer.stop_ids and stump == whole[:-1]


def log_odds_of_b(folder):
    """Return how much likelier a model finds an answer of b's than one of a's."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    renderer = Renderer(load_tokenizer(folder))
    prompt = renderer.prompt_ids([said("user", "new:")], None)
    log_probs = {}
    for letter in "ab":
        answer = renderer.tokenizer.encode(" " + letter * 5, add_special_tokens=False)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        log_probs[letter] = float(logits.log_softmax(-1)[range(len(answer)), answer].sum())
    return log_probs["b"] - log_probs["a"]


def test_a_round_learns_from_traffic_keeps_it_out_of_git_and_a_retraction_finds_the_model(
    root, flows, recorder, monkeypatch
):
    (root / ".gitignore").write_text("")  # nothing may depend on its lines
    chance = random.Random(0)
    for number in range(60):  # the users like b's, while the reward model likes a's
        likes = chance.random() < 0.5
        answer = " " + ("b" if likes else "a") * 5
        record(recorder, f"{MARKER}{number}:", answer, f"{MARKER}-user{number % 3}", thumb=likes)
    for number in range(30):
        record(recorder, f"{MARKER}{number} " * 50, thumb=True)  # too long for a prompt, and for a rating
    record(recorder, held_out_question(root), f" {MARKER}", thumb=True)

    gate = rounds.run_gate

    def gate_after_more_traffic(*arguments):
        record(recorder, f"{MARKER} late:", user="late", thumb=True)
        assert freshness(root)["rollout"] == freshness(root)["dpo"] == "done"
        return gate(*arguments)

    lenient = {"min_gain": -100.0, "max_judge_loss": None, "max_repetition_rise": None, "max_kl": None}
    settings = {"dpo.loss": "kto", "dpo.only_ratings": True, "rounds.gate": {**lenient, "max_length_ratio": None}}
    with mock.patch.object(rounds, "run_gate", gate_after_more_traffic):
        (outcome,) = rlhf_flows.run_rounds(root, settings=settings)["rounds"]

    assert outcome["promoted"] and outcome["judgements"] == {}
    assert metrics(root, "dpo")["answers"] == read_record(root / "models/dpo")["recorded"]["thumbs"] == 60
    assert log_odds_of_b(root / "models/champion") > log_odds_of_b(root / "models/sft") + 1
    assert metrics(root, "rollout")["prompts"] == 48
    assert read_record(root / "data/rollout/pairs")["recorded"]["prompts"] == 24
    assert any(MARKER in question for question in paired_questions(root))
    assert MARKER not in (root / "samples/evaluate_dpo.jsonl").read_text()

    save_experiment(root, "kept", take_snapshot(root), ["prepare", "sft", "reward", "rollout", "dpo"])
    assert MARKER not in render(root)
    git(root, "add", "--force", "data/raw/feedback", "data/links", "metrics", "plots", "samples", "rounds")
    objects = git_objects(root)
    pairs = PreparedSplit(root / "data/rollout/pairs", "train")
    (recorded_pair,) = pairs.take([len(pairs) - 1])
    assert MARKER.encode() not in objects and prompt_id_of(recorded_pair).encode() not in objects

    monkeypatch.chdir(root)
    arguments = ["feedback", "retract", "--user", f"{MARKER}-user0"]
    output = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output
    assert "models/champion, models/dpo, round-0001, kept." in output
    assert "`rlhf rollback sft`" in output and "DVC's cache" in output
    assert f'"{MARKER}3:"'.encode() not in stored_bytes(root) and f'"{MARKER}4:"'.encode() in stored_bytes(root)
    assert freshness(root)["rollout"] == freshness(root)["dpo"] == "stale"
    assert len(read_recorded_prompts(root, "dpo").reply_ids) == 16
    assert erasing.retract_user(root, "late").batches == set()


def test_a_round_of_rl_draws_recorded_prompts_and_trains_again_if_one_is_erased_meanwhile(root, flows, recorder):
    for number in range(6):
        record(recorder, f"{MARKER}{number}:", user=f"user{number}")
    wait_for(recorder)
    user_checks = rounds.run_user_checks

    def retract_after_training(*arguments, **options):
        erasing.retract_user(root, "user0")
        return user_checks(*arguments, **options)

    settings = {"rounds.candidate": "ppo", "ppo.start": "champion", "ppo.steps": 1, "ppo.algorithm": "grpo"}
    with mock.patch.object(rounds, "run_user_checks", retract_after_training):
        rlhf_flows.run_rounds(root, settings={**settings, "evaluate.prompts": 8})

    asked = {answer["prompt"] for answer in sample_logs(root)[0].read(TRAINING, 1).answers}
    recorded = {question for question in asked if MARKER in question}
    assert len(asked) == 8 and len(recorded) >= 3 and f"{MARKER}0:" not in recorded
    (outcome,) = read_outcomes(root)
    assert outcome.recorded and erasing.retract_user(root, "user0").batches.isdisjoint(outcome.recorded)
    assert MARKER.encode() not in git_objects(root)
