"""An earlier release did not track the modules that reward functions import."""

import json

from workspace_kit import command

from rlhf_core.config.files import update_settings
from rlhf_core.workspace.graph import freshness


def not_done(root):
    return {stage for stage, state in freshness(root).items() if state != "done"}


def test_the_upgrade_adopts_imported_modules_with_nothing_retrained_and_then_sees_their_edits(root, release):
    for name in ("first", "second", "third"):
        (root / f"{name}.py").write_text(f"from {name}_kit import share_of_a as reward\n")
        (root / f"{name}_kit.py").write_text("from letters import share_of_a\n")
    extra = json.dumps([{"source": "second.py:reward"}])
    changes = ["reward.from=first.py:reward", f"scoring.extra={extra}", "evaluate.judge.model=third.py:reward"]
    release.run(root, "rlhf", "run", "rollout", *(f"--set={change}" for change in changes))
    release.interrupt(root, "ppo", "ppo.steps=24")
    update_settings(root, {"checkpoint_every_steps": None})
    assert "until you run `rlhf upgrade`" in command(root, "dvc", "repro", "--single-item", "evaluate_dpo")
    before = not_done(root)
    assert before.isdisjoint({"reward", "rollout", "evaluate_dpo"})

    assert "adopted.json" in command(root, "rlhf", "upgrade") and not_done(root) == before
    command(root, "rlhf", "clean")
    assert "Resuming after step" in command(root, "dvc", "repro", "--single-item", "ppo")
    for name, stage in (("third", "evaluate_dpo"), ("second", "ppo"), ("first", "reward")):
        assert stage not in not_done(root)
        (root / f"{name}_kit.py").write_text("from letters import wanted_letter as share_of_a\n")
        assert stage in not_done(root)
