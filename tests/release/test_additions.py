"""What the next release will do: add a setting, a stage, and a setting that `dvc.yaml` names."""

from dataclasses import replace

import pytest
from pydantic import create_model

from rlhf_core.config import files, later_settings
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.config.params import FORMAT, Params, Rounds, Sft
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.errors import InputError
from rlhf_core.stages.inputs import essential_inputs
from rlhf_core.stages.table import STAGES, StageDef
from rlhf_core.workspace import upgrade as upgrading
from rlhf_core.workspace.graph import freshness, input_hashes
from rlhf_core.workspace.rounds import settings_digest


@pytest.fixture
def next_release(monkeypatch):
    def install():
        sft = create_model("Sft", __base__=Sft, packing=(bool, False))
        rounds = create_model("Rounds", __base__=Rounds, refresh=(bool, False))
        params = create_model("Params", __base__=Params, sft=(sft, sft()), rounds=(rounds, rounds()))
        monkeypatch.setattr(files, "Params", params)
        for key in ("sft.packing", "rounds.refresh"):
            monkeypatch.setitem(later_settings.LATER_DEFAULTS, key, False)
        for module in (files, upgrading):
            monkeypatch.setattr(module, "FORMAT", FORMAT + 1)
        reward = replace(
            STAGES["reward"], params=[*STAGES["reward"].params, "rounds.refresh"], added=["rounds.refresh"]
        )
        monkeypatch.setitem(STAGES, "reward", reward)
        audit = StageDef("audit", "audit", ["models/dpo"], ["seed"], ["samples/audit.jsonl"], since=FORMAT + 1)
        monkeypatch.setitem(STAGES, "audit", audit)

    return install


def not_done(root):
    return {stage: state for stage, state in freshness(root).items() if state != "done"}


def test_new_settings_and_a_new_stage_outdate_nothing_until_they_are_used(root, next_release):
    def digests():
        inputs = [essential_inputs(stage, input_hashes(root, stage)) for stage in ("sft", "reward", "ppo", "dpo")]
        return inputs, settings_digest(load_settings(root).params)

    def run_with(changes):
        update_settings(root, changes)
        upgrading.upgrade(root)
        return not_done(root)

    before = digests()
    next_release()
    for changes in ({}, {"sft.packing": False}):
        assert run_with(changes) == {"audit": "pending"} and digests() == before
    params = read_yaml(root / "params.yaml")
    del params["sft"]["packing"]
    write_yaml(root / "params.yaml", params)
    assert run_with({}) == {"audit": "pending"}
    assert set(run_with({"sft.packing": True, "rounds.refresh": True})) == {"sft", "reward", "audit"}
    assert digests() != before


def test_a_stage_that_the_user_removed_stays_out_and_one_of_theirs_is_never_replaced(root, next_release):
    graph = read_yaml(root / "dvc.yaml")
    del graph["stages"]["ppo"], graph["stages"]["evaluate_ppo"]
    write_yaml(root / "dvc.yaml", graph)
    upgrading.upgrade(root)
    assert "ppo" not in freshness(root) and not not_done(root)
    (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text().replace("  size:", "  audit:"))
    next_release()
    with pytest.raises(InputError, match="a stage audit of its own"):
        upgrading.upgrade(root)


def test_a_stage_that_shares_a_list_with_ours_gains_no_dependency(root):
    graph = read_yaml(root / "dvc.yaml")
    shared = graph["stages"]["ppo"]["deps"]
    shared.yaml_set_anchor("inputs")
    graph["stages"]["mine"] = {"cmd": "true", "deps": shared}
    write_yaml(root / "dvc.yaml", graph)
    upgrading.upgrade(root)
    stages = read_yaml(root / "dvc.yaml")["stages"]
    assert stages["mine"]["deps"] == shared and stages["ppo"]["deps"] == STAGES["ppo"].deps
