"""Workspaces with evaluations, rounds and judgements, written as stored files without any training."""

import json

import numpy as np

from rlhf_core.config.files import load_settings
from rlhf_core.feedback.events import Judgement
from rlhf_core.feedback.log import write_all
from rlhf_core.rounds import history
from rlhf_core.rounds.evaluations import with_gains_and_ids
from rlhf_core.rounds.gate import run_gate_checks
from rlhf_core.storage.lineage import record_id
from rlhf_core.workspace.rounds.steps import inputs_digest

PROMPTS = 40
KEYS = ("baseline", "champion", "policy")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def record(root, model, stage=None, **details):
    """Write a model's record, and return its id."""
    values = {"format": 1, "stage": stage or model, "settings": {}, **details}
    write(root / "models" / model / "rlhf.json", json.dumps(values))
    return record_id(root / "models" / model)


def answer(key, number, level, text):
    """Prompts differ by much more than the models do, so only a paired interval is narrow. The mean is `level`."""
    reward = level + (3 + 0.05 * KEYS.index(key)) * (-1) ** number
    figures = {"reward": reward, "judge": None, "kl": 2.0 * KEYS.index(key), "length": 10, "repetition": 0.0}
    return {"text": text or f"answer {number}", "finished": True, **figures}


def means(rows, key):
    figures = {name: float(np.mean([row[key][name] for row in rows])) for name in ("reward", "kl", "length")}
    wins = np.mean([(np.sign(row[key]["reward"] - row["baseline"]["reward"]) + 1) / 2 for row in rows])
    return {**figures, "judge": None, "win_rate": float(wins), "unscored": 0}


def evaluate(root, stage, levels, reward="first", topic="Question", text=None, is_bare=False, **about):
    """Store an evaluation in which each model has the mean reward in `levels`. A bare one has no gains or ids."""
    rows = [
        {"group": n, "prompt": f"{topic} {n}", **{key: answer(key, n, level, text) for key, level in levels.items()}}
        for n in range(PROMPTS)
    ]
    metrics = {**means(rows, "policy"), "prompts": PROMPTS}
    metrics |= {key: means(rows, key) for key in levels if key != "policy"}
    if not is_bare:
        baseline = record_id(root / "models" / about.get("baseline_model", "sft"))
        about = {"algorithm": stage.removeprefix("evaluate_"), "baseline_id": baseline, **about}
        metrics = with_gains_and_ids(metrics | about, rows, {"models/reward": reward})
    write(root / f"metrics/{stage}.json", json.dumps(metrics))
    write(root / f"samples/{stage}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return rows, metrics


def as_one_sentence(check):
    """A check as it is stored with no `limit` of its own. The reward's has none at all if it passed."""
    values = check.model_dump(exclude={"limit"}) | {"finding": check.text}
    if check.name == "reward":
        finding = f"reward {check.value:+.3f}, 95% interval {check.low:+.3f} to {check.high:+.3f}"
        values["finding"] = finding if check.passed else f"{finding} (must lie above 0)"
    return values


def play_round(root, levels, judgements=None, is_bare=False, **options):
    """Store the next round, on prompts of its own unless `topic` is given, and let the gate decide it."""
    now, params = history.read_standing(root), load_settings(root).params
    options = {"topic": f"Question of round {now.next_number}", **options}
    rows, metrics = evaluate(root, "evaluate_dpo", levels, is_bare=is_bare, **options)
    checks = run_gate_checks(rows, params.rounds.gate)
    outcome = history.Outcome(
        number=now.next_number,
        time="2026-01-01T00:00:00+00:00",
        promoted=all(check.passed for check in checks),
        parent=now.champion,
        checks=checks,
        metrics=metrics,
        model={"md5": str(now.next_number)},
        sft=record_id(root / "models/sft"),
        settings=inputs_digest(root, params),
        judgements=judgements or {},
    ).model_dump()
    if is_bare:
        outcome["checks"] = [as_one_sentence(check) for check in checks]
    write(root / history.outcome_path(now.next_number), json.dumps(outcome))


def roll_back(root, number, new_line=False):
    after, sft = history.read_standing(root).next_number - 1, record_id(root / "models/sft")
    history.add_choice(root, history.Choice(after=after, champion=number, model={}, sft=sft, new_line=new_line))


def judge(root, labeller, choices):
    """Store a judgement of pair 0, 1 and so on for each choice. The reward prefers the first answer of each."""
    judgements = [
        Judgement(
            kind="pair",
            id=f"{labeller.encode().hex()}-{number}",
            labeller=labeller,
            prompt=[{"role": "user", "content": f"Pair {number}"}],
            answers=[[{"role": "assistant", "content": text}] for text in ("one", "the other")],
            choice=choice,
            as_shown=True,
            purpose="random",
            rewards=[1.0, 0.0],
        )
        for number, choice in enumerate(choices)
    ]
    write_all(root, judgements)
