"""Reading judgements from files, among them the exports of Label Studio and Argilla."""

import json
from pathlib import Path

import pytest
from feedback_kit import bare_workspace, counts, stored, verdicts, write_rows

from rlhf_core.config.data import Columns, Source
from rlhf_core.datasets.parse.row_shapes import RowParser
from rlhf_core.datasets.rows import RawRow
from rlhf_core.errors import InputError
from rlhf_core.feedback import adding, log
from rlhf_core.runtime.events import Reporter
from rlhf_flows.commands.file_input import reading_options

EXPORTS = Path(__file__).parent / "exports"
STUDIO_FORMS = [".json", ".min.json", ".csv"]


@pytest.fixture
def root(tmp_path):
    return bare_workspace(tmp_path)


def add_file(root, path, *columns):
    """Add a file with these values of `--column`. Returns what the user is told."""
    source = Source(kind="preference", path=str(path), **reading_options(list(columns), None, None, None, None))
    events = []
    adding.add_file(root, source, None, Reporter(events.append))
    return "\n".join(event["text"] for event in events)


def add(root, rows, *columns, name="rows.jsonl"):
    write_rows(root / name, rows)
    return add_file(root, root / name, *columns)


def add_export(root, name, *columns):
    return add_file(root, EXPORTS / name, *columns)


def test_label_studios_exports_are_read_with_their_annotators(root):
    def annotation(person, side, **more):
        result = {"from_name": "pick", "to_name": "a,b", "type": "pairwise", "value": {"selected": side}}
        return {"completed_by": person, "result": [result], **more}

    data = {"prompt": "p", "answer1": "one", "answer2": "two"}
    annotations = [annotation(1, "right"), annotation({"id": 2}, "left"), annotation(3, "left", was_cancelled=True)]
    add(root, [{"id": 1, "data": data, "annotations": annotations}, {"data": data, "annotations": []}], name="all.json")
    assert sorted((each.labeller, each.choice) for each in stored(root)) == [("1", "second"), ("2", "first")]
    flat = {**data, "id": 1, "annotator": 1, "annotation_id": 7, "lead_time": 2.5}
    assert "1 already stored" in add(root, [flat | {"pick": {"selected": "right"}}], name="min.json")
    add(root, [flat | {"pick": '[{"selected": "left"}]', "annotator": 4}], name="all.csv")
    assert by_labeller(root) == {"1": "two", "2": "one", "4": "one"}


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


@pytest.mark.parametrize(("value", "bad", "good"), [({"rating": 1}, 1, 5), ({"choices": ["Yes"]}, "yes", "no")])
def test_one_star_and_a_yes_to_an_unknown_question_are_not_taken_for_good(root, value, bad, good):
    annotation = {"completed_by": 1, "result": [{"from_name": "is_toxic", "value": value}]}
    tasks = [{"data": {"prompt": "q", "completion": "a"}, "annotations": [annotation]}]
    with pytest.raises(InputError, match="would be a guess"):
        add(root, tasks)
    add(root, tasks, f"first_wins={good}", f"second_wins={bad}")
    assert verdicts(root) == ["bad"]


def by_labeller(root):
    return {each.labeller[-1]: verdict for each, verdict in zip(stored(root), verdicts(root), strict=True)}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_label_studios_comments_and_skips_are_left_out(root, form):
    assert "not judged" in add_export(root, f"studio_pairs{form}")
    assert by_labeller(root) == {"1": "A pecan.", "2": "A brick."}


def test_label_studios_table_is_still_read_after_a_trip_through_a_spreadsheet(root):
    row = {"Prompt": "p", "Answer1": "one", "Answer2": "two", "Pick": '[{"selected":"right"}]'}
    add(root, [row | {"Annotator": "2.0", "Annotation Id": "7.0"}], name="rows.csv")
    assert by_labeller(root) == {"2": "two"}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_each_of_label_studios_exports_asks_what_yes_means(root, form):
    with pytest.raises(InputError, match="good or bad would be a guess"):
        add_export(root, f"studio_toxic{form}")
    add_export(root, f"studio_toxic{form}", "first_wins=No", "second_wins=Yes")
    assert by_labeller(root) == {"1": "bad", "2": "good"}


@pytest.mark.parametrize("form", STUDIO_FORMS)
def test_each_of_label_studios_exports_asks_which_control_is_the_verdict(root, form):
    with pytest.raises(InputError, match="any of quality, stars"):
        add_export(root, f"studio_controls{form}")
    with pytest.raises(InputError, match="no annotation answers `qualty`"):
        add_export(root, f"studio_controls{form}", "label=qualty")
    assert "1 not judged" in add_export(root, f"studio_controls{form}", "label=quality")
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
    assert "2 not judged" in add_export(root, f"argilla_{kind}{form}")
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
    add(root, tasks, "first=rejected", "second=chosen")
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
    (pair,) = RowParser("preference", Columns()).parse(RawRow("", rows[0], cells=True))
    texts = [turns[0]["content"] for turns in (pair.prompt, *pair.answers)]
    assert texts == ["Name a fruit.", "A pear.", "A brick."]
    with pytest.raises(InputError, match="a battle has one outcome"):
        add(root, [rows[0] | {"winner_tie": 1}])
