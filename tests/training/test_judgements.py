"""People's judgements in the reward model, in KTO and at the gate, through the real flow, DVC and git."""

import json

import pytest
import torch
from feedback_kit import counts, label, questions_of
from typer.testing import CliRunner
from workspace_kit import ROUNDS, make_workspace, metrics, weights, write_rows

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.errors import InputError
from rlhf_core.feedback.index import open_index
from rlhf_core.rounds.history import read_outcomes, read_standing
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from rlhf_core.storage.lineage import read_record
from rlhf_core.training.held_out_judgements import prompt_hash
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.git import git, tags
from rlhf_core.workspace.labelling import pair_sampling
from rlhf_flows.cli import build_app

from .test_rounds import assert_same_model

CHECKS = """
  manners:
    cmd: test -e polite || (echo it was rude; exit 3)
    deps: [models/dpo]
  facts:
    cmd: cp verdict.json facts.json
    deps: [models/dpo, verdict.json]
    metrics: [{facts.json: {cache: false}}]
  unrelated:
    cmd: exit 1
    deps: [models/ppo]
"""


@pytest.fixture
def rlhf(monkeypatch):
    def run(root, *arguments):
        monkeypatch.chdir(root)
        return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output

    return run


def likes(letter):
    return lambda text: text.count(letter)


def test_judgements_retrain_the_reward_for_the_next_round_and_a_retraction_undoes_that(line, two_rounds, rlhf, capfd):
    pair_sampling.sample_batch(line, load_settings(line).params, pair_sampling.current_model(line), 40)
    assert len(questions_of(line)) == label(line, "model-one", likes("b")) == 40
    assert counts(line)["reward_agreement"]["share"] < 0.5 and freshness(line)["reward"] == "done"

    (third,) = rlhf_flows.run_rounds(line)["rounds"]
    used = third["judgements"]["model-one"]
    learnt, held_out = (metrics(line, "reward")[name] for name in ("judged_pairs", "judged_held_out_pairs"))
    assert third["parent"] == 2 and used == learnt + held_out and learnt > held_out > 0
    assert f"reward: Learning from {learnt} judged pairs" in capfd.readouterr().out
    # The champion is scored anew, by the model that scores the candidate.
    assert read_record(line / "models/reward")["judgements"] == {"model-one": used}
    assert third["metrics"]["champion"]["reward"] != read_outcomes(line)[1].metrics["reward"]
    assert "model-one" in rlhf(line, "lineage", "dpo") and git(line, "status", "--porcelain") == "?? letters.py"
    assert len(git(line, "show", "round-0003:data/links/judged_pairs").split()) == 2 + used

    said = rlhf(line, "feedback", "retract", "--labeller", "model-one")
    assert all(name in said for name in ("models/dpo", "models/reward", "round-0003")) and "round-0002," not in said
    rlhf_flows.run(line, ["reward"])
    assert_same_model(line / "models/reward", two_rounds / "models/reward")


def test_new_pairs_do_not_change_a_given_sft_model(flows, trained, tmp_path):
    root = make_workspace(tmp_path / "workspace", ROUNDS | {"sft.from": str(trained / "models/sft")})
    rlhf_flows.run_rounds(root)
    write_rows(
        root / "data/raw/preference/new.jsonl",
        [{"prompt": f"n{i}", "chosen": " a", "rejected": " b"} for i in range(9)],
    )
    (second,) = rlhf_flows.run_rounds(root)["rounds"]
    assert (second["number"], second["parent"]) == (2, 1)
    assert read_record(root / "models/reward") != read_record(trained / "models/reward")


def test_a_given_reward_model_is_tuned_on_the_judgements_alone(workers, root, trained, rlhf):
    write_rows(root / "new.jsonl", [{"prompt": f"{i}:", "chosen": " bbbbb", "rejected": " aaaaa"} for i in range(99)])
    update_settings(root, {"reward": {"from": str(trained / "models/reward"), "epochs": 4}})
    prompts = ([{"role": "user", "content": f"held {n}:"}] for n in range(999))
    held_out = min(prompts, key=prompt_hash)
    write_rows(root / "one.jsonl", [{"prompt": held_out, "chosen": " bbbbb", "rejected": " aaaaa"}])
    rlhf(root, "feedback", "add", "one.jsonl")
    workers.run(root, "reward")
    assert metrics(root, "reward")["steps"] == 0 and len(read_snapshot(root, JUDGED_PAIRS)) == 1
    update_settings(root, {"rounds.refresh_reward": False})
    assert "rounds.refresh_reward is false" in rlhf(root, "feedback", "add", "new.jsonl")
    assert len(read_snapshot(root, JUDGED_PAIRS)) == 1
    update_settings(root, {"rounds.refresh_reward": True})
    rlhf(root, "feedback", "add", "new.jsonl")
    workers.run(root, "reward")
    assert metrics(root, "reward")["judged_accuracy"] == 1


