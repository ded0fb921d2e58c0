"""Runs the promotion gate on a round's candidate, and writes the round's outcome."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ...config.params import ROLLOUT_PAIRS, Params
from ...config.round import Round, load_round
from ...datasets.prepared import PreparedRow
from ...feedback.index import open_index
from ...feedback.statistics import reward_agreement
from ...rounds.evaluations import Rows, prompt_rows
from ...rounds.gate import USER_STAGE_LIMIT, Check, people_limit, run_gate_checks
from ...rounds.history import GIVEN, Outcome, read_standing, round_folder, write_outcome
from ...rounds.human_review import people_check
from ...rounds.prompts import HELD_OUT_FILE, PROMPTS_FILE, gate_prompts, held_out_uses, prompt_id_of
from ...rounds.reward_hacking import reward_hacking_warnings
from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.lineage import judgements_by_labeller, record_id, recorded_batches
from ..dvc.repository import locked_outputs
from .candidate_evaluation import round_of_given_model
from .given_candidate import GivenCandidate
from .steps import inputs_digest


def _evaluation_rows(root: Path, stage: str) -> Rows:
    with (root / f"samples/evaluate_{stage}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _reuse_warnings(root: Path, this_round: Round, prompts: Sequence[PreparedRow], params: Params) -> list[str]:
    """Warn if earlier rounds' gates used some of these held-out prompts."""
    uses = held_out_uses(root, this_round, params.evaluate.prompts)
    reused = [record for record in prompts if prompt_id_of(record) in uses]
    if not reused:
        return []
    return [
        f"{len(reused)} of the gate's {len(prompts)} held-out prompts were used by an earlier round, which flatters "
        "the champion. Add prompts, or lower evaluate.prompts."
    ]


def _write_prompt_lists(root: Path, outcome: Outcome, held_out: Sequence[PreparedRow]) -> None:
    """Record the prompts that the round trained on and that its gate used, so that later rounds can avoid them."""
    folder = round_folder(root, outcome.number)
    folder.mkdir(parents=True, exist_ok=True)

    trained_on = ""  # only a round of DPO uses prompts up
    if outcome.candidate == "dpo":
        trained_on = (root / ROLLOUT_PAIRS / PROMPTS_FILE).read_text()
    (folder / PROMPTS_FILE).write_text(trained_on)
    (folder / HELD_OUT_FILE).write_text("".join(f"{prompt_id_of(record)}\n" for record in held_out))


def judge_round(
    root: Path, params: Params, own_checks: Sequence[Check] = (), given: GivenCandidate | None = None
) -> Outcome:
    """Run the gate on the candidate, and write and return the round's outcome.

    `own_checks` are the results of the user's own stages. People are asked only if the candidate has passed every
    other check, and that may raise `WaitingForReview`. Without a `given` model, the candidate is the one just trained.
    """
    current = read_standing(root)
    gate = params.rounds.gate
    stage: Literal["dpo", "ppo", "candidate"]
    if given:
        this_round = round_of_given_model(root)
        stage = GIVEN
        model = given.model
    else:
        this_round = load_round(root)
        stage = params.rounds.candidate
        model = locked_outputs(root, stage)[f"models/{stage}"]
    candidate = f"models/{stage}"
    prompts = gate_prompts(root, this_round, params)
    rows = _evaluation_rows(root, stage)

    checks = run_gate_checks(rows, gate)
    checks += [check.limited_by(USER_STAGE_LIMIT) for check in own_checks]
    if gate.people and all(check.passed for check in checks):
        human_review = people_check(root, prompt_rows(rows), prompts, record_id(root / candidate), gate)
        checks.append(human_review.limited_by(people_limit(gate)))

    metrics = json.loads((root / f"metrics/evaluate_{stage}.json").read_bytes())
    with open_index(root) as index:
        agreement = reward_agreement(index, record_id(root / this_round.parent))
    warnings = list(reward_hacking_warnings(checks, metrics, agreement))
    warnings += _reuse_warnings(root, this_round, prompts, params)

    outcome = Outcome(
        number=current.next_number,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        promoted=all(check.passed for check in checks),
        parent=current.champion,
        checks=checks,
        candidate=stage,
        metrics=metrics,
        given=given.name if given else None,
        model=model,
        sft=record_id(root / SFT_MODEL),
        settings=inputs_digest(root, params),
        warnings=warnings,
        judgements=judgements_by_labeller(root / candidate),
        recorded=sorted(recorded_batches(root / candidate)),
    )
    _write_prompt_lists(root, outcome, prompts)
    write_outcome(root, outcome)
    return outcome
