"""Keys in URLs, YAML that expands, settings that a run refuses, and control characters."""

import json
import sys
import time

import colorama
import pytest

from rlhf_core.config.files import build_settings, load_settings, parse_assignments, update_settings, write_settings
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.errors import DoesNotFitError, InputError, RunError
from rlhf_core.runtime import signals
from rlhf_core.storage.journal import Journal
from rlhf_flows import api, cli
from rlhf_flows.setting_overrides import changed_settings
from rlhf_flows.terminal import Screen, guard_terminal

KEY = "made0up0value"
URL = f"http://127.0.0.1:9/score?model=x&api_key={KEY}"
LAUGHS = "{a: &a0 [x], " + ", ".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "}"
CONTROL = "\x1b]0;title\x07\x9b2J\x7f\u202e"


@pytest.fixture
def root(tmp_path):
    write_settings(tmp_path, build_settings())
    return tmp_path


@pytest.fixture
def rlhf(root, monkeypatch, capsys):
    """Runs the command in this process, and returns its standard output and standard error."""

    def run(*arguments):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.chdir(root)
            patch.setattr(sys, "argv", ["rlhf", *arguments])
            patch.setattr(signals, "listen", lambda: None)
            patch.setattr(cli, "prepare_environment", lambda: None)
            for stream in ("stdout", "stderr"):
                patch.setattr(sys, stream, getattr(sys, stream))
            cli.main()
        return capsys.readouterr()

    return run


def texts(root):
    return [(root / name).read_text() for name in ("params.yaml", "cluster.yaml")]


@pytest.mark.parametrize(
    "url",
    [
        *(f"https://{user}@host/a" for user in (KEY, f"me:{KEY}", f"me:a/{KEY}")),
        *(f"https://host/a?b=1&{name}={KEY}" for name in ("key", "apiKey", "APIKEY", "api%5Fkey", "access_token")),
        *(f"s3://host/a?{name}={KEY}" for name in ("X-Amz-Signature", "sig", "client_secret", "Password", "auth")),
        f"https://host/a#token={KEY}",
        f"https://host/a?next=https://me:{KEY}@other",
    ],
)
def test_a_key_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match=r"reward\.from: a URL may hold no credentials") as refusal:
        build_settings({"reward.from": url})
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://host:8000/a@b?model=x&max_tokens=5&keyword=k&author=me",
        "hf://datasets/org/name@main",
        "ssh://git@host/a",
    ],
)
def test_a_url_without_a_key_is_kept(url):
    assert build_settings({"reward.from": url}).params.reward.from_ == url


@pytest.mark.parametrize(
    "changes",
    [
        {"store": URL},
        {"scoring.extra": [{"source": URL}]},
        {"data.sources": [{"kind": "sft", "path": URL}]},
        {"model.template_args": {"a": [URL]}},
        {"seed": URL},
        {"sft": URL},
        {URL: 1},
    ],
    ids=lambda changes: next(iter(changes))[:19],
)
def test_no_setting_takes_a_key(root, changes):
    before = texts(root)
    for attempt in (lambda: update_settings(root, changes), lambda: api.init(root / "new", settings=changes)):
        with pytest.raises(InputError) as refusal:
            attempt()
        assert KEY not in str(refusal.value)
    assert texts(root) == before and not (root / "new").exists()


@pytest.mark.parametrize("text", [f"reward: {{from: '{URL}'}}", f"seed: '{URL}'\nseed: 1"])
def test_a_key_in_a_file_is_refused_and_not_repeated(root, text):
    (root / "params.yaml").write_text(text)
    with pytest.raises(InputError, match=r"params\.yaml") as refusal:
        load_settings(root)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["data", "show", URL, "--kind=sft"], "no credentials"), (["init", "a", "--set", f"store=[{URL}"], "not a YAML")],
)
def test_a_command_does_not_repeat_a_key(rlhf, arguments, cause):
    said = rlhf(*arguments).err
    assert cause in said and KEY not in said


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (LAUGHS, "100,000 values and characters"),
        ("[" * 100, "64 levels"),
        ("&self [*self]", "64 levels"),
        ("[&a0 [], " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(70)) + "]", "64 levels"),
    ],
    ids=["repeated", "deep", "circular", "deep through aliases"],
)
def test_yaml_beyond_the_limits_is_refused(tmp_path, value, cause):
    (tmp_path / "a.yaml").write_text(f"seed: {value}")
    with pytest.raises(InputError, match=f"a.yaml, line 1: .*{cause}"):
        read_yaml(tmp_path / "a.yaml")
    with pytest.raises(InputError, match=f"--set seed: .*{cause}"):
        parse_assignments([f"seed={value}"])


