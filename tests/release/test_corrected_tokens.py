"""Where this release tokenises an old workspace's data otherwise, it says so, and retrains nothing unasked."""

from model_kit import save_model
from tokenizer_kit import tiny_tokenizer
from workspace_kit import command, metrics, write_rows

from rlhf_core.workspace.graph import input_hashes

MARKED = [
    {"role": "assistant", "content": "Tree.", "loss": False},
    {"role": "user", "content": "Again."},
    {"role": "assistant", "content": "Three."},
]


def test_old_tokens_stay_until_their_own_inputs_change_or_the_user_asks(release, tmp_path):
    root, model = tmp_path / "workspace", save_model(tmp_path / "model", tokenizer=tiny_tokenizer(chat=True))
    release.run(tmp_path, "rlhf", "init", "workspace", "--blank", "--set", f"model.name={model}")
    rows = [{"messages": [{"role": "user", "content": f"Spell {n}."}, *MARKED]} for n in range(20)]
    write_rows(root / "data/raw/sft/rows.jsonl", rows)
    write_rows(root / "data/raw/prompts/rows.jsonl", [{"prompt": f"{n}:"} for n in range(20)])
    release.run(root, "dvc", "repro", "prepare")
    before = input_hashes(root, "sft")

    said = command(root, "rlhf", "upgrade")
    assert "data/prepared/sft stays as an earlier release made it" in said and "prepared/prompts" not in said

    write_rows(root / "data/raw/prompts/more.jsonl", [{"prompt": "One more:"}])
    assert "data/prepared/sft stays" in command(root, "dvc", "repro", "prepare")
    assert input_hashes(root, "sft") == before and metrics(root, "prepare")["prompts"]["read"] == 21
    assert metrics(root, "prepare")["sft"]["prepared_by"] == "0.1.0"

    assert "stays" not in command(root, "dvc", "repro", "--force", "--single-item", "prepare")
    assert input_hashes(root, "sft") != before
