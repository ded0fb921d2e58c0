"""The real `rlhf generate`, outside a workspace."""

import json

from model_kit import save_model
from workspace_kit import LETTERS, command


def test_generate_answers_a_table_and_leaves_only_its_output(tmp_path):
    save_model(tmp_path / "model")
    (tmp_path / "letters.py").write_text(LETTERS)
    (tmp_path / "in.csv").write_text("ask,wanted\n1:,a\n2:,b\n")
    options = ["--samples", "2", "--max-new-tokens", "4", "--reward", "letters.py:wanted_letter"]
    options += ["--column", "prompt=ask", "--set", "roles.sampler.engine=builtin"]

    printed = command(tmp_path, "rlhf", "generate", "model", "in.csv", "-o", "out.jsonl", *options)
    assert "Wrote 2 rows with 4 answers to out.jsonl." in printed
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [(row["ask"], row["prompt"], len(row["responses"])) for row in rows] == [("1:", "1:", 2), ("2:", "2:", 2)]
    assert all(row["scores"] == [text.count(row["wanted"]) for text in row["responses"]] for row in rows)
    assert not (tmp_path / ".rlhf").exists()
