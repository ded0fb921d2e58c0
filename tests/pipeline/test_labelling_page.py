"""`rlhf label`, driven in Chromium."""

import os
import re
import shutil
import socket

import httpx
import psutil
import pytest
from feedback_kit import ask, counts, numbered, question, stored
from playwright.sync_api import expect, sync_playwright
from workspace_kit import command, start

import rlhf_flows

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "These tests need the system package chromium."
        yield playwright.chromium.launch(executable_path=path, args=QUIET, chromium_sandbox=os.getuid() != 0)


@pytest.fixture
def root(tmp_path):
    return rlhf_flows.init(tmp_path / "workspace", blank=True)


def serve(root, port=0):
    process = start(root, "rlhf", "label", "--port", str(port))
    line = process.stdout.readline()
    assert "The page is at" in line, line + process.stdout.read()
    return process, line.split()[-1]


def sit_down(browser, url, name, **options):
    page = browser.new_context(**options).new_page()
    page.goto(url)
    page.fill("#name", name)
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_contain_text("by you")
    return page


def prefer_good(page):
    page.keyboard.press("a" if "good" in page.inner_text("#left") else "b")


def winners(root):
    return [(each.labeller, each.answers[each.winner][0]["content"]) for each in stored(root)]


def test_two_people_share_the_pairs_and_each_can_undo_only_their_own(browser, root):
    ask(root, [*numbered(3), question("Both?", "good x", "bad x", wanted=2)])
    _, url = serve(root)
    one, two = (sit_down(browser, url, name) for name in ("model-one", "model-two"))
    assert "Question 0?" in one.inner_text("#prompt") and "Question 1?" in two.inner_text("#prompt")
    one.keyboard.press("b" if "good" in one.inner_text("#left") else "a")
    expect(one.locator("#prompt")).to_contain_text("Question 2?")
    expect(two.locator("#undo")).to_be_disabled()
    prefer_good(two)
    expect(two.locator("#prompt")).to_contain_text("Both?")
    assert winners(root) == [("model-one", "bad 0"), ("model-two", "good 1")]

    one.keyboard.press("u")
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


def test_a_killed_server_loses_and_doubles_nothing(browser, root):
    ask(root, numbered(4))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, url = serve(root, port)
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


def test_without_the_token_nothing_is_shown_or_stored_and_with_it_nothing_of_the_model(browser, root):
    ask(root, numbered(1, rewards=(0.123, 0.456)))
    server, url = serve(root)
    base, token = url.split("?")
    for wrong in (base, f"{base}?token=wrong"):
        page = browser.new_page()
        assert page.goto(wrong).status == 403 and "lacks the right token" in page.inner_text("body")
    reply = httpx.post(f"{base}api/next?{token}", json={"labeller": "model-one"})
    assert "good 0" in reply.text and not re.search(r"secret-model|0\.123|random", reply.text)
    choice = {"labeller": "model-one", "pair": reply.json()["pair"]["id"], "choice": "left"}
    assert httpx.post(f"{base}api/choose", json=choice).status_code == 403 and not stored(root)
    assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    assert "Another" in command(root, "rlhf", "label", "--port", "0", expect=2)


def test_markup_in_an_answer_stays_text_and_markdown_reads_well_on_a_phone(browser, root):
    tags = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> ![](/pixel) [link](javascript:ran=1)"
    markdown = f"<think>Hm.</think>**Bold**\n\n```python\nprint('{'long ' * 60}')\n```\n\n{'x' * 300}"
    turns = [{"role": role, "content": text} for role, text in (("system", "Be brief."), ("user", tags))]
    ask(root, [question(turns, tags, markdown)])
    page = sit_down(browser, serve(root)[1], "<b>model</b>", viewport={"width": 360, "height": 640})
    assert page.inner_text("#pair").count(tags) == 2 and page.inner_text("#rename") == "<b>model</b>"
    assert not page.locator("#pair script, #pair img, #pair a").count() and page.evaluate("window.ran") is None
    assert page.inner_text("#pair strong") == "Bold" and page.locator("#pair pre code span").count()
    assert not page.locator("#pair details p").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded and all(re.match(r"http://127\.0\.0\.1:\d+/(static|api)/", name) for name in loaded)
    page.keyboard.press("p")
    expect(page.locator("#pair")).to_contain_text("**Bold**")
