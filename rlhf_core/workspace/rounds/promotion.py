"""Putting a round's candidate to the gate, and writing the round's record."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from ...config.params import ROLLOUT_PAIRS, Params
from ...config.round import load_round
from ...datasets.prepared import Record
from ...feedback.index import open_index
from ...feedback.statistics import reward_agreement
from ...rounds import history
from ...rounds.gate import OWN_STAGE_LIMIT, Check, judge_candidate, people_limit
from ...rounds.history import Outcome, standing, tag_of
from ...rounds.human_review import people_check
from ...rounds.prompts import HELD_OUT_FILE, PROMPTS_FILE, gate_prompts, held_out_uses, identity
from ...rounds.reward_hacking import doubts
from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.lineage import labellers_behind, record_id
from ..dvc.repository import locked_outputs
from .steps import inputs_digest


def _reuse(root: Path, prompts: Sequence[Record], count: int) -> Iterator[str]:
    uses = held_out_uses(root, load_round(root), count)
    if again := sum(identity(record) in uses for record in prompts):
        yield (
            f"{again} of the gate's {len(prompts)} held-out prompts were used by an earlier round, which flatters the "
            "champion. Add prompts, or lower evaluate.prompts."
        )


def judge_round(root: Path, params: Params, own_checks: Sequence[Check] = ()) -> Outcome:
    """Run the gate. People are asked only if the candidate has passed all else. That may raise `Waiting`."""
    now, this_round, gate, stage = standing(root), load_round(root), params.rounds.gate, params.rounds.candidate
    candidate, prompts = f"models/{stage}", gate_prompts(root, this_round, params)
    with (root / f"samples/evaluate_{stage}.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    checks = [*judge_candidate(rows, gate), *(check.limited_by(OWN_STAGE_LIMIT) for check in own_checks)]
    if gate.people and all(check.passed for check in checks):
        verdict = people_check(root, rows, prompts, record_id(root / candidate), gate)
        checks.append(verdict.limited_by(people_limit(gate)))
    metrics = json.loads((root / f"metrics/evaluate_{stage}.json").read_bytes())
    with open_index(root) as index:
        agreement = reward_agreement(index, record_id(root / this_round.parent))
    outcome = Outcome(
        number=now.next_number,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        promoted=all(check.passed for check in checks),
        parent=now.champion,
        checks=checks,
        candidate=stage,
        metrics=metrics,
        model=locked_outputs(root, stage)[candidate],
        sft=record_id(root / SFT_MODEL),
        settings=inputs_digest(root, params),
        warnings=[
            *doubts(checks, metrics, agreement),
            *_reuse(root, prompts, params.evaluate.prompts),
        ],
        judgements=labellers_behind(root / candidate),
    )
    (folder := root / history.FOLDER / tag_of(outcome.number)).mkdir(parents=True, exist_ok=True)
    (folder / PROMPTS_FILE).write_text((root / ROLLOUT_PAIRS / PROMPTS_FILE).read_text() if stage == "dpo" else "")
    (folder / HELD_OUT_FILE).write_text("".join(f"{identity(record)}\n" for record in prompts))
    history.write_outcome(root, outcome)
    return outcome
