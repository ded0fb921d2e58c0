"""`rlhf data`, as a user runs it."""

import json
import subprocess
import sys

from data_kit import assistant, pairs, user, write
from tokenizer_kit import TURN_END, tiny_tokenizer
from typer.testing import CliRunner

from rlhf_core.config.files import build_settings, write_settings
from rlhf_flows.commands.data import app


def rlhf(folder, *arguments):
    code = "from rlhf_flows.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "data", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    lines = result.stderr.splitlines()
    result.imports = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    result.said = [line for line in lines if not line.startswith("import time:")]
    return result


def test_rows_go_to_standard_output_and_counts_to_standard_error(tmp_path):
    write(tmp_path / "a.csv", [{"prompt": "é\u2028?", "chosen": "a", "rejected": "b"}] * 2)
    result = rlhf(tmp_path, "show", "a.csv", "--kind", "preference")
    row = {"prompt": [user("é\u2028?")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
    assert (result.returncode, [json.loads(line) for line in result.stdout.splitlines()]) == (0, [row, row])
    assert result.said[-1] == "2 rows read, 2 shown."
    assert "typer" in result.imports and not result.imports & {"torch", "transformers"}


def test_bad_input_exits_with_2_and_one_message(tmp_path):
    write(tmp_path / "a.jsonl", [*pairs(1), {"prompt": "q", "chosen": "a", "rejected": None}])
    result = rlhf(tmp_path, "show", "a.jsonl", "--kind", "preference")
    assert (result.returncode, len(result.said)) == (2, 1)
    assert result.said[0].startswith("error: a.jsonl, line 2, field `rejected`: has no value.")


def test_a_mapping_on_the_command_line(tmp_path):
    path = write(tmp_path / "a.csv", "Add,1 2,4,3,(b)\nAdd,2 2,4,4,equal\n")
    columns = ["prompt=task", "prompt=x", "first=a", "second=b", "label=v", "first_wins=(a)", "second_wins=(b)"]
    options = ["--kind=preference", "--header=task,x,a,b,v", *(f"--column={column}" for column in columns)]
    result = CliRunner().invoke(app, ["show", str(path), *options])
    assert json.loads(result.stdout) == {
        "prompt": [user("Add\n\n1 2")],
        "chosen": [assistant("3")],
        "rejected": [assistant("4")],
    }
    assert "1 tie" in result.stderr


def test_a_workspace_gives_the_mapping_the_model_and_the_fingerprints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer(chat=True).save_pretrained(tmp_path / "model")
    write(tmp_path / "own/a.jsonl", [{"talk": [user("a"), assistant("b"), user("c"), assistant("d")]}] * 3)
    source = {"kind": "sft", "path": "own/*.jsonl", "columns": {"messages": "talk"}}
    write_settings(tmp_path, build_settings({"model.name": "model", "data.sources": [source]}))
    result = CliRunner().invoke(app, ["show", "own/a.jsonl", "--kind=sft", "--tokens", "--limit=1"])
    (runs,) = json.loads(result.stdout)["tokens"]
    assert [run["text"] for run in runs if run["trained"]] == [f"b{TURN_END}", f"d{TURN_END}"]
    assert CliRunner().invoke(app, ["pin"]).stdout == "own/*.jsonl is new (sft data).\n"
    assert CliRunner().invoke(app, ["pin"]).stdout == "No source has changed.\n"


def test_tokens_come_with_word_of_the_rows_that_are_too_long(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    write(tmp_path / "a.jsonl", [{"prompt": "short"}, {"prompt": "x" * 40}])
    write_settings(tmp_path, build_settings({"model.name": "model", "data.max_length": 64}))
    result = CliRunner().invoke(app, ["show", "a.jsonl", "--kind=prompts", "--tokens"])
    assert len(result.stdout.splitlines()) == 2
    assert "dropped before training: 1 prompt too long (first: a.jsonl, line 2" in result.stderr
    assert "Raise data.max_prompt_length from 32 to 40" in result.stderr
