"""`rlhf report` in Chromium, and the terminal's tables, on workspaces that are built from stored files."""

import io
import json
import re

import pytest
from feedback_kit import question
from PIL import Image
from report_kit import evaluate, judge, play_round, record, roll_back, write
from rich.console import Console

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.feedback import adding
from rlhf_core.feedback.questions import VERDICT, QuestionBatch, write_batch
from rlhf_core.rounds.history import note_end_of_run
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.git import author_options, git
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_flows.provenance import Usage, model_card
from rlhf_flows.report import charts, next_steps
from rlhf_flows.report.page import render
from rlhf_flows.results import print_results, print_rounds, read_metrics

#: The left edge of a word, in the first answer that holds it.
LEFT_OF = """word => {
    const texts = [...document.querySelectorAll("#answers .text div")];
    const node = texts.find(x => x.textContent.includes(word)).firstChild;
    const range = document.createRange();
    range.setStart(node, node.data.indexOf(word));
    range.setEnd(node, node.data.indexOf(word) + word.length);
    return range.getBoundingClientRect().left;
}"""
#: What reaches past the side of the screen, or is cut off within its own box.
OUT_OF_SIGHT = """() => [...document.querySelectorAll("body *")].filter(x => {
    const box = x.getBoundingClientRect();
    const isCut = x.clientWidth && x.scrollWidth > x.clientWidth + 1;
    return box.width && (box.left < 0 || box.right > innerWidth || isCut);
}).map(x => x.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    root = rlhf_flows.init(tmp_path_factory.mktemp("blank") / "workspace", blank=True)
    record(root, "sft")
    return root


@pytest.fixture
def show(browser):
    """Open a workspace's report, with all that is folded unfolded.

    The charts and DVC's view of the stages take most of the time, so only a report `in_full` has them.
    """
    page = browser.new_page()

    def open_report(root, in_full=False):
        with pytest.MonkeyPatch.context() as patch:
            if not in_full:
                patch.setattr(charts, "draw_gains", lambda *_: charts.Chart("Gains"))
                patch.setattr(charts, "draw_reward_against_kl", lambda *_: charts.Chart("Reward against KL"))
                patch.setattr(next_steps, "freshness", lambda root: {})
            page.set_content(render(root))
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        return page

    yield open_report
    page.close()


def tables(page, where="body"):
    """Each table of models, as its rows' rewards by the model's first word."""
    rows = "tables => tables.map(x => [...x.tBodies[0].rows].map(row => [...row.cells].map(y => y.innerText)))"
    found = page.locator(f"{where} table.comparison").evaluate_all(rows)
    return [{cells[0].split()[0]: float(cells[2]) for cells in table} for table in found]


def printed(function, *arguments):
    """What a function prints at 80 columns, and its tables as in `tables`."""
    console = Console(file=io.StringIO(), width=80)
    function(console, *arguments)
    text = console.file.getvalue()
    row = r"(?m)^(\S+)[^\n]*?(?:baseline|[+-]\d\.\d\d(?: \(.*?\))?) +(-?\d\.\d\d) +- "
    return text, [{name: float(x) for name, x in re.findall(row, part)} for part in text.split("\nOn ")[1:]]


def over_two_rewards(root, **options):
    """Round 2 wins under a new reward model, and round 3 loses under one that scores everything higher."""
    play_round(root, {"baseline": -0.3, "policy": 0.5}, reward="first", **options)
    play_round(root, {"baseline": -0.57, "champion": -0.52, "policy": -0.42}, reward="second", **options)
    play_round(root, {"baseline": 0.7, "champion": 0.9, "policy": 0.8}, reward="third", **options)


ROUND_1 = {"SFT": -0.3, "round-0001": 0.5}
ROUND_2 = {"SFT": -0.57, "round-0001": -0.52, "round-0002": -0.42}
ROUND_3 = {"SFT": 0.7, "round-0002": 0.9, "round-0003": 0.8}


@pytest.mark.parametrize("topic", [{}, {"topic": "The same question"}])
def test_no_table_mixes_two_rewards_before_or_after_a_rollback(root, show, topic):
    over_two_rewards(root, **topic)
    page = show(root)
    assert page.inner_text("h1") == "The champion is round-0002."
    assert "gain over SFT is +0.200 in reward (95% interval +0.18" in page.inner_text(".lead")
    assert tables(page, "#results") == [ROUND_3] and tables(page, "#rounds") == [ROUND_3, ROUND_2, ROUND_1]
    assert "new reward" in page.inner_text("#round-0002 summary")
    text, shown = printed(print_rounds, root)
    assert shown == [ROUND_1, ROUND_2, ROUND_3] and "The champion is round-0002. Its gain over SFT is +0.200" in text

    roll_back(root, 1)
    page = show(root)
    assert page.inner_text("h1") == "The champion is round-0001."
    assert all(x in page.inner_text(".lead") for x in ("is +0.050 in reward", "of round-0002", "A rollback chose it"))
    assert tables(page, "#results") == [ROUND_2, ROUND_3] and "Rolled back to round-0001" in page.inner_text("#rounds")
    assert page.locator("#results .winner").count() == 1 and "champion" not in page.inner_text("#answers")


def test_rounds_share_a_table_only_on_the_same_prompts(root, show):
    play_round(root, {"baseline": 0, "policy": 0.2}, topic="Old")
    play_round(root, {"baseline": 0, "champion": 0.2, "policy": 0.4}, topic="New")
    evaluate(root, "evaluate_ppo", {"baseline": 0, "policy": 0.9}, topic="Old", algorithm="grpo")
    second = {"SFT": 0, "round-0001": 0.2, "round-0002": 0.4}
    assert tables(show(root, in_full=True), "#results") == [second, {"SFT": 0, "round-0001": 0.2, "GRPO": 0.9}]


def test_rounds_that_recorded_no_scorer_stand_alone_and_get_no_made_up_interval(root, show):
    update_settings(root, {"rounds.gate.min_gain": 0.01})
    git(root, *author_options(root), "commit", "--all", "--message", "Round")
    git(root, "tag", "round-0001")
    over_two_rewards(root, is_bare=True, topic="The same question")
    update_settings(root, {"rounds.gate.min_gain": 5})
    page = show(root, in_full=True)
    assert "gain over SFT is +0.200 in reward, on" in page.inner_text(".lead")
    assert "It was promoted over round-0001: gain in reward +0.100" in page.inner_text(".lead")
    assert tables(page, "#results") == [ROUND_3] and tables(page, "#rounds") == [ROUND_3, ROUND_2, ROUND_1]
    first = page.inner_text("#round-0001")
    assert "gain in reward +0.800 over the champion" in first and "(the interval must lie above 0.01)" in first
    assert "+0.80 (+0.77 to +0.83)" in first and "(its limit is not on record)" in page.inner_text("#round-0002")

    # The last round's answers are still there, and give the interval.
    write(root / "dvc.lock", json.dumps({"schema": "2.0", "stages": {"evaluate_dpo": {"cmd": "x", "deps": []}}}))
    assert "+0.200 in reward (95% interval +0.18" in printed(print_rounds, root)[0]


def test_a_champion_that_loses_or_was_rejected_is_not_flattered(root, show):
    play_round(root, {"baseline": 0, "policy": -0.5})
    assert show(root).inner_text("#conclusion").endswith("SFT model.\n\nNo round has passed the gate yet.")
    roll_back(root, 1)
    lead = show(root).inner_text(".lead")
    assert "It is worse than SFT" in lead and "The gate had rejected" in lead
    record(root, "sft", seed=1)
    roll_back(root, 0, new_line=True)
    page = show(root)
    assert "A new line" in page.inner_text(".lead") and "Earlier SFT" in page.inner_text("#round-0001")


@pytest.mark.parametrize(
    ("levels", "options", "headline", "count"),
    [
        ({"baseline": 0, "policy": 0.9}, {}, "The best model is GRPO.", 1),
        ({"baseline": 0, "policy": 0.1}, {}, "The best model is DPO.", 1),
        ({"baseline": 0, "policy": 0.3}, {}, "GRPO and DPO are too close to call.", 1),
        ({"baseline": 0, "policy": 0.9}, {"reward": "second"}, "The trained models cannot be ranked.", 2),
        ({"baseline": 0, "policy": 0.9}, {"topic": "Another"}, "The trained models cannot be ranked.", 2),
        ({"baseline": 0.3, "policy": 0.5}, {"baseline_model": "dpo"}, "The best model is GRPO.", 2),
        ({"baseline": 0.3, "policy": 0.1}, {"baseline_model": "dpo"}, "The best model is DPO.", 2),
    ],
)
def test_without_rounds_it_opens_with_the_best_model(root, show, levels, options, headline, count):
    record(root, "dpo")
    evaluate(root, "evaluate_dpo", {"baseline": 0, "policy": 0.3})
    evaluate(root, "evaluate_ppo", levels, algorithm="grpo", **options)
    page = show(root)
    text, shown = printed(print_results, root, read_metrics(root, STAGES))
    assert page.inner_text("h1") == headline and headline in text and len(shown) == count
    assert sorted(tables(page), key=sorted) == sorted(shown, key=sorted)


def test_a_card_compares_rl_with_the_model_that_it_began_with(root):
    common = {"version": "1", "libraries": {}, "raw_data": {}, "inputs": {"data/links/model": ""}, "settings": {}}
    records = {
        "c": common | {"stage": "ppo", "parents": {"models/dpo": "b"}},
        "b": common | {"stage": "dpo", "parents": {"models/sft": "a"}, "settings": {"dpo": {"loss": "ipo"}}},
        "a": common | {"stage": "sft", "parents": {}, "given": "base"},
    }
    record(root, "dpo")
    _, metrics = evaluate(root, "evaluate_ppo", {"baseline": 0.3, "policy": 0.5}, baseline_model="dpo")
    card = model_card(records, metrics, Usage("transformers", ""))
    assert "| Its start, dpo (ipo) | 0.30 |" in card and "is +0.200 in reward (95% interval +0.168 to +0.232)" in card


def test_a_gain_within_chance_names_no_winner(root, show):
    evaluate(root, "evaluate_dpo", {"baseline": 0, "policy": 0.01})
    assert show(root).inner_text("h1") == "No trained model is shown to beat SFT."


def test_it_opens_truthfully_before_any_model_is_scored(root, show):
    write(root / "metrics/evaluate_ppo.json", '{"skipped": true}')
    assert show(root).inner_text("h1") == "No model has been evaluated yet."
    figures = {"reward": None, "judge": None, "win_rate": None, "kl": 0.0, "length": 5}
    write(root / "metrics/evaluate_ppo.json", json.dumps({**figures, "prompts": 9, "baseline": figures}))
    page = show(root, in_full=True)
    assert page.inner_text("h1") == "No model has been scored." and "with no reward" in page.inner_text("caption")


def test_it_says_what_happens_next(root, show):
    play_round(root, {"baseline": 0, "policy": 0.5})
    assert "rlhf round runs round-0002, whose candidate has to beat round-0001" in show(root).inner_text("#next")
    for _ in range(3):
        play_round(root, {"baseline": 0, "champion": 0.5, "policy": 0.1})
    note_end_of_run(root, "3 in a row did not pass the gate (rounds.stop_after_rejections).")
    assert "Rounds have stopped. 3 in a row" in show(root).inner_text("#next .notice")
    roll_back(root, 1)
    assert "stopped" not in show(root).inner_text("#next")
    write_batch(root / VERDICT, QuestionBatch(model="any", size=1, questions=[question("Asked?", "a", "b")], round=5))
    assert "round-0005 is waiting for people" in show(root).inner_text("#next .notice")


def test_rounds_that_ran_out_of_prompts_are_stopped_only_while_that_holds(root, show, monkeypatch):
    play_round(root, {"baseline": 0, "policy": 0.5})
    (root / "data/prepared/prompts").mkdir(parents=True)
    note_end_of_run(root, "The prompts have run out.")
    assert "prompts.txt is missing" in show(root).inner_text("#next .notice")
    monkeypatch.setattr(next_steps, "too_few_prompts", lambda *_: "Only 3 prompts are fresh.")
    assert "Rounds have stopped. Only 3 prompts are fresh." in show(root).inner_text("#next .notice")
    monkeypatch.setattr(next_steps, "too_few_prompts", lambda *_: None)
    assert "stopped" not in show(root).inner_text("#next")


def test_it_covers_people_and_what_learnt_from_retracted_judgements(root, show):
    update_settings(root, {"rounds.refresh_reward": True})
    judge(root, "model-one", ["first"] * 10)
    judge(root, "model-three", ["second"] * 10)
    update_snapshots(root, load_settings(root).params)
    judge(root, "model-two", ["first"] * 6 + ["second"] * 2)
    play_round(root, {"baseline": 0, "policy": 0.5})
    play_round(root, {"baseline": 0, "champion": 0.5, "policy": 0.9}, {"model-one": 10, "model-three": 10})
    record(root, "reward", judgements={"model-one": 10, "model-three": 10})
    write(root / "metrics/reward.json", json.dumps({"judged_accuracy": 0.6, "judged_held_out_pairs": 5}))
    adding.retract(root, "model-three", False)
    page = show(root)
    people = page.inner_text("#people")
    assert page.locator(".labellers tbody th").all_inner_texts() == ["model-one", "model-two"]
    assert all(x in people for x in ("agree in 75% of 8", "people on 89% of 18 random", "people on 60% of 5"))
    assert "model-three are retracted" in people and "learnt from them: models/reward, round-0002." in people
    assert "model-three (10, retracted)" in page.inner_text("#round-0002")
    assert "rlhf rollback 1 goes back to round-0001" in page.inner_text("#next")
    assert "has not learnt from 8 judged pairs yet" in page.inner_text("#next")
    update_snapshots(root, load_settings(root).params)
    assert "has not learnt from 8 judged pairs yet" in show(root).inner_text("#next")


def test_it_explains_its_terms_and_shows_each_checks_limit(root, show):
    update_settings(root, {"rounds.gate": {"min_gain": 0.02, "max_kl": 12}})
    over_two_rewards(root)
    page = show(root)
    checks = page.locator("#round-0002 .checks li").all_inner_texts()
    assert len(checks) == 4 and all("must" in check for check in checks) and "(must be at most 12)" in checks[1]
    assert re.search(r"gain in reward \+0.100 over the champion, .*\(the interval must lie above 0.02\)", checks[0])
    assert "round-0002 (DPO), the champion" in page.inner_text("#answers") and "parent" not in page.inner_text("body")
    terms = {term.lower() for term in page.locator("dt").all_inner_texts()}
    _, gain, *headings = page.locator("#results thead th").all_inner_texts()
    assert gain == "gain over SFT (interval)"
    assert {"gain", "interval", "sft", "champion", "gate", *map(str.lower, headings)} <= terms


def test_right_to_left_text_keeps_its_order(root, show):
    text = "Python היא שפה טובה מאוד\nThe word مرحبا means hello\n```\nprint(شكرا جزيلا, last)\n```"
    evaluate(root, "evaluate_dpo", {"baseline": 0, "policy": 0.3}, topic="ما هي لغة Rust اليوم", text=text)
    page = show(root)
    for from_the_left in (["מאוד", "היא", "Python"], ["اليوم", "Rust", "لغة"], ["word", "hello"], ["print", "last"]):
        places = [page.evaluate(LEFT_OF, word) for word in from_the_left]
        assert places == sorted(places)
    assert page.locator("#answers .answers .text").first.text_content() == text


def test_an_agents_conversations_are_all_shown_as_text(root, show):
    rows, _ = evaluate(root, "evaluate_dpo", {"baseline": 0, "policy": 0.3})
    first = [{"role": "user", "content": "<script>first</script>"}]
    last = [{"role": "user", "content": "A summary"}, {"role": "assistant", "content": "4"}]
    for row in rows:
        row["policy"] |= {"branches": 2, "messages": last, "other_conversations": [first]}
    write(root / "samples/evaluate_dpo.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    texts = show(root).locator("#answers .answers").first.locator(".text").all_text_contents()
    assert texts == ["answer 0", "user: A summary\n\nassistant: 4", "user: <script>first</script>"]


def test_all_of_it_is_in_sight_at_any_width_and_dark_mode_is_dark(root, show):
    over_two_rewards(root, text="<script>alert(1)</script>" + "unbroken" * 40)
    judge(root, "model-" + "long" * 15, ["first"] * 3)
    page = show(root, in_full=True)
    assert not page.locator("script").count()
    for width in (320, 390, 840, 1280):
        page.set_viewport_size({"width": width, "height": 844})
        assert page.evaluate(OUT_OF_SIGHT) == []
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        page.wait_for_function("[...document.images].every(x => x.complete)")
        for part in ("#conclusion", "#results img", "#round-0003"):
            shades = sorted(Image.open(io.BytesIO(page.locator(part).first.screenshot())).convert("L").tobytes())
            background = shades[len(shades) // 2]
            ink = shades[-50] if is_dark else shades[50]
            assert (background < 60) == is_dark and abs(ink - background) > 150, (scheme, part)
