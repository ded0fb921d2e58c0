"""A result that an earlier release got wrong is made anew, and the upgrade says which."""

import json
import shutil

import pytest
from model_kit import save_model
from tokenizer_kit import tiny_tokenizer
from workspace_kit import command, write_rows

from rlhf_core.config.documents import assign
from rlhf_core.config.files import update_settings
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.workspace.upgrade import upgrade

from .conftest import FIRST, not_done

BEYOND_TEN = """
def reward(completions):
    return [15 * text.count("b") - 45 for text in completions]
"""
MARKED = [
    {"role": "assistant", "content": "Tree.", "loss": False},
    {"role": "user", "content": "Again."},
    {"role": "assistant", "content": "Three."},
]


def trained_tokens(root):
    return PreparedSplit(root / "data/prepared/sft", "train").take([0])[0].group.trained_tokens


def as_if_run_with(root, stage, changes):
    """Change settings in `params.yaml` and in the record of a stage's run alike."""
    update_settings(root, changes)
    lock = read_yaml(root / "dvc.lock")
    for key, value in changes.items():
        assign(lock["stages"][stage]["params"]["params.yaml"], key, value)
    lock["stages"].pop("size", None)
    write_yaml(root / "dvc.lock", lock)


@pytest.mark.parametrize("commit", [FIRST])
def test_wrong_tokens_are_replaced_and_what_learnt_from_them_is_trained_again(release, tmp_path):
    root, model = tmp_path / "workspace", save_model(tmp_path / "model", tokenizer=tiny_tokenizer(chat=True))
    release.run(tmp_path, "rlhf", "init", "workspace", "--blank", "--set", f"model.name={model}")
    rows = [{"messages": [{"role": "user", "content": f"Spell {n}."}, *MARKED]} for n in range(20)]
    write_rows(root / "data/raw/sft/rows.jsonl", rows)
    write_rows(root / "data/raw/prompts/rows.jsonl", [{"prompt": f"{n}:"} for n in range(20)])
    release.run(root, "dvc", "repro", "sft")
    before, tokens = json.loads((root / "models/sft/rlhf.json").read_text()), trained_tokens(root)

    said = command(root, "rlhf", "upgrade")
    assert "corrects the tokens or the split of the sft data" in said and "will run again too: sft." in said
    assert trained_tokens(root) == len("Three.") + 1 < tokens
    assert command(root, "dvc", "repro", "sft").count("Running stage") == 2
    after = json.loads((root / "models/sft/rlhf.json").read_text())
    assert after["inputs"]["data/prepared/sft"] != before["inputs"]["data/prepared/sft"]
    assert trained_tokens(root) == len("Three.") + 1


def test_a_run_whose_rewards_were_clipped_is_stale_unless_the_user_meant_that(root, release):
    (root / "lengths.py").write_text(BEYOND_TEN)
    update_settings(root, {"reward.from": "lengths.py:reward", "ppo.algorithm": "grpo", "ppo.steps": 1})
    release.run(root, "dvc", "repro", "ppo")
    before = not_done(root)
    said = " ".join(upgrade(root))
    assert "ppo will run again: its rewards were clipped at 10" in said and "again too: evaluate_ppo." in said
    assert not_done(root) - before == {"ppo"}
    update_settings(root, {"ppo.reward_clip": 10.0})
    assert "ppo" not in not_done(root)


@pytest.mark.parametrize(
    ("changes", "stale", "reason"),
    [
        ({"ppo.algorithm": "dr_grpo", "ppo.kl_coef": 5}, {"ppo"}, "it ignored ppo.kl_coef"),
        ({"ppo.algorithm": "dr_grpo", "ppo.lam": 0.5, "ppo.kl_horizon": 7}, set(), "nothing runs again"),
        ({"ppo.validate_every": 2, "ppo.validation_prompts": 2}, set(), "nothing runs again"),
        ({"ppo.validate_every": 2}, {"evaluate_ppo", "evaluate_dpo"}, "may include those of validation"),
        ({"ppo.validate_every": 2, "ppo.validation_prompts": 2, "ppo.keep": "best"}, {"ppo"}, "did not consider"),
        ({"ppo.lora.rank": 2}, set(), "nothing runs again"),  # in fp32
    ],
)
def test_only_the_runs_that_a_fault_has_touched_become_stale(root, changes, stale, reason):
    as_if_run_with(root, "ppo", changes)
    for stage in ("evaluate_ppo", "evaluate_dpo"):
        as_if_run_with(root, stage, {"evaluate.prompts": 50})  # of about 70 that are held out
    assert reason in " ".join(upgrade(root))
    assert not_done(root) == {"size", *stale}
    if stale == {"ppo"}:
        command(root, "dvc", "commit", "--force", "ppo")
        assert not_done(root) == {"size"}


def test_a_clone_reads_the_evidence_on_the_remote(root, tmp_path):
    curves = json.loads((root / "plots/ppo.json").read_text())
    (root / "plots/ppo.json").write_text(json.dumps([row | {"reward": 25.0} for row in curves]))
    command(root, "dvc", "commit", "--force", "ppo")
    command(root, "dvc", "remote", "add", "--default", "storage", str(tmp_path / "remote"))
    command(root, "dvc", "push")
    for folder in (".dvc/cache", "plots", "models"):
        shutil.rmtree(root / folder)
    assert "its rewards were clipped" in " ".join(upgrade(root))


def test_data_that_cannot_be_checked_stays_and_is_prepared_again(root):
    as_if_run_with(root, "prepare", {"model.chat_template": "lost.jinja"})
    assert "cannot be checked now" in " ".join(upgrade(root))
    assert "prepare" in not_done(root) and trained_tokens(root)
