"""The README's commands, in a fresh clone. A mirror serves tiny models under the names that they use."""

import json
import re
import sys
from pathlib import Path

import pytest
from model_kit import save_encoder, save_model
from tokenizer_kit import tiny_tokenizer
from workspace_kit import command, leftovers, metrics, write_rows

from rlhf_core.config.files import load_settings
from rlhf_core.stages.table import STAGES

REPOSITORY = Path(__file__).parents[2]
#: `test_workspace.py` installs the wheel, `make test-service` serves, and `test_labelling_page.py` labels.
TESTED_ELSEWHERE = ("make test", "pip install", "rlhf serve", "rlhf label")
#: The defaults are sized for real models.
SMALL = (
    " --set 'ppo={steps: 1, rollout_batch_size: 8, max_new_tokens: 4}' --set 'rollout={prompts: 8, max_new_tokens: 4}'"
)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """With this venv in place of the one that `make install` would take minutes to make."""
    root = tmp_path_factory.mktemp("readme") / "clone"
    command(REPOSITORY, "git", "clone", "--quiet", ".", str(root))
    (root / ".venv").mkdir()
    (root / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (root / ".venv/.installed").touch()
    return root


def run_block(folder, number, environment, more_settings=""):
    block = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[number]
    lines = [line.partition("#")[0].strip() for line in block.splitlines() if not line.startswith(TESTED_ELSEWHERE)]
    script = "\n".join(line + more_settings * line.startswith("rlhf run") for line in lines)
    return command(folder, "bash", "-ec", script, environment=environment)


def test_plain_dvc_trains_the_example_in_a_clone(clone, mirror):
    params = load_settings(clone).params
    save_model(mirror.models / params.model.name)
    save_encoder(mirror.models / params.evaluate.judge.model, ["NEGATIVE", params.evaluate.judge.label])
    assert all(stage in command(clone, "dvc", "dag", "--dot") for stage in ("prepare", "evaluate_dpo"))
    output = run_block(clone, 0, mirror.environment)
    assert all(f"Running stage '{stage}'" in output for stage in STAGES)
    assert metrics(clone, "evaluate_dpo")["judge"] is not None
    assert json.loads(command(clone, "dvc", "status", "--json")) == {}
    assert command(clone, "make", "run", environment=mirror.environment).count("up to date") == len(STAGES)
    changed = {line[3:] for line in command(clone, "git", "status", "--short").splitlines()}
    assert changed == {"dvc.lock", "data/links/hub_commits.yaml", "data/links/targets.yaml"}
    assert not leftovers(clone)


def test_a_workspace_of_ones_own_goes_from_pairs_to_a_chat(mirror, tmp_path):
    save_model(mirror.models / "Qwen/Qwen2.5-1.5B-Instruct", "qwen2", tiny_tokenizer(chat=True))
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": f"{i}?", "chosen": "Yes", "rejected": "No"} for i in range(60)])
    output = run_block(tmp_path, 1, mirror.environment | {"HOME": str(tmp_path)}, SMALL)
    assert " fits. " in output and metrics(tmp_path / "mine", "dpo")["steps"] == 1
