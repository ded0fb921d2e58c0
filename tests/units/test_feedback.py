"""Choosing pairs, and storing, counting and retracting judgements."""

import json
from collections import Counter

import numpy as np
import pytest
from feedback_kit import ask, choose, counts, label, numbered, question, rlhf, stored, verdicts, write_rows

from rlhf_core.config.files import build_settings, update_settings
from rlhf_core.config.params import FeedbackSettings
from rlhf_core.errors import InputError
from rlhf_core.feedback import adding, index, log
from rlhf_core.feedback.labelling_queue import LabellingQueue, sides_for
from rlhf_core.feedback.pair_selection import choose_pairs
from rlhf_core.rounds.gate import Check
from rlhf_core.rounds.reward_hacking import reward_hacking_warnings
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_core.workspace.rounds.steps import check_round


def add(root, rows, *options, name="rows.jsonl"):
    write_rows(root / name, rows)
    return rlhf("feedback", "add", name, *options)


def is_good(text):
    return "good" in text


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
def test_pairs_and_ratings_share_a_file_and_count_once(root, name):
    rows = [
        {"prompt": "p", "chosen": "é, yes", "rejected": "no", "labeller": "model-one"},
        {"prompt": "q", "completion": "fine", "label": True, "labeller": "model-two"},
        {"prompt": "q", "completion": "poor", "label": False},
    ]
    assert "Added 1 pairs and 2 ratings" in add(root, rows, name=name)
    assert "Added 0 pairs and 0 ratings" in add(root, rows[::-1], name="again.jsonl")
    found = json.loads(rlhf("feedback", "status", "--json"))
    assert (found["pairs"], found["ratings"], set(found["labellers"])) == (
        1,
        2,
        {"model-one", "model-two", "anonymous"},
    )
    assert sorted(verdicts(root)) == ["bad", "good", "é, yes"]


def test_exported_pairs_come_back_with_what_was_hidden(root):
    ask(root, numbered(6))
    rlhf("label", "--export", "pairs.json")
    rows = json.loads((root / "pairs.json").read_text())
    assert {key for row in rows for key in row} == {"prompt", "answer_a", "answer_b", "winner"}
    add(root, [row | {"winner": "a" if is_good(row["answer_a"]) else "b"} for row in rows], name="back.csv")
    assert all(map(is_good, verdicts(root))) and counts(root)["reward_agreement"]["of"] == 6


def test_status_finds_each_bias_and_who_has_it(root):
    asked = [question(f"{n}", f"good {n}", f"a bad, long one {n}", wanted=3) for n in range(18)]
    ask(root, [*asked, question("close", "good", "bad", purpose="unsure", rewards=(0.0, 0.1))])
    label(root, "model-true", is_good)
    label(root, "model-long", len)
    for each in asked:
        choose(LabellingQueue(root), "model-left", each, "first")
    found = counts(root)
    true, long, left = (found["labellers"][f"model-{name}"] for name in ("true", "long", "left"))
    assert (true["reward_agreement"]["share"], true["reward_agreement"]["of"]) == (1, 18)
    assert (true["reward_agreement_when_unsure"]["share"], long["reward_agreement"]["share"]) == (0, 0)
    assert long["longer_preferred"]["share"] == left["first_preferred"]["share"] == 1
    assert true["first_preferred"]["interval"][0] < 0.5 < true["first_preferred"]["interval"][1]
    # Of each pair's three comparisons, one agrees: whoever always takes the left sides with one of the other two.
    assert (found["agreement"]["of"], found["agreement"]["share"]) == (54, pytest.approx(1 / 3))
    assert "Two people agree: 33% of 54" in rlhf("feedback", "status")


def test_a_retraction_empties_the_snapshots_blocks_the_name_and_can_be_undone(root):
    ask(root, [*numbered(3), question("held out", "good", "bad", purpose="gate")])
    label(root, "model-one", is_good)
    add(root, [{"prompt": "q", "completion": "a", "label": 1}], "--labeller", "model-one")
    update_snapshots(root, kto := build_settings({"dpo.loss": "kto"}).params)
    assert [len(read_snapshot(root, name)) for name in (JUDGED_PAIRS, RATINGS)] == [3, 1]
    assert "No model has learnt" in rlhf("feedback", "retract", "--labeller", "model-one")
    assert not read_snapshot(root, JUDGED_PAIRS) and not update_snapshots(root, kto) and counts(root)["pairs"] == 0
    with pytest.raises(InputError, match="were retracted"):
        label(root, "model-one", is_good)
    with pytest.raises(InputError, match="nearest names are: model-one"):
        rlhf("feedback", "retract", "--labeller", "model-1")
    rlhf("feedback", "retract", "--labeller", "model-one", "--undo")
    assert len(read_snapshot(root, JUDGED_PAIRS)) == 3


def test_the_index_follows_the_files_whatever_happens_to_them(root):
    ask(root, numbered(4))
    label(root, "model-one", is_good, count=3)
    (file,) = (root / log.FOLDER).glob("*.jsonl")
    lines = file.read_bytes().splitlines(keepends=True)
    for folder in (root / log.FOLDER, log.log_folder(root)):  # the power failed
        (folder / file.name).write_bytes(lines[0] + lines[1] + lines[2][:40])
    assert len(stored(root)) == 2 and label(root, "model-one", is_good) == 2
    (root / index.FILE).unlink()
    assert verdicts(root) == [f"good {number}" for number in range(4)]
    file.write_bytes(lines[0].replace(b'"format":1', b'"format":2'))
    with pytest.raises(InputError, match="format 2"):
        stored(root)
    file.write_text('{"prompt": "p", "chosen": "a", "rejected": "b"}\n')
    with pytest.raises(InputError, match="give it to `rlhf feedback add`"):
        stored(root)


