"""The store of recorded conversations, the feedback route, and the retraction of a user."""

import asyncio
import json
import shutil
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import openai
import pytest
from fastapi.testclient import TestClient
from recording_kit import record, said, stored_bytes, wait_for
from typer.testing import CliRunner

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.endpoint.app import make_app
from rlhf_core.endpoint.chat import ApiError, Reply, Started
from rlhf_core.endpoint.server import Server
from rlhf_core.errors import InputError, NewerFormatError
from rlhf_core.feedback import conversations as store
from rlhf_core.feedback import erasing, statistics
from rlhf_core.feedback.conversations import Conversation, open_conversations, store_folder
from rlhf_core.feedback.index import open_index
from rlhf_core.hosting import recording
from rlhf_core.hosting.recording import Recorder, add_feedback_route
from rlhf_core.stage_inputs.snapshots import RATINGS, read_snapshot
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_flows.cli import build_app

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    root = tmp_path_factory.mktemp("recording") / "workspace"
    rlhf_flows.init(root, blank=True, settings={"dpo.loss": "kto"})
    return root


@pytest.fixture
def root(blank, tmp_path):
    return shutil.copytree(blank, tmp_path / "workspace", symlinks=True)


@pytest.fixture
def recorder(root):
    with closing(Recorder(root)) as opened:
        yield opened


class Echo:
    """A host with no model."""

    def __init__(self, recorder):
        self.recorder = recorder

    def admit(self, key):
        if key != "key":
            raise ApiError("authentication", "Wrong key.")

    def model_name(self):
        return "sft"

    async def answer(self, key, request):
        reply_id = f"reply{request.messages[-1]['content']}"
        reply = Reply("an answer", "stop", 2)
        yield Started(reply_id, "sft", 1)
        self.recorder.record(reply_id, "sft", request, reply)
        yield reply


def client_of(recorder):
    backend = Echo(recorder)
    app = make_app(backend)
    add_feedback_route(app, backend, recorder)
    return TestClient(app, base_url="http://127.0.0.1", headers=KEY)


def chat(client, text):
    return client.post("/v1/chat/completions", json={"model": "any", "messages": [said("user", text)]})


def status(root):
    with open_index(root) as index:
        return statistics.status(index)


def read(root, reply_id):
    with open_conversations(root) as conversations:
        return conversations.read(reply_id)


def rlhf(root, monkeypatch, *arguments):
    monkeypatch.chdir(root)
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output


def test_ids_of_all_protocols_take_a_thumb_after_a_restart_and_a_second_thumb_replaces_the_first(root, recorder):
    client = client_of(recorder)
    message = {"model": "any", "max_tokens": 5, "messages": [said("user", "3")]}
    replies = [
        chat(client, "1"),
        client.post("/v1/responses", json={"model": "any", "input": "2"}),
        client.post("/v1/messages", json=message),
    ]
    ids = [reply.json()["id"] for reply in replies]
    recorder.close()

    with closing(Recorder(root)) as restarted:
        client = client_of(restarted)
        for public_id, label in [*((each, True) for each in ids), (ids[0], False)]:
            assert client.post("/v1/feedback", json={"id": public_id, "label": label}).status_code == 200

    figures = status(root)
    assert (figures["ratings"], figures["thumbs"]) == (3, {"good": 2, "bad": 1})
    assert figures["labellers"] == {} and figures["agreement"]["of"] == 0


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"id": "chatcmpl-nobody", "label": True}, 404),
        ({"id": "é ' \0", "label": True}, 404),
        ({"id": "chatcmpl-reply1", "label": "true"}, 400),
        ({"id": "chatcmpl-reply1", "label": 1}, 400),
        ({"id": "chatcmpl-reply1"}, 400),
        ({"id": 5, "label": True}, 400),
        ([], 400),
        ({"id": "x" * 2**17, "label": True}, 413),
    ],
)
def test_bad_feedback_is_refused_and_stores_nothing(root, recorder, body, code):
    client = client_of(recorder)
    chat(client, "1")
    headers = {"Content-Type": "application/json"}
    assert client.post("/v1/feedback", content=json.dumps(body), headers=headers).status_code == code
    assert status(root)["ratings"] == 0


