"""A round of DPO or KTO on pairs of an agent's episodes, which branch."""

import numpy as np
import pytest
from agent_kit import QUICK_PYTHON, make_agent_game
from transformers import AutoModelForCausalLM
from tree_kit import tree_log_probs
from workspace_kit import curve

from rlhf_core.config.params import ROLLOUT_PAIRS
from rlhf_core.datasets.prepared import PreparedSplit


def test_dpo_and_kto_learn_from_every_branch_of_stored_episodes(workers, tmp_path):
    task = {"prompts": "data/raw/prompts", "agent": [*QUICK_PYTHON, "agent.py"], "max_new_tokens": 200}
    rollout = {"rollout.prompts": 4, "rollout.samples_per_prompt": 3}
    root = make_agent_game(tmp_path / "game", {"tasks": {"agent": task}, "ppo.agent": None, **rollout})
    workers.run(root, "prepare", "sft", "reward", "rollout")
    stored = PreparedSplit(root / ROLLOUT_PAIRS, "train")
    pairs = [row.group for row in stored.take(range(len(stored)))]
    assert pairs and all(len(branches) >= 3 for pair in pairs for branches in pair.branches)

    def margins(folder):
        model = AutoModelForCausalLM.from_pretrained(root / folder).requires_grad_(False)
        sums = np.array([[tree_log_probs(model, [pair.only(side)]).sum() for side in (0, 1)] for pair in pairs])
        return sums[:, 0] - sums[:, 1]

    before = margins("models/sft")
    for loss, first_loss in (("dpo", np.log(2)), ("kto", 0.5)):
        workers.run(root, "dpo", settings={"dpo.loss": loss, "dpo.epochs": 4, "dpo.batch_size": 8})
        assert curve(root, "dpo", "loss")[0] == pytest.approx(first_loss, abs=1e-4)
        assert margins("models/dpo").mean() > before.mean()
