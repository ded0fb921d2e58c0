"""Named runs, the names of their models, and RL that starts from another model."""

import json

import pytest
import torch
from model_kit import save_model
from tokenizer_kit import tiny_tokenizer
from workspace_kit import curve, metrics, weights

import rlhf_flows
from rlhf_core.config.files import build_settings, update_settings
from rlhf_core.errors import InputError
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stage_inputs.start_model import check_start
from rlhf_core.storage.lineage import read_record, record_id
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.dvc.repository import freshness, open_repository
from rlhf_core.workspace.experiments.reading import read_curve, read_evaluation_samples, read_experiment
from rlhf_core.workspace.git import git
from rlhf_core.workspace.inputs.start_link import link_start
from rlhf_core.workspace.model_names import open_model
from rlhf_flows.provenance import Usage, model_card, read_lineage

SHORT = {"ppo.algorithm": "grpo", "ppo.steps": 2, "evaluate.prompts": 8, "reward.from": "letters.py:share_of_a"}


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def test_an_experiment_outlives_later_runs_and_starts_a_second_stage(flows, root):
    head = git(root, "rev-parse", "HEAD")
    results = rlhf_flows.run(root, ["evaluate_ppo"], settings=SHORT, name="first")
    first_weights = weights(root / "models/ppo")
    first_id = record_id(root / "models/ppo")
    first_rewards = curve(root, "ppo", "reward")
    assert git(root, "rev-parse", "HEAD") == head and not git(root, "diff", "--cached", "--name-only")
    assert "def share_of_a" in git(root, "show", f"{read_experiment(root, 'first').commit}:letters.py")
    with pytest.raises(InputError, match="already an experiment first"):
        rlhf_flows.run(root, ["ppo"], name="first")

    second = {"ppo.start": "first", "ppo.learning_rate": 0, "ppo.steps": 1}
    rlhf_flows.run(root, ["evaluate_ppo"], settings=second)
    assert_same(weights(root / "models/ppo"), first_weights)
    assert read_record(root / "models/ppo")["parents"]["models/first"] == first_id
    evaluation = metrics(root, "evaluate_ppo")
    assert evaluation["baseline_id"] == first_id and evaluation["win_rate"] == 0.5
    assert freshness(root)["ppo"] == "done"

    clean(root, on_remote=False)
    (listed,) = rlhf_flows.experiments(root)
    assert (listed["name"], listed["settings"]["ppo.steps"], listed["metrics"]) == ("first", 2, results)
    experiment = read_experiment(root, "first")
    assert [row["reward"] for row in read_curve(root, experiment, "ppo")] == first_rewards
    assert len({row["group"] for row in read_evaluation_samples(root, experiment, "evaluate_ppo")}) == 8

    with open_model(root, "first") as model:
        assert_same(weights(model.folder), first_weights)
        assert model.metrics == results["evaluate_ppo"]
        assert (model.folder / "model.safetensors").stat().st_nlink > 1
    with open_model(root, "first:sft") as model:
        assert record_id(model.folder) == record_id(root / "models/sft")
    with pytest.raises(InputError, match="It has sft, ppo"), open_model(root, "first:reward"):
        pass

    # DVC applies it, and then complains of the outputs of the stages that have never run.
    with pytest.raises(InputError, match="models/dpo"), open_repository(root) as repository:
        repository.experiments.apply("first")
    assert record_id(root / "models/ppo") == first_id and freshness(root)["evaluate_ppo"] == "done"

    rlhf_flows.remove_experiments(root, ["first"])
    with pytest.raises(InputError, match="there is no model first"):
        rlhf_flows.run(root, ["ppo"], settings={"ppo.start": "first"})
    assert not (root / "models/first").is_symlink()


def test_rl_starts_from_a_folder_with_the_same_tokenizer(flows, workers, root, tmp_path):
    folder = save_model(tmp_path / "other", num_hidden_layers=1)
    settings = SHORT | {"ppo.start": str(folder), "ppo.learning_rate": 0, "ppo.steps": 1}
    results = rlhf_flows.run(root, ["evaluate_ppo"], settings=settings)
    assert_same(weights(root / "models/ppo"), weights(folder))
    assert results["evaluate_ppo"]["win_rate"] == 0.5 and freshness(root)["ppo"] == "done"
    card = model_card(read_lineage(root / "models/ppo"), results["evaluate_ppo"], Usage("transformers", ""))
    assert f"Its start, {folder}" in card

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    assert freshness(root)["ppo"] == "stale"

    tokenizer = tiny_tokenizer().train_new_from_iterator(["zzzz yyyy"] * 9, 270)
    tokenizer.eos_token = "z"
    save_model(root / "foreign", tokenizer=tokenizer)
    link_start(root, update_settings(root, {"ppo.start": "foreign"}).params)
    with pytest.raises(InputError, match="another tokenizer"):
        workers.run(root, "ppo")
    assert sorted(path.name for path in (root / "models").iterdir()) == ["foreign", "ppo", "reward", "sft"]
    with pytest.raises(InputError, match="the pipeline writes to models/ppo"):
        link_start(root, update_settings(root, {"ppo.start": "models/ppo"}).params)


def test_a_start_that_episodes_or_a_round_could_not_use_is_refused(root, monkeypatch):
    folder = save_model(root / "models/other", num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")

    def check(**ppo):
        check_start(root, build_settings({"ppo": {"start": "other", **ppo}}).params, root / "models/sft", print)

    check()
    with pytest.raises(InputError, match="episodes need the SFT model's chat template"):
        check(environment="games.py:Down")
    monkeypatch.setattr(ModelLocations, "is_ppo_round", True)
    with pytest.raises(InputError, match=r"differs in .*num_hidden_layers"):
        check()