@pytest.mark.slow
def test_the_openai_client_sends_a_thumb_as_the_docs_show(root, recorder):
    with closing(Server(client_of(recorder).app)) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key")
        reply = client.chat.completions.create(model="any", messages=[said("user", "1")], user="customer-17")
        client.post("/feedback", body={"id": reply.id, "label": True}, cast_to=object)
    assert erasing.retract_user(root, "customer-17").thumbs == 1


def test_feedback_needs_the_key(recorder):
    client = client_of(recorder)
    body = {"id": chat(client, "1").json()["id"], "label": True}
    assert client.post("/v1/feedback", json=body, headers={"Authorization": "Bearer other"}).status_code == 401


def test_the_host_says_at_once_which_setting_makes_rounds_learn_from_thumbs(root, caplog, monkeypatch):
    Recorder(root).close()
    assert not caplog.text

    update_settings(root, {"dpo.loss": "dpo"})
    with closing(Recorder(root)) as recorder:
        record(recorder, "Hello", thumb=True)
    assert "set dpo.loss to kto in params.yaml" in caplog.text
    assert "set dpo.loss to kto in params.yaml" in rlhf(root, monkeypatch, "feedback", "status")


def test_a_history_that_is_sent_again_is_stored_once_and_only_its_owner_can_read_it(root, recorder):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    history = [said("system", "Be brief. " * 100)]
    sent = {}
    for turn in range(40):
        history = [*history, said("user", f"question {turn} \U0001f600\n" + "x" * 1000)]
        answer = said("assistant", f"answer {turn}")
        sent[record(recorder, history, answer["content"], "ann", tools=tools)] = Conversation(history, tools, answer)
        history = [*history, answer]
    wait_for(recorder)

    assert {reply_id: read(root, reply_id) for reply_id in sent} == sent
    folder = store_folder(root)
    assert (folder / store.MESSAGES_FILE).stat().st_size < 1.1 * len(json.dumps(history))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.iterdir()])
    assert folder.is_relative_to(root / ".git")


def test_a_prefill_belongs_to_the_reply_and_a_lone_surrogate_is_replaced(root, recorder):
    reply_id = record(recorder, "Odd \ud800", " it is", user="\ud800", finish="length", prefill="So")
    wait_for(recorder)
    assert read(root, reply_id) == Conversation([said("user", "Odd ?")], None, said("assistant", "So it is"), True)


def test_tools_that_the_model_was_not_shown_are_not_recorded(root, recorder):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    reply_id = record(recorder, "Sum it up", tools=tools, tool_choice="none")
    wait_for(recorder)
    assert read(root, reply_id).tools is None


def test_a_full_disk_fails_no_request_and_leaves_no_text_that_could_not_be_erased(root, recorder, caplog):
    client = client_of(recorder)
    kept = chat(client, "1").json()["id"]
    wait_for(recorder)
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        assert [chat(client, f"lost{number}").status_code for number in range(3)] == [200] * 3
        assert client.post("/v1/feedback", json={"id": kept, "label": True}).status_code >= 500
    assert caplog.text.count("answered, but not recorded") == 1

    chat(client, "2")
    wait_for(recorder)
    assert "3 were lost" in caplog.text and b"lost" not in stored_bytes(root)
    assert [read(root, name).prompt for name in ("reply1", "reply2")] == [[said("user", "1")], [said("user", "2")]]


def test_a_disk_that_hangs_holds_up_no_request_and_takes_bounded_memory(root, recorder, monkeypatch):
    monkeypatch.setattr(recording, "MOST_WAITING_CHARACTERS", 35_000)
    disk = threading.Event()
    recorder._writer.submit(disk.wait)
    ids = [record(recorder, str(number) * 10_000) for number in range(6)]
    disk.set()
    wait_for(recorder)
    assert [bool(read(root, reply_id)) for reply_id in ids] == [True] * 3 + [False] * 3