def test_a_skipped_pair_goes_to_someone_else_and_sides_are_a_coin_toss(root):
    ask(root, asked := numbered(200))
    queue = LabellingQueue(root)
    choose(queue, "model-one", asked[0], "skip")
    assert [queue.next_pair(name).question for name in ("model-one", "model-two")] == [asked[1], asked[0]]
    assert 75 < sum(sides_for("model-one", each)[0] for each in asked) < 125


def test_most_pairs_are_the_closest_and_the_random_ones_ignore_the_reward():
    texts = [["a", "b", "c"]] * 200
    one, other = (np.random.default_rng(seed).normal(size=(200, 3)) for seed in range(2))
    chosen, again = (
        choose_pairs(texts, rewards.tolist(), FeedbackSettings(pairs=100), [0]) for rewards in (one, other)
    )
    assert Counter(each.purpose for each in chosen) == {"random": 25, "unsure": 75}
    assert len({each.prompt for each in chosen}) == 100 and sum(each.wanted == 2 for each in chosen) == 10
    assert [each for each in chosen if each.purpose == "random"] == [each for each in again if each.purpose == "random"]
    gaps = [np.ptp(one[each.prompt, each.answers]) for each in chosen if each.purpose == "unsure"]
    assert sorted(gaps) == pytest.approx(np.sort(np.diff(np.sort(one[25:])).min(1))[:75])
    unscored = choose_pairs([["a", "a ", ""], ["a", "b", "c"]], [[None] * 3] * 2, FeedbackSettings(), [0])
    assert [(each.prompt, each.purpose) for each in unscored] == [(1, "random")]


@pytest.mark.parametrize(
    ("gain", "judge", "people", "agreement", "expected"),
    [
        (1, 0.6, 0.7, 0.8, None),
        (-1, 0.1, 0.1, 0.1, None),
        (1, 0.4, 0.7, 0.8, "the judge's mean fell from 0.5 to 0.4"),
        (1, None, 0.3, 0.8, "people prefer the candidate in only 30%"),
        (1, 0.6, 0.7, 0.4, "agreed with people on only 40%"),
    ],
)
def test_a_rise_in_reward_is_doubted_when_others_disagree(gain, judge, people, agreement, expected):
    checks = [Check(name=name, passed=True, value=x, finding="") for name, x in (("reward", gain), ("people", people))]
    found = list(
        reward_hacking_warnings(checks, {"judge": judge, "baseline": {"judge": 0.5}}, {"share": agreement, "of": 50})
    )
    assert [expected in text for text in found] == ([True] if expected else [])


def test_the_command_passes_its_options_to_the_reader_and_prints_the_notes(root):
    rows = [{"prompt": "q", "completion": text, "stars": stars} for text, stars in (("a", 5), ("b", 1), ("c", 3))]
    options = [f"--column={column}" for column in ("label=stars", "first_wins=5", "second_wins=1", "tie=3")]
    assert "Left out: 1 neutral" in add(root, rows, *options) and verdicts(root) == ["good", "bad"]


def test_the_index_counts_listed_judgements_and_finds_those_to_train_on(root):
    ask(root, [*numbered(3), question("held out", "good", "bad", purpose="gate")])
    label(root, "model-two", is_good, count=1)
    label(root, "model-one", is_good)
    ids = [each.id for each in stored(root)]
    adding.retract(root, "model-two")
    with index.open_index(root) as opened:
        assert list(opened.count_by_labeller(ids[:3]).items()) == [("model-one", 2), ("model-two", 1)]
        assert opened.count_by_labeller(ids[:3], only_live=True) == {"model-one": 2}
        assert opened.trainable_ids(["first", "second"]) == sorted(ids[1:3])
        assert opened.has_trainable(["first", "second"]) and not opened.has_trainable(["good", "bad"])
        assert opened.count_live() == len(opened.judged_prompts()) == 3


def test_capitals_do_not_make_another_labeller(root):
    names = ("Model-One", "MODEL-ONE")
    add(root, [{"prompt": name, "completion": "a", "label": True, "labeller": name} for name in names])
    assert list(counts(root)["labellers"]) == ["Model-One"]
    assert "The 2 judgements of Model-One are retracted" in rlhf("feedback", "retract", "--labeller", "model-one")


@pytest.mark.parametrize(
    ("reward", "reason"),
    [
        ("mine.py:score", "is a function"),
        ("http://127.0.0.1:1/score", "is a service"),
        ("judge.yaml", "is a judge"),
        ("none", "is none"),
        ("encoder", "is not a decoder"),
    ],
)
def test_a_reward_that_cannot_learn_says_so_and_stops_no_round(root, reward, reason):
    pair = {"prompt": "p", "chosen": "a", "rejected": "b"}
    add(root, [pair])
    if reward == "encoder":
        from model_kit import save_encoder  # it imports torch

        save_encoder(root / "encoder", ["score"])
    settings = update_settings(root, {"reward.from": reward, "ppo.environment": "game.py:Game"})
    assert f"not used: reward.from {reason}" in add(root, [pair | {"prompt": "q"}])
    assert len(read_snapshot(root, JUDGED_PAIRS)) == (reward != "encoder")
    check_round(root, settings)
