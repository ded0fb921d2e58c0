"""`rlhf label`, driven in Chromium."""

import json
import re
import socket
import threading
from contextlib import ExitStack

import httpx
import psutil
import pytest
import uvicorn
from feedback_kit import ask, called, counts, numbered, question, rlhf, stored, tool
from playwright.sync_api import expect
from workspace_kit import start

from rlhf_core.errors import RunError
from rlhf_core.feedback import log
from rlhf_core.storage.journal import BusyError, workspace_lock
from rlhf_core.workspace.labelling import pair_sampling, pair_supply
from rlhf_flows.labelling import server as page_server
from rlhf_flows.labelling.guidelines import Guidelines

expect.set_options(timeout=60_000)

#: Shortens the page's pauses: after a new pair, before a retry, and between polls. The keys are milliseconds.
SHORT_PAUSES = """{
  const shortened = { 500: 0, 1000: 100, 2000: 100 };
  const wait = window.setTimeout;
  window.setTimeout = (action, delay) => wait(action, shortened[delay] ?? delay);
}"""


@pytest.fixture(autouse=True)
def close_pages(browser):
    yield
    for context in browser.contexts:
        context.close()


class Site(ExitStack):
    """The page's server, in a thread of this process."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def open(self, guidelines=None, samples=False):
        """Start the server, or restart it. Returns its address."""
        self.close()
        self.enter_context(workspace_lock(self.root, pair_sampling.PAGE_LOCK))
        pairs = pair_supply.PairSupply(self.root)
        if samples:
            self.enter_context(pairs.running())
        app = page_server.build_app(self.root, pairs, Guidelines(self.root, guidelines))
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/?token={page_server.page_token(self.root)}"


@pytest.fixture
def site(root):
    with Site(root) as site:
        yield site


def serve(root, port=0):
    process = start(root, "rlhf", "label", "--port", str(port))
    line = process.stdout.readline()
    assert "The page is at" in line, line + process.stdout.read()
    return process, line.split()[-1]


def exported(root, *options):
    rlhf("label", "--export", "pairs.json", *options)
    rows = json.loads((root / "pairs.json").read_text())
    (root / "pairs.json").unlink()
    return rows


def sit_down(browser, url, name, real_pauses=False, **options):
    page = browser.new_context(**options).new_page()
    if not real_pauses:
        page.add_init_script(SHORT_PAUSES)
    page.goto(url)
    page.fill("#name", name)
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_contain_text("by you")
    return page


def press(page, key):
    expect(page.locator(f"[data-key={key}]")).to_be_enabled()
    page.keyboard.press(key)


def click(page, choice):
    page.locator(f"[data-choice={choice}]").click()


def side_of(page, word):
    return "left" if word in page.inner_text("#left") else "right"


def prefer_good(page):
    click(page, side_of(page, "good"))


def shows(page, text):
    expect(page.locator("#prompt")).to_contain_text(text)
    expect(page.locator("#prompt")).to_be_visible()  # the last pair's text stays in the page while it is hidden


def winners(root):
    return [(each.labeller, each.answers[each.winner][0]["content"]) for each in stored(root)]


def test_two_people_share_the_pairs_and_each_can_undo_only_their_own(browser, root, site):
    ask(root, [*numbered(3), question("Both?", "good x", "bad x", wanted=2)])
    url = site.open()
    one, two = (sit_down(browser, url, name) for name in ("model-one", "model-two"))
    assert "Question 0?" in one.inner_text("#prompt") and "Question 1?" in two.inner_text("#prompt")
    press(one, "b" if "good" in one.inner_text("#left") else "a")
    expect(one.locator("#prompt")).to_contain_text("Question 2?")
    expect(two.locator("#undo")).to_be_disabled()
    prefer_good(two)
    expect(two.locator("#prompt")).to_contain_text("Both?")
    assert winners(root) == [("model-one", "bad 0"), ("model-two", "good 1")]

    press(one, "u")
    expect(one.locator("#prompt")).to_contain_text("Question 0?")
    prefer_good(one)
    expect(one.locator("#progress")).to_have_text("2 of 4 judged, 1 by you")
    assert winners(root) == [("model-two", "good 1"), ("model-one", "good 0")]

    one.get_by_role("button", name="Both bad").click()
    expect(one.locator("#prompt")).to_contain_text("Both?")
    for page in (one, two):
        prefer_good(page)
        expect(page.locator("#finished")).to_be_visible()
    found = counts(root)
    assert (found["pairs"], found["both_bad"], found["agreement"]["share"], found["agreement"]["of"]) == (5, 1, 1, 1)


def test_the_command_serves_one_page_on_loopback_and_a_kill_loses_and_doubles_nothing(browser, root):
    ask(root, numbered(9))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, url = serve(root, port)
    assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    with pytest.raises(BusyError, match="Another") as refusal:
        rlhf("label", "--port", "0")
    assert refusal.value.exit_code == 2

    page = sit_down(browser, url, "model-one")
    prefer_good(page)
    expect(page.locator("#prompt")).to_contain_text("Question 1?")

    def store_and_die_before_the_reply(route):
        route.fetch()
        server.kill()
        server.wait()
        route.abort()

    page.route("**/api/choose*", store_and_die_before_the_reply, times=1)
    for number in (2, 3):  # the second time, the choice is made while the server is down
        prefer_good(page)
        expect(page.locator("#notice")).to_contain_text("not saved yet")
        assert len(stored(root)) == 2
        server, again = serve(root, port)
        expect(page.locator("#prompt")).to_contain_text(f"Question {number}?")
        assert again == url
        server.kill()
        server.wait()
    assert winners(root) == [("model-one", f"good {number}") for number in range(3)]


def test_without_the_token_nothing_is_shown_or_stored_and_with_it_nothing_of_the_model(browser, root, site):
    ask(root, numbered(2, rewards=(0.123, 0.456)))
    base, token = site.open().split("?")
    for wrong in (base, f"{base}?token=wrong"):
        page = browser.new_page()
        assert page.goto(wrong).status == 403 and "lacks the right token" in page.inner_text("body")
    reply = httpx.post(f"{base}api/next?{token}", json={"labeller": "model-one"})
    assert "good 0" in reply.text and not re.search(r"secret-model|0\.123|random", reply.text)
    choice = {"labeller": "model-one", "pair": reply.json()["pair"]["id"], "choice": "left"}
    assert httpx.post(f"{base}api/choose", json=choice).status_code == 403 and not stored(root)


TAGS = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> ![](/pixel) [link](javascript:ran=1)"
TRICKY = (
    "2*3*4 = 24, __init__, **bold**, a\\_b, &amp; and ~~this~~\n\n1. one\n1. two\n7. three\n\n"
    "The tag </think> ends a thought.\n\n[1]: /note\n<!-- aside -->\n\n| a | b |\n|---|---|\n| 1 | 2 | 3 |\n\n"
    f"```python title\n\n\tprint('{'long ' * 30}')\n```\n\n{'x' * 300}\n    two  spaces\n\n"
)
CODE = """```python
def cheapest(offers):
    return min(offers, key=lambda offer: offer.price_in_dirhams * offer.nights)
```"""
TABLE = (
    "| Hotel | District | Nights | Price | Breakfast | Cancellation | Rating |\n|---|---|---|---|---|---|---|\n"
    "| Riad Atlas | Medina | 3 | 1,860 MAD | included | free until Friday | 4.6 |\n"
    "| Gare Inn | Guéliz | 3 | 1,410 MAD | 80 MAD | none | 4.1 |"
)
ARABIC = "Python هي اللغة التي استعملتها لحساب السعر، والنتيجة أن **الفندق الثاني** أرخص."
GUIDELINES = (
    "Prefer the answer that is **correct**, and then the shorter one.\n\n- Check prices against the tool's result.\n"
)
#: The characters that lie outside their card or the window, or that have no box.
OUT_OF_SIGHT = """() => {
  const found = [];
  for (const card of document.querySelectorAll("#pair article")) {
    const frame = card.getBoundingClientRect();
    const texts = document.createTreeWalker(card, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      for (const word of texts.currentNode.data.matchAll(/\\S+/g)) {
        const range = new Range();
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        const box = range.getBoundingClientRect();
        const isInside = box.left >= frame.left && box.right <= Math.min(frame.right, innerWidth);
        if (!box.width || !isInside || box.bottom > frame.bottom) found.push(word[0]);
      }
    }
  }
  return found;
}"""


def hotel_pair():
    prompt = [
        {"role": "system", "content": "You are a travel assistant. Answer in the user's language."},
        {"role": "user", "content": "ما هو أرخص فندق في Marrakech لثلاث ليالٍ؟ اكتب الحساب بلغة Python."},
    ]
    offers = '[{"name": "Riad Atlas", "night": 620}, {"name": "Gare Inn", "night": 470}]'
    one = called("find_hotels", {"city": "Marrakech", "nights": 3}, offers, f"{ARABIC}\n\n{TABLE}\n\n{CODE}")
    other = called("find_hotels", {"city": "مراكش"}, offers, "## الجواب\n1. السعر هو `470*3` درهم.\n1. الفندق الأرخص")
    tools = [tool("find_hotels", "List the hotels of a city.", city="string", nights="integer")]
    return question(prompt, one, other, tools=tools, finished=(True, False))


def test_every_character_is_shown_as_text_and_in_sight_at_any_width(browser, root, site):
    ask(root, [question(TAGS, f"{TAGS}\u202eabc\0", f"{TRICKY}{CODE}\n\n{TABLE}")])
    page = sit_down(browser, site.open(), "<b>model</b>")
    for _ in ("styled", "plain"):
        texts = set(page.locator("#pair .text").all_text_contents())
        assert texts == {TAGS, f"{TAGS}U+202EabcU+0000", f"{TRICKY}{CODE}\n\n{TABLE}"}
        for width in (320, 390, 768, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OUT_OF_SIGHT) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.click("#plain")
    assert page.inner_text("#pair strong") == "**bold**" and page.locator("#pair .code .k").count()
    assert not page.locator("#pair script, #pair img, #pair a").count() and page.evaluate("window.ran") is None
    assert page.inner_text("#rename") == "<b>model</b>"
    loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded and all(re.match(r"http://127\.0\.0\.1:\d+/(static|api)/", name) for name in loaded)


def test_tools_and_episodes_are_shown_with_the_guidelines_and_stored_with_a_comment(browser, root, site):
    ask(root, [asked := hotel_pair().model_copy(update={"task": "travel"})])
    (root / "guide.md").write_text(GUIDELINES)
    page = sit_down(browser, site.open("guide.md"), "model-one", viewport={"width": 390, "height": 800})
    expect(page.locator("#guidelines strong")).to_be_visible()
    expect(page.locator("#task")).to_have_text("Task: travel")
    assert "List the hotels of a city." in page.inner_text("#tools") and page.evaluate(OUT_OF_SIGHT) == []
    side = side_of(page, "Medina")
    seen = page.inner_text(f"#{side}")
    assert re.search(r'Calls find_hotels.*"nights": 3.*"night": 620.*def cheapest', seen, re.DOTALL)
    assert "cut off" in page.inner_text("#pair") and "cut off" not in seen
    assert page.get_by_text("هي اللغة").evaluate("line => getComputedStyle(line).direction") == "rtl"

    press(page, "c")
    page.keyboard.type("a better table, but <b>long</b>")
    (root / "guide.md").write_text("Be strict.")
    assert not stored(root)
    click(page, side)
    expect(page.locator("#receipt")).to_contain_text("Your comment is saved")
    expect(page.locator("#guidelines p")).to_have_text("Be strict.")
    (judgement,) = stored(root)
    assert (judgement.answers[judgement.winner], judgement.tools) == (asked.answers[0], asked.tools)
    assert judgement.choice == {"left": "first", "right": "second"}[side]
    assert [row["comment"] for row in exported(root, "--judged")] == ["a better table, but <b>long</b>"]
    page.click("#undo")
    expect(page.locator("#comment")).to_have_value("a better table, but <b>long</b>")


def test_a_double_press_counts_once_typing_not_at_all_and_any_layout_works(browser, root, site):
    ask(root, numbered(9))
    page = sit_down(browser, site.open(), "model-one", real_pauses=True)
    devtools = page.context.new_cdp_session(page)
    began = page.evaluate("Date.now()") / 1000

    def strike(at, keys, gap=0.15, code=None):
        """Press keys at given times, in seconds, however slow this machine is."""
        expect(page.locator("[data-choice=tie]")).to_be_enabled()
        for number, key in enumerate(keys):
            event = {"key": key, "code": code or "", "timestamp": began + at + number * gap}
            devtools.send("Input.dispatchKeyEvent", {"type": "keyDown", **event})

    strike(10, "this is a test, but a bad sentence")
    expect(page.locator("#notice")).to_contain_text("looked like typing")
    strike(20, "aa")
    shows(page, "Question 1?")
    expect(page.locator("#receipt")).to_have_text("Saved: A is better.")
    strike(30, "и", code="KeyB")  # Russian
    shows(page, "Question 2?")
    strike(40, "A", code="KeyQ")  # French, with Caps Lock
    shows(page, "Question 3?")
    page.locator("[data-choice=tie]").dblclick(delay=50)
    shows(page, "Question 4?")
    expect(page.locator("[data-choice=tie]")).to_be_enabled()
    assert [each.choice for each in stored(root)] == ["first", "second", "first", "tie"]


def test_one_name_on_two_devices_stores_what_was_on_screen_or_says_why_not(browser, root, site):
    ask(root, numbered(3))
    url = site.open()
    one, two = (sit_down(browser, url, name) for name in ("model-one", "Model-One"))
    assert one.inner_text("#pair") == two.inner_text("#pair")
    prefer_good(one)
    shows(one, "Question 1?")
    click(two, side_of(two, "bad"))
    expect(two.locator("#notice")).to_contain_text("not stored, because model-one has already judged")
    expect(two.locator("#receipt")).to_be_empty()
    shows(two, "Question 1?")
    prefer_good(two)
    shows(two, "Question 2?")
    assert winners(root) == [("model-one", "good 0"), ("model-one", "good 1")]


def test_skips_and_second_opinions_outlast_a_restart_and_a_new_batch(browser, root, site):
    ask(root, [question("Hard?", "good h", "bad h"), question("Twice?", "good t", "bad t", wanted=2)])
    page = sit_down(browser, site.open(), "model-one")
    page.fill("#comment", "Not my field.")
    click(page, "skip")
    shows(page, "Twice?")
    prefer_good(page)
    expect(page.locator("#unskip")).to_be_visible()
    (root / "models/sft/rlhf.json").write_text('{"format": 1, "another": "model"}')
    ask(root, numbered(1))
    url = site.open()
    rows = exported(root)
    assert [row["prompt"] for row in rows] == ["Hard?", "Twice?", "Question 0?"]
    assert rows[0]["skip_comments"] == ["Not my field."]

    other = sit_down(browser, url, "model-two")
    shows(other, "Hard?")
    click(other, "skip")
    for prompt in ("Twice?", "Question 0?"):
        shows(other, prompt)
        prefer_good(other)
    other.click("#unskip")
    shows(other, "Hard?")


def test_new_pairs_come_by_themselves_and_a_wait_is_explained(browser, root, site, monkeypatch):
    may_finish = threading.Event()
    slow_disk = threading.Lock()
    append = log.Appender.append
    batches = iter([[question("New?", "good n", "bad n")]])

    def sample(root):
        assert may_finish.wait(60)
        if not (questions := next(batches, None)):
            raise RunError("The sampler ran out of memory.")
        ask(root, questions)

    def both_say(on_page, in_status):
        expect(page.locator("#awaited")).to_contain_text(on_page)
        assert in_status in rlhf("status")

    def append_slowly(appender, event):
        with slow_disk:
            append(appender, event)

    monkeypatch.setattr(log.Appender, "append", append_slowly)
    monkeypatch.setattr(pair_sampling, "run_job", sample)
    monkeypatch.setattr(pair_supply, "POLL_SECONDS", 0.2)
    ask(root, numbered(1))
    with workspace_lock(root, "run"):  # as a round does
        page = sit_down(browser, site.open(samples=True), "model-one")
        prefer_good(page)
        both_say("A training run is under way", "when the run that is under way has ended")
    both_say("being sampled", "being sampled")

    page.click("#undo")
    shows(page, "Question 0?")
    with slow_disk:
        click(page, "tie")
        expect(page.locator("#notice")).to_contain_text("not saved yet")
    expect(page.locator("#receipt")).to_have_text("Saved: a tie.")
    may_finish.set()
    shows(page, "New?")

    page.click("#undo")
    shows(page, "Question 0?")
    prefer_good(page)
    shows(page, "New?")
    prefer_good(page)
    both_say("No new pairs could be sampled", "ran out of memory")
    assert winners(root) == [("model-one", "good 0"), ("model-one", "good n")]
