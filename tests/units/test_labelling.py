"""What the labelling page is made of: its markup, its queue of pairs, and their supply."""

import html
import json
import random
import re

import pytest
from feedback_kit import ask, called, label, numbered, question, rlhf, stored, tool

from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.config.params import GateSettings
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.datasets.prepared import PreparedRow
from rlhf_core.errors import InputError, RunError
from rlhf_core.feedback import log
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.labelling_queue import LabellingQueue
from rlhf_core.feedback.pool import questions_on, read_pool
from rlhf_core.feedback.questions import batch_files, gate_questions, read_request, split_shared
from rlhf_core.rounds.human_review import WaitingForReview, people_check, stop_waiting
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from rlhf_core.storage.journal import workspace_lock
from rlhf_core.workspace.dvc import keeper
from rlhf_core.workspace.labelling import pair_sampling, pair_supply
from rlhf_flows.labelling.markup import plain, styled

PIECES = [
    *("\n", "\n", "\n", "\n\n", "\r", "\r\n", " ", "    ", "\t", "\0", "\u202e", "\u2028", "\x0c", "\x85", "\ufeff"),
    *(
        "```",
        "```python\n",
        "~~~",
        "```json\n",
        "```robotframework\n",
        "```console\n",
        "`",
        "**",
        "*",
        "_",
        "\\",
        "\\|",
    ),
    *("|", "||", "| a | b |\n|---|---|\n", "a|b\n-|-\n", "# ", "===", "---", "> ", "- ", "1. ", "7) ", "[a]: b"),
    *("<think>", "</think>", "<b>", "&amp;", '"', "word", "مرحبا", "🙂", "$ x"),
]
QUESTION = [{"role": "user", "content": "2+2?"}]


def open_prompts(root):
    with open_index(root) as index:
        return [questions_on(index, each)[0].prompt[0]["content"] for each in read_pool(index).missing]


def text_in(markup):
    markup = re.sub(r'<bdi class="unseen">U\+(\w+)</bdi>', lambda found: chr(int(found[1], 16)), markup)
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def test_markup_holds_every_character_of_any_text():
    chance = random.Random(0)
    for _ in range(1000):
        text = "".join(chance.choices(PIECES, k=chance.randrange(25)))
        assert text_in(styled(text)) == text_in(plain(text)) == text


def test_a_choice_is_stored_for_the_order_that_was_on_screen(root):
    ask(root, asked := numbered(2))
    for each, order in zip(asked, [(0, 1), (1, 0)], strict=True):
        LabellingQueue(root).choose("model-one", each.subject, "first", each.screen(order))
    assert [each.answers[0][0]["content"] for each in stored(root)] == ["good 0", "bad 1"]
    with pytest.raises(InputError, match="no longer asked"):
        LabellingQueue(root).choose("model-two", asked[0].subject, "first", asked[1].screen((0, 1)))


def test_a_new_model_retires_only_the_pairs_that_nobody_has_begun_on(root):
    ask(root, numbered(3))
    label(root, "model-one", len, count=1)
    ask(root, [question("Same model?", "a", "b")])
    assert open_prompts(root) == ["Question 1?", "Question 2?", "Same model?"]
    (root / "models/sft/rlhf.json").write_text('{"format": 1, "another": "model"}')
    ask(root, [question("New model?", "a", "b")])
    LabellingQueue(root).undo("model-one", LabellingQueue(root).next_pair("model-one").last_choice_id)
    assert open_prompts(root) == ["Question 0?", "New model?"]


def test_a_judged_pair_opens_again_when_its_judgement_is_undone_or_retracted(root):
    ask(root, numbered(3))
    label(root, "model-one", len, count=1)
    label(root, "model-two", len)
    upcoming = LabellingQueue(root).next_pair("model-two")
    assert (upcoming.question, upcoming.done, upcoming.total, upcoming.judged_by_labeller) == (None, 3, 3, 2)
    LabellingQueue(root).undo("model-two", upcoming.last_choice_id)
    assert open_prompts(root) == ["Question 2?"]
    rlhf("feedback", "retract", "--labeller", "model-one")
    assert open_prompts(root) == ["Question 0?", "Question 2?"]