def test_a_store_of_a_later_release_is_refused(root, recorder):
    with closing(sqlite3.connect(store_folder(root) / store.INDEX_FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(NewerFormatError):
        Recorder(root)


def test_a_run_keeps_the_thumbs_that_it_began_with_until_one_is_erased(root, recorder):
    params = load_settings(root).params
    first = record(recorder, "One", user="ann", thumb=True)
    second = record(recorder, "Two", user="bob", thumb=True)
    assert update_snapshots(root, params)

    asyncio.run(recorder.rate(second, False))
    third = record(recorder, "Three", thumb=True)
    assert not update_snapshots(root, params, new=False)

    erasing.retract_user(root, "ann")
    assert update_snapshots(root, params, new=False)
    assert read_snapshot(root, RATINGS) == [f"good:{second}"] and first != second
    assert update_snapshots(root, params)
    assert read_snapshot(root, RATINGS) == [f"bad:{second}", f"good:{third}"]


def test_a_retraction_erases_one_user_while_the_host_runs(root, recorder, monkeypatch):
    system = said("system", "Shared by all")
    long_secret = "SECRET " * 5000
    erased = record(recorder, [system, said("user", long_secret)], "SECRET too", "ann@example.org", thumb=True)
    other = record(recorder, [system, said("user", "Bob asks")], user="bob", thumb=False)
    nameless = record(recorder, [system, said("user", "Nobody asks")], thumb=False)
    assert b"SECRET" in stored_bytes(root)

    output = rlhf(root, monkeypatch, "feedback", "retract", "--user", "ann@example.org")
    assert "1 recorded replies and 1 thumbs" in output and "No model has learnt" in output
    later = record(recorder, "SECRET again", user="ann@example.org")
    wait_for(recorder)

    for path in root.rglob("*"):
        assert path.is_dir() or not any(word in path.read_bytes() for word in (b"SECRET", b"ann@example"))
    assert read(root, erased) is None and read(root, later) is None
    assert [read(root, reply_id).prompt[0] for reply_id in (other, nameless)] == [system, system]
    assert status(root)["thumbs"] == {"good": 0, "bad": 2}
    with pytest.raises(ApiError, match="No recorded reply"):
        asyncio.run(recorder.rate(erased, True))

    rlhf(root, monkeypatch, "feedback", "retract", "--user", "ann@example.org", "--undo")
    again = record(recorder, [system, said("user", long_secret)], user="ann@example.org", thumb=True)
    assert read(root, again).prompt[1]["content"] == long_secret and read(root, erased) is None


def test_an_interrupted_retraction_counts_at_once_and_is_finished_by_repeating_it(root, recorder):
    reply_id = record(recorder, "SECRET", user="ann", thumb=True)
    with mock.patch.object(store.Conversations, "erase", side_effect=SystemExit), pytest.raises(SystemExit):
        erasing.retract_user(root, "ann")
    assert read(root, reply_id) is None and b"SECRET" in stored_bytes(root)
    assert erasing.retract_user(root, "ann").replies == 1
    assert b"SECRET" not in stored_bytes(root)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--user", "Ann"], "No conversation of the user Ann"),
        (["--user", "ann", "--undo"], "is not retracted"),
        (["--labeller", "ann"], "--user erases"),
        ([], "Give either"),
        (["--user", "ann", "--labeller", "ann"], "Give either"),
    ],
)
def test_a_mistaken_retraction_erases_nothing(root, recorder, monkeypatch, arguments, message):
    reply_id = record(recorder, "Hello", user="ann", thumb=True)
    with pytest.raises(InputError, match=message):
        rlhf(root, monkeypatch, "feedback", "retract", *arguments)
    assert read(root, reply_id)
