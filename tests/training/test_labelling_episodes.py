"""Pairs of episodes, from their sampling to the reward model that learns from people's choices."""

from environment_kit import make_game
from feedback_kit import label, questions_of
from workspace_kit import metrics

from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_core.workspace.labelling import pair_sampling


def test_episodes_are_sampled_in_pairs_and_their_judgements_are_trained_on(workers, tmp_path, monkeypatch):
    root = make_game(tmp_path / "workspace")
    workers.run(root, "prepare", "sft", "reward")
    monkeypatch.setattr(pair_sampling, "run_job", lambda root: workers.run(root, "ask"))
    for _ in range(2):
        pair_sampling.sample_batch(root, load_settings(root).params, "models/sft", 6)
    asked = list(questions_of(root, every_batch=True).values())
    assert len({each.prompt_key for each in asked}) == 12
    episodes = [each.prompt + answer for each in asked for answer in each.answers]
    assert ["user", "assistant"] * 3 in [[turn["role"] for turn in episode] for episode in episodes]

    assert label(root, "model-one", str) == 12
    update_snapshots(root, update_settings(root, {"reward.from": None, "reward.max_steps": 1}).params)
    workers.run(root, "reward")
    found = metrics(root, "reward")
    assert found["judged_pairs"] + found["judged_held_out_pairs"] == 12