def test_people_go_on_while_dvc_reads_the_copy_or_a_file_is_added(root):
    def judged_meanwhile():
        assert label(root, "model-one", len, count=1) == 1
        yield from ()

    ask(root, numbered(2))
    with log.frozen_copy(root):
        assert label(root, "model-one", len, count=1) == 1
        assert not log.files_in(root / log.FOLDER)
    log.write_all(root, judged_meanwhile())
    assert len(stored(root)) == 2
    assert sum(file.read_text().count("\n") for file in log.files_in(root / log.FOLDER)) == 2


def test_an_old_export_does_not_bring_back_a_choice_that_was_undone_or_corrected(root):
    ask(root, asked := numbered(2))
    label(root, "model-one", lambda text: "good" in text)
    rlhf("label", "--export", "old.json", "--judged")
    for each in stored(root):
        LabellingQueue(root).undo("model-one", each.id)
    LabellingQueue(root).choose("model-one", asked[0].subject, "second", asked[0].screen((0, 1)))
    assert "2 that their labeller has since corrected or undone" in rlhf("feedback", "add", "old.json")
    assert [each.answers[each.winner][0]["content"] for each in stored(root)] == ["bad 0"]


def test_an_export_that_is_partly_filled_in_comes_back(root):
    ask(root, numbered(3))
    with pytest.raises(InputError, match="writes JSON"):
        rlhf("label", "--export", "pairs.csv")
    rlhf("label", "--export", "pairs.json")
    rows = json.loads((root / "pairs.json").read_text())
    rows[1]["winner"] = "Both are bad"
    (root / "pairs.json").write_text(json.dumps(rows))
    assert "2 not judged" in rlhf("feedback", "add", "pairs.json")
    assert [each.choice for each in stored(root)] == ["both_bad"]


def test_a_batch_of_the_first_format_is_still_served(root):
    ask(root, [])
    pair = {"prompt": QUESTION, "answers": ["four", "5"], "finished": [True, True], "rewards": None}
    questions = [pair | {"tools": None, "purpose": "random", "model": "m", "wanted": 1}]
    batch = {"format": 1, "model": "m", "size": 1, "questions": questions, "round": None}
    batch_files(root)[0].write_text(json.dumps(batch))
    assert label(root, "model-one", len) == 1


def test_exported_episodes_come_back_as_the_pairs_that_were_asked(root):
    tools = [tool("add", "Add two numbers.", a="number", b="number")]
    right = called("add", {"a": 2, "b": 2.0}, "4", "It is 4.")
    others = [called("add", {"a": 2, "b": 3}, "5", "It is 5."), called("add", {"a": 2, "b": 2.0}, "4", "No idea.")]
    splits = [split_shared(QUESTION + right, QUESTION + other) for other in others]
    assert [len(prompt) for prompt, _ in splits] == [1, 3]
    ask(root, [question(prompt, *answers, tools=tools) for prompt, answers in splits])
    rlhf("label", "--export", "pairs.json")
    rows = json.loads((root / "pairs.json").read_text())
    rows = [row | {"winner": "a" if "It is 4." in str(row["answer_a"]) else "b"} for row in rows]
    (root / "back.json").write_text(json.dumps(rows))
    rlhf("feedback", "add", "back.json", "--labeller", "model-one")
    assert [each.prompt + each.answers[each.winner] for each in stored(root)] == [QUESTION + right] * 2
    assert not open_prompts(root) and "No new pairs are left" in rlhf("status")


def test_the_gate_asks_about_whole_episodes(root):
    def played(turns):
        return {"text": "", "messages": QUESTION + turns, "turns": len(turns) - 1, "finished": True, "reward": None}

    new, old = called("add", {"a": 2}, "4", "It is 4."), called("add", {"a": 2}, "timed out", "No idea.")
    rows = [{"policy": played(new), "baseline": played(old)}, {"policy": played(new), "baseline": played(new)}]
    arguments = (root, rows, [PreparedRow(None, QUESTION, [], None, {})] * 2, "candidate", GateSettings(people=2))
    with pytest.raises(WaitingForReview, match="0 of the 1 pairs"):
        people_check(*arguments)
    assert [(each.prompt, each.answers) for each in gate_questions(root)] == [(QUESTION, (new, old))]
    assert "waiting for people, who have compared 0 of the 1 pairs" in rlhf("status")
    label(root, "model-one", lambda turns: "4" in turns[-1]["content"])
    assert "ready for its verdict: people have compared 1 of the 1 pairs" in rlhf("status")
    assert people_check(*arguments).value == 1