def test_kto_learns_from_ratings_alone(workers, root, rlhf):
    update_settings(root, {"dpo": {"loss": "kto", "only_ratings": True, "pairs": "data/prepared/preference"}})
    with pytest.raises(InputError, match="nothing to learn from"):
        workers.run(root, "dpo")
    rated = [(" bbbab", True), (" aabaa", False)]
    write_rows(
        root / "new.jsonl", [{"prompt": f"{i}:", "completion": x, "label": y} for i in range(40) for x, y in rated]
    )
    rlhf(root, "feedback", "add", "new.jsonl", "--labeller", "model-one")
    workers.run(root, "dpo", "evaluate_dpo")
    found = metrics(root, "evaluate_dpo")
    assert found["judge"] < found["baseline"]["judge"] - 0.1
    assert read_record(root / "models/dpo")["judgements"] == {"model-one": 80}


def test_the_users_own_stages_are_checks_of_the_gate(line):
    with (line / "dvc.yaml").open("a") as graph:
        graph.write(CHECKS)
    (line / "verdict.json").write_text('{"passed": false}')
    (outcome,) = rlhf_flows.run_rounds(line)["rounds"]
    failed = {check["name"]: check["finding"] for check in outcome["checks"] if not check["passed"]}
    assert failed.keys() == {"manners", "facts"} and "exited with 3: it was rude" in failed["manners"]
    (line / "polite").touch()
    (line / "verdict.json").write_text('{"passed": true}')
    (outcome,) = rlhf_flows.run_rounds(line)["rounds"]
    assert outcome["promoted"] and {"manners", "facts"} < {check["name"] for check in outcome["checks"]}


@pytest.mark.parametrize(("letter", "is_promoted"), [("a", True), ("b", False)])
def test_a_round_waits_for_people_and_goes_by_their_verdict(line, rlhf, letter, is_promoted):
    result = rlhf_flows.run_rounds(line, 2, settings={"rounds.gate.people": 6})
    assert result["rounds"] == [] and "0 of the 6 pairs" in result["waiting"] and len(tags(line)) == 2
    assert result["waiting"] == json.loads(rlhf(line, "status", "--json"))["rounds"]["waiting"]
    candidate = weights(line / "models/dpo")
    label(line, "model-one", likes(letter))
    (outcome,) = rlhf_flows.run_rounds(line)["rounds"]
    assert outcome["promoted"] == is_promoted and not outcome["judgements"] and not questions_of(line)
    assert any("people prefer the candidate in only" in text for text in outcome["warnings"]) != is_promoted
    torch.testing.assert_close(weights(line / "models/dpo"), candidate, atol=0, rtol=0)


def test_a_ppo_model_is_put_to_the_gate(line):
    settings = {"rounds.candidate": "ppo", "ppo": {"start": "champion", "algorithm": "grpo", "steps": 4}}
    (outcome,) = rlhf_flows.run_rounds(line, settings=settings)["rounds"]
    assert (outcome["candidate"], outcome["promoted"], read_standing(line).champion) == ("ppo", True, 3)
    assert outcome["metrics"]["reward"] > outcome["metrics"]["champion"]["reward"]
    assert_same_model(line / "models/champion", line / "models/ppo")


def test_ppo_rounds_begin_with_no_champion_and_a_rejected_candidate_is_trained_anew(flows, root):
    rounds = {"candidate": "ppo", "gate.min_gain": 99}
    settings = {"rounds": rounds, "ppo": {"start": "champion", "algorithm": "grpo", "steps": 1}}
    rlhf_flows.run_rounds(root, 2, settings=settings)
    first, second = read_outcomes(root)
    assert not first.promoted and first.metrics["baseline"] and first.model != second.model


def test_each_gate_takes_the_held_out_prompts_that_were_used_least(two_rounds):
    first, second = (set((two_rounds / f"rounds/round-000{n}/held_out.txt").read_text().split()) for n in (1, 2))
    held_out = json.loads((two_rounds / "data/prepared/prompts/manifest.json").read_text())["held_out"]
    assert len(first) == len(second) == 64 and len(first | second) == held_out > 64
    one, two = (" ".join(outcome.warnings) for outcome in read_outcomes(two_rounds))
    assert "earlier round" not in one and f"{len(first & second)} of the gate's 64 held-out prompts" in two


def test_nothing_learns_from_judgements_of_prompts_that_a_named_split_holds_out(workers, root, tmp_path, rlhf):
    (root / "split").mkdir()
    write_rows(root / "split/train.jsonl", [{"prompt": f"seen {n}:"} for n in range(40)])
    write_rows(root / "split/test.jsonl", [{"prompt": f"unseen {n}:"} for n in range(40)])
    prompts = [f"{word} {n}:" for word in ("seen", "unseen") for n in range(40)]
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": each, "chosen": " aa", "rejected": " bb"} for each in prompts])
    rlhf(root, "feedback", "add", str(tmp_path / "pairs.jsonl"), "--labeller", "model-one")
    sources = [{"kind": "prompts", "path": "split", "held_out_split": "test"}]
    workers.run(root, "prepare", "reward", settings={"data.sources": sources, "reward.max_steps": 1})
    share = load_settings(root).params.data.held_out
    with open_index(root) as index:
        pinned = [each.prompt for each in index.read(read_snapshot(root, JUDGED_PAIRS))]
    trained = [prompt[0]["content"] for prompt in pinned if prompt_hash(prompt) / 2**64 >= share]
    assert len(trained) == metrics(root, "reward")["judged_pairs"] > 30
    assert not any("unseen" in prompt for prompt in trained)
