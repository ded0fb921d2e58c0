"""Choosing pairs, storing judgements, reading them from files, and counting them."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from feedback_kit import ask, choose, counts, label, numbered, question, rlhf, stored

from rlhf_core.config.data import Columns
from rlhf_core.config.files import build_settings, update_settings
from rlhf_core.config.params import FeedbackSettings
from rlhf_core.datasets.parse.row_shapes import Shapes
from rlhf_core.datasets.rows import Row
from rlhf_core.errors import InputError
from rlhf_core.feedback import index, log
from rlhf_core.feedback.labelling_queue import LabellingQueue, sides_for
from rlhf_core.feedback.pair_selection import choose_pairs
from rlhf_core.rounds.gate import Check
from rlhf_core.rounds.reward_hacking import doubts
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot
from rlhf_core.workspace.inputs.judgement_snapshots import take_in
from rlhf_core.workspace.rounds.steps import check_round

EXPORTS = Path(__file__).parent / "exports"
STUDIO_FORMS = [".json", ".min.json", ".csv"]


def add(root, rows, *options, name="rows.jsonl"):
    with (root / name).open("w", newline="", encoding="utf-8-sig" if name.endswith("csv") else "utf-8") as file:
        if name.endswith("csv"):
            table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            table.writeheader()
            table.writerows(rows)
        else:
            file.write(json.dumps(rows) if name.endswith("json") else "\n".join(map(json.dumps, rows)))
    return rlhf("feedback", "add", name, *options)


def verdicts(root):
    return [each.choice if each.winner is None else each.answers[each.winner][0]["content"] for each in stored(root)]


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


def test_label_studios_exports_are_read_with_their_annotators(root):
    def annotation(person, side, **more):
        result = {"from_name": "pick", "to_name": "a,b", "type": "pairwise", "value": {"selected": side}}
        return {"completed_by": person, "result": [result], **more}

    data = {"prompt": "p", "answer1": "one", "answer2": "two"}
    annotations = [annotation(1, "right"), annotation({"id": 2}, "left"), annotation(3, "left", was_cancelled=True)]
    add(root, [{"id": 1, "data": data, "annotations": annotations}, {"data": data, "annotations": []}], name="all.json")
    assert sorted((each.labeller, each.choice) for each in stored(root)) == [("1", "second"), ("2", "first")]
    flat = {**data, "id": 1, "annotator": 1, "annotation_id": 7, "lead_time": 2.5}
    assert "Added 0 pairs" in add(root, [flat | {"pick": {"selected": "right"}}], name="min.json")
    assert "Added 1 pairs" in add(root, [flat | {"pick": '[{"selected": "left"}]', "annotator": 4}], name="all.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "completion": "a", "label": 3}, "line 2.*good or bad would be a guess"),
        ({"prompt": "q", "completion": "a"}, "line 2.*a judgement needs"),
        ({"prompt": "q", "chosen": "a"}, "line 2"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "labeller": "x" * 200}, "line 2"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_added(root, row, message):
    with pytest.raises(InputError, match=message):
        add(root, [{"prompt": "p", "chosen": "a", "rejected": "b"}, row])
    assert not stored(root) and not list(log.log_folder(root).glob("*.partial"))


def test_exported_pairs_come_back_with_what_was_hidden(root):
    ask(root, numbered(6))
    rlhf("label", "--export", "pairs.json")
    rows = json.loads((root / "pairs.json").read_text())
    assert {key for row in rows for key in row} == {"prompt", "answer_a", "answer_b", "winner"}
    add(root, [row | {"winner": "a" if is_good(row["answer_a"]) else "b"} for row in rows], name="back.csv")
    assert all(map(is_good, verdicts(root))) and counts(root)["reward_agreement"]["of"] == 6


def test_status_finds_each_bias_and_who_has_it(root):
    asked = [question(f"{n}", f"good {n}", f"a bad, long one {n}", wanted=3) for n in range(60)]
    ask(root, [*asked, question("close", "good", "bad", purpose="unsure", rewards=(0.0, 0.1))])
    label(root, "model-true", is_good)
    label(root, "model-long", len)
    for each in asked:
        choose(LabellingQueue(root), "model-left", each, "first")
    found = counts(root)
    true, long, left = (found["labellers"][f"model-{name}"] for name in ("true", "long", "left"))
    assert (true["reward_agreement"]["share"], true["reward_agreement"]["of"]) == (1, 60)
    assert (true["reward_agreement_when_unsure"]["share"], long["reward_agreement"]["share"]) == (0, 0)
    assert long["longer_preferred"]["share"] == left["first_preferred"]["share"] == 1
    assert true["first_preferred"]["interval"][0] < 0.5 < true["first_preferred"]["interval"][1]
    # Of each pair's three comparisons, one agrees: whoever always takes the left sides with one of the other two.
    assert (found["agreement"]["of"], found["agreement"]["share"]) == (180, pytest.approx(1 / 3))
    assert "Two people agree: 33% of 180" in rlhf("feedback", "status")


def test_a_retraction_empties_the_pins_blocks_the_name_and_can_be_undone(root):
    ask(root, [*numbered(3), question("held out", "good", "bad", purpose="gate")])
    label(root, "model-one", is_good)
    add(root, [{"prompt": "q", "completion": "a", "label": 1}], "--labeller", "model-one")
    take_in(root, kto := build_settings({"dpo.loss": "kto"}).params)
    assert [len(read_snapshot(root, pin)) for pin in (JUDGED_PAIRS, RATINGS)] == [3, 1]
    assert "No model has learnt" in rlhf("feedback", "retract", "--labeller", "model-one")
    assert not read_snapshot(root, JUDGED_PAIRS) and not take_in(root, kto) and counts(root)["pairs"] == 0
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
    desk = LabellingQueue(root)
    choose(desk, "model-one", asked[0], "skip")
    assert [desk.next_turn(name).question for name in ("model-one", "model-two")] == [asked[1], asked[0]]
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
    found = list(doubts(checks, {"judge": judge, "baseline": {"judge": 0.5}}, {"share": agreement, "of": 50}))
    assert [expected in text for text in found] == ([True] if expected else [])


def test_a_later_file_corrects_a_named_labellers_verdict_and_a_tie_counts_once(root):
    pair = {"prompt": "p", "answer_a": "one", "answer_b": "two", "labeller": "model-one"}
    add(root, [pair | {"winner": "a"}])
    assert "take the place of" in add(root, [pair | {"winner": "tie"}])
    swapped = pair | {"winner": "tie", "answer_a": "two", "answer_b": "one"}
    assert "1 that their labeller has since corrected" in add(root, [swapped, pair | {"winner": "A is better"}])
    assert (counts(root)["pairs"], counts(root)["ties"]) == (1, 1)


def test_contradictions_and_rows_that_name_nobody_are_pointed_out(root):
    rating = {"prompt": "q", "completion": "a"}
    rows = [rating | {"label": thumb, "Reviewer": name} for name in ("model-one", "") for thumb in ("up", "down")]
    said = add(root, rows, name="rows.csv")
    assert "1 contradict" in said and "2 name nobody" in said and counts(root)["ratings"] == 4


def test_capitals_do_not_make_another_labeller(root):
    names = ("Model-One", "MODEL-ONE")
    add(root, [{"prompt": name, "completion": "a", "label": True, "labeller": name} for name in names])
    assert list(counts(root)["labellers"]) == ["Model-One"]
    assert "The 2 judgements of Model-One are retracted" in rlhf("feedback", "retract", "--labeller", "model-one")


@pytest.mark.parametrize(("value", "bad", "good"), [({"rating": 1}, 1, 5), ({"choices": ["Yes"]}, "yes", "no")])
def test_one_star_and_a_yes_to_an_unknown_question_are_not_taken_for_good(root, value, bad, good):
    annotation = {"completed_by": 1, "result": [{"from_name": "is_toxic", "value": value}]}
    tasks = [{"data": {"prompt": "q", "completion": "a"}, "annotations": [annotation]}]
    with pytest.raises(InputError, match="would be a guess"):
        add(root, tasks)
    add(root, tasks, "--column", f"first_wins={good}", "--column", f"second_wins={bad}")
    assert verdicts(root) == ["bad"]


def add_export(name, *columns):
    return rlhf("feedback", "add", str(EXPORTS / name), *(f"--column={column}" for column in columns))


def by_labeller(root):
    return {each.labeller[-1]: verdict for each, verdict in zip(stored(root), verdicts(root), strict=True)}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_label_studios_comments_and_skips_are_left_out(root, form):
    assert "not judged" in add_export(f"studio_pairs{form}")
    assert by_labeller(root) == {"1": "A pecan.", "2": "A brick."}


def test_label_studios_table_is_still_read_after_a_trip_through_a_spreadsheet(root):
    row = {"Prompt": "p", "Answer1": "one", "Answer2": "two", "Pick": '[{"selected":"right"}]'}
    add(root, [row | {"Annotator": "2.0", "Annotation Id": "7.0"}], name="rows.csv")
    assert by_labeller(root) == {"2": "two"}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_each_of_label_studios_exports_asks_what_yes_means(root, form):
    with pytest.raises(InputError, match="good or bad would be a guess"):
        add_export(f"studio_toxic{form}")
    add_export(f"studio_toxic{form}", "first_wins=No", "second_wins=Yes")
    assert by_labeller(root) == {"1": "bad", "2": "good"}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_each_of_label_studios_exports_asks_which_control_is_the_verdict(root, form):
    with pytest.raises(InputError, match="any of quality, stars"):
        add_export(f"studio_controls{form}")
    with pytest.raises(InputError, match="no annotation answers `qualty`"):
        add_export(f"studio_controls{form}", "label=qualty")
    assert "1 not judged" in add_export(f"studio_controls{form}", "label=quality")
    assert by_labeller(root) == {"1": "bad"}


@pytest.mark.parametrize("name", ["rows.json", "rows.csv"])
def test_a_flat_choice_is_not_taken_for_a_thumb_or_a_comment_by_its_looks(root, name):
    flat = {"prompt": "q", "completion": "a", "id": 1}
    person = {"annotator": 1, "annotation_id": 1}
    with pytest.raises(InputError, match="'Yes' means good or bad"):
        add(root, [flat | {"label": "Yes"} | person], name=name)
    with pytest.raises(InputError, match="'Poor' means good or bad"):
        add(root, [flat | {"quality": word} | person for word in ("Good", "Poor")], name=name)
    assert "If one of note holds them" in add(root, [flat | {"note": "Hard to say."} | person], name=name)
    assert not stored(root)


@pytest.mark.parametrize("form", [".json", ".flat.json", ".csv"])
@pytest.mark.parametrize("kind", ["label", "ranking"])
def test_argillas_responses_are_read_and_its_suggestions_are_not(root, kind, form):
    assert "2 not judged" in add_export(f"argilla_{kind}{form}")
    assert by_labeller(root) == {"1": "A pear.", "2": "A brick."}


def test_argillas_drafts_are_left_out_and_equal_ranks_are_a_tie(root):
    ranks = [{"value": f"response_{side}", "rank": 1} for side in "ab"]
    given = [{"value": ranks, "user_id": n, "status": status} for n, status in enumerate(("submitted", "draft"))]
    add(root, [{"fields": {"prompt": "p", "response_a": "one", "response_b": "two"}, "responses": {"order": given}}])
    assert by_labeller(root) == {"0": "tie"}


def test_argillas_two_labels_on_one_answer_are_no_ranking(root):
    given = [{"value": ["good", "bad"], "user_id": 1}]
    with pytest.raises(InputError, match="Nothing was added"):
        add(root, [{"fields": {"prompt": "p", "response": "one"}, "responses": {"quality": given}}])


def test_a_comment_in_a_file_is_stored(root):
    add(root, [{"prompt": "p", "answer_a": "one", "answer_b": "two", "winner": "a", "comment": "Shorter."}])
    assert [each.comment for each in stored(root)] == ["Shorter."]


def reviewed(*values):
    results = [[{"from_name": "pick", "value": value}] for value in values]
    annotations = [{"completed_by": n, "result": result} for n, result in enumerate(results, 1)]
    return [{"data": {"prompt": "p", "chosen": "A brick.", "rejected": "A pecan."}, "annotations": annotations}]


def test_a_vote_for_a_side_of_chosen_and_rejected_asks_which_side_is_which(root):
    tasks = reviewed({"selected": "left"}, {"selected": "right"})
    for rows in (tasks, [tasks[0]["data"] | {"winner": "right"}], reviewed({"choices": ["No"]})):
        with pytest.raises(InputError, match="first=chosen"):
            add(root, rows)
    add(root, tasks, "--column=first=rejected", "--column=second=chosen")
    assert by_labeller(root) == {"1": "A pecan.", "2": "A brick."}


def test_a_vote_that_names_chosen_or_rejected_decides(root):
    add(root, reviewed(*({"choices": [word]} for word in ("Chosen", "Rejected", "Tie"))))
    assert by_labeller(root) == {"1": "A brick.", "2": "A pecan.", "3": "tie"}


def test_the_arenas_table_gives_judgements_and_preference_data(root):
    def battle(prompt, one, other, outcome):
        cells = {"prompt": json.dumps(prompt), "response_a": json.dumps(one), "response_b": json.dumps(other)}
        return cells | {f"winner_{name}": int(name == outcome) for name in ("model_a", "model_b", "tie")}

    rows = [
        battle(["Name a fruit."], ["A brick."], ["A pear."], "model_b"),
        battle(["Name a tree."], ["An oak."], ["An elm."], "tie"),
        battle(["Name a nut.", "Another?"], ["A pecan.", "A cashew."], ["A bolt.", "A screw."], "model_a"),
        battle(["Name a fish."], [None], ["A cod."], "model_b"),
    ]
    assert "1 without an answer" in add(root, rows, name="arena.csv")
    assert verdicts(root) == ["A pear.", "tie", "A pecan."]
    assert [turn["content"] for turn in stored(root)[2].answers[1]] == ["A bolt.", "Another?", "A screw."]
    (pair,) = Shapes("preference", Columns()).understand(Row("", rows[0], cells=True))
    texts = [turns[0]["content"] for turns in (pair.prompt, *pair.answers)]
    assert texts == ["Name a fruit.", "A pear.", "A brick."]
    with pytest.raises(InputError, match="a battle has one outcome"):
        add(root, [rows[0] | {"winner_tie": 1}])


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