def test_status_refuses_such_yaml_before_dvc_reads_it(rlhf, root):
    (root / "data").mkdir()
    (root / "data/round.yaml").touch()
    (root / "dvc.yaml").write_text(f"vars: {LAUGHS}")
    assert "dvc.yaml, line 1: its aliases repeat" in rlhf("status").err


def test_a_key_too_deep_to_read_back_is_not_written(root):
    with pytest.raises(InputError, match="64 levels"):
        update_settings(root, {"model.template_args" + ".a" * 63: 1})
    update_settings(root, {"model.template_args" + ".a" * 62: 1})
    assert load_settings(root).params.model.template_args


def test_ordinary_aliases_are_read(root):
    (root / "params.yaml").write_text("sft: &shared {epochs: 3}\ndpo: {<<: *shared, beta: 0.5}")
    assert load_settings(root).params.dpo.epochs == 3


CHANGES = {"sft.epochs": 7, "data.max_length": 99, "ppo.steps": 5, "max_restarts": 9}
FINISHED, STEP = {"kind": "end", "outcome": "finished"}, {"kind": "step"}


@pytest.mark.parametrize(
    ("error", "events", "kept"),
    [
        (InputError, {}, []),
        (DoesNotFitError, {"prepare": FINISHED}, []),
        (InputError, {"sft": FINISHED | {"time": 0}}, []),
        (DoesNotFitError, {"sft": FINISHED}, [7, 99]),
        (InputError, {"ppo": STEP}, [7, 99, 5, 9]),
        (RunError, {}, [7, 99, 5, 9]),
    ],
)
def test_a_refused_run_keeps_only_the_changes_that_training_used(root, capsys, error, events, kept):
    before = texts(root)
    with pytest.raises(error), changed_settings(root, CHANGES):
        assert load_settings(root).params.ppo.steps == 5
        for stage, event in events.items():
            Journal(root, stage).begin()
            Journal(root, stage).append({"time": time.time()} | event)
        raise error("No.")
    now = load_settings(root)
    values = [now.params.sft.epochs, now.params.data.max_length, now.params.ppo.steps, now.cluster.max_restarts]
    assert [value for value in values if value in CHANGES.values()] == kept
    assert kept or texts(root) == before
    assert ("ppo.steps" in capsys.readouterr().out) == (5 not in kept)


def test_a_refused_run_leaves_what_the_user_edited_meanwhile(root):
    with pytest.raises(InputError), changed_settings(root, {"seed": 5}):
        update_settings(root, {"sft.epochs": 7})
        raise InputError("No.")
    assert load_settings(root).params.sft.epochs == 7


def test_control_characters_do_not_reach_the_terminal(rlhf, root):
    (root / f"{CONTROL}.jsonl").write_text(json.dumps({"prompt": CONTROL, CONTROL: 1}))
    shown = rlhf("data", "show", f"{CONTROL}.jsonl", "--kind=prompts")
    assert json.loads(shown.out)["prompt"][0]["content"] == CONTROL
    for said in (*shown, rlhf("import", CONTROL).err, rlhf(f"--{CONTROL}").err):
        assert "title" in said and not set(said) & set("\x1b\x07\x9b\x7f\u202e")


def test_a_screen_has_colours_while_its_text_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with (tmp_path / "screen").open("w+") as file, monkeypatch.context() as patch:
        for stream in ("stdout", "stderr"):
            patch.setattr(sys, stream, file)
        guard_terminal()
        sys.stdout = colorama.AnsiToWin32(sys.stdout).stream  # as DVC wraps it
        Screen().print(CONTROL, style="bold")
    shown = (tmp_path / "screen").read_text()
    assert "\x1b[1m" in shown and "\\u001b]0;title" in shown and not set(shown) & set("\x07\x9b\x7f\u202e")