def test_a_gates_episode_that_comes_back_after_its_round_is_not_trained_on(root):
    ask(root, [])
    shared = called("add", {"a": 2}, "4", "")[:2]
    played = [
        {"text": "", "messages": [*QUESTION, *shared, {"role": "assistant", "content": text}], "turns": 2}
        | {"finished": True, "reward": None}
        for text in ("It is 4.", "No idea.")
    ]
    rows = [{"policy": played[0], "baseline": played[1]}]
    with pytest.raises(WaitingForReview):
        people_check(root, rows, [PreparedRow(None, QUESTION, [], None, {})], "candidate", GateSettings(people=1))
    rlhf("label", "--export", "pairs.json")
    stop_waiting(root)
    assert not open_prompts(root)
    (row,) = json.loads((root / "pairs.json").read_text())
    (root / "back.json").write_text(json.dumps([row | {"winner": "a"}]))
    rlhf("feedback", "add", "back.json")
    assert [(each.purpose, each.row_prompt) for each in stored(root)] == [("gate", QUESTION)]
    assert not read_snapshot(root, JUDGED_PAIRS)


def test_a_batch_is_sampled_ahead_and_a_failure_is_not_repeated_until_something_changes(root, monkeypatch):
    sizes = []

    def fail(root):
        sizes.append(read_request(root).pairs)
        raise RunError("Out of memory.")

    monkeypatch.setattr(pair_sampling, "run_job", fail)
    ask(root, numbered(8))
    pairs = pair_supply.PairSupply(root, pairs=8)
    with workspace_lock(root, pair_sampling.PAGE_LOCK):
        label(root, "model-one", len, count=5)
        pairs.tend()
        assert (sizes, pairs.state.awaited) == ([], None)
        label(root, "model-one", len, count=1)
        pairs.tend()
        pairs.tend()
        assert (sizes, pairs.state.awaited) == ([8], "repair")
        update_settings(root, {"rollout.temperature": 0.5})
        pairs.tend()
        assert sizes == [8, 8]
        with workspace_lock(root, "stage"):  # a plain `dvc repro`
            pairs.tend()
        pairs.tend()
        assert pairs.state.awaited == "run"
        monkeypatch.setattr(pair_supply, "QUIET_SECONDS", 0)
        pairs.tend()
        assert (pairs.state.awaited, pairs.state.problem) == ("repair", "Out of memory.")
        with pytest.raises(RunError):  # a round samples for the page, with the page's options
            pair_sampling.renew_batch(root, load_settings(root).params)
        assert sizes == [8, 8, 8]


def test_nothing_is_sampled_until_a_stopped_stage_has_its_outputs_back(root, monkeypatch):
    jobs = []
    monkeypatch.setattr(pair_sampling, "run_job", jobs.append)
    ask(root, [])
    pairs = pair_supply.PairSupply(root)
    with workspace_lock(root, pair_sampling.PAGE_LOCK):
        with workspace_lock(root, keeper.LOCK):
            pairs.tend()
        assert (jobs, pairs.state.awaited) == ([], "run")
        pairs.tend()
        assert jobs == [root]


def test_an_earlier_release_is_named_as_the_reason_why_nothing_is_sampled(root):
    ask(root, [])
    params = read_yaml(root / "params.yaml")
    params["format"] = 2
    write_yaml(root / "params.yaml", params)
    with pytest.raises(InputError, match="rlhf upgrade"):
        rlhf("label", "--export", "pairs.json")


def test_missing_guidelines_are_named_before_the_page_starts(root):
    update_settings(root, {"feedback.guidelines": "guide.md"})
    with pytest.raises(InputError, match=r"feedback.guidelines: cannot read guide\.md"):
        rlhf("label", "--port", "0")
