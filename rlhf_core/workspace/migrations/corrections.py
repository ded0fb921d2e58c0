"""Tells whether a run of an earlier release would come out otherwise now, from what that run has left."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.algorithms import RL_ALGORITHMS
from ...config.files import PARAMS_FILE
from ...config.migrations import OLD_KL_COEF, OLD_REWARD_CLIP
from ...config.params import Params
from ...config.reward_kinds import kind_of
from ...config.round import load_round
from ...datasets.prepared import PreparedSplit
from ...rounds.prompts import kept_for_validation
from ...stage_inputs.model_locations import ModelLocations
from ...storage.journal import FOLDER
from ...storage.lineage import RECORD_FILE
from ...storage.samples import TRAINING, SampleLog
from ..dvc.run_records import Inputs
from .old_checkpoints import old_name
from .upgraded import Upgraded


@dataclass(frozen=True)
class OldRun:
    """A run of a stage under an earlier release, finished or not."""

    stage: str
    inputs: Inputs
    #: Reads one of its outputs, by its path in the workspace. It gives None for one that is not at hand.
    read: Callable[[str], bytes | None] = lambda path: None
    #: The steps of one that is not finished.
    steps_so_far: Sequence[Mapping[str, float]] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The stage's own block of settings."""
        return self.inputs.get(PARAMS_FILE, {}).get(self.stage, {})

    @property
    def history(self) -> Sequence[Mapping[str, float]]:
        return json.loads(self.read(f"plots/{self.stage}.json") or "[]") or self.steps_so_far

    @property
    def record(self) -> dict[str, Any]:
        return json.loads(self.read(f"models/{self.stage}/{RECORD_FILE}") or "{}")


def _kept_rewards(run: OldRun, workspace: Upgraded) -> Iterator[float]:
    """Yield the rewards of the run's stored answers, which include each step's best and worst."""
    log = SampleLog(workspace.root / FOLDER / "samples" / old_name(workspace.root, run.stage, run.inputs))
    for step in log.steps():
        for answer in log.read(TRAINING, step).answers:
            yield answer["reward"] or 0.0


def _was_clipped(run: OldRun, workspace: Upgraded) -> bool:
    ppo = run.settings
    history = run.history
    algorithm = RL_ALGORITHMS[ppo.get("algorithm", "ppo")]
    if ppo.get("reward_clip", OLD_REWARD_CLIP) != OLD_REWARD_CLIP or ppo.get("normalise_reward") or algorithm.teacher:
        return False
    if any(abs(row["reward"]) > OLD_REWARD_CLIP for row in history):
        return True
    # Where nothing else shapes or replaces rewards, only the clip can have moved their mean.
    is_shaped = any(ppo.get(key) for key in ("missing_eos_penalty", "overlong_share", "max_resamples"))
    if not (is_shaped or algorithm.overlong_share):
        means = ((row["reward"], row.get("shaped_reward", row["reward"])) for row in history)
        if not all(math.isclose(raw, shaped, abs_tol=1e-4) for raw, shaped in means):
            return True
    return any(abs(reward) > OLD_REWARD_CLIP for reward in _kept_rewards(run, workspace))


def _ignored_kl_coef(run: OldRun) -> bool:
    ppo = run.settings
    has_penalty = RL_ALGORITHMS[ppo.get("algorithm", "ppo")].kl_penalty
    return not has_penalty and ppo.get("kl_penalty") is None and ppo.get("kl_coef", 0) not in (0, OLD_KL_COEF)


def settings_in_effect(run: OldRun, workspace: Upgraded) -> Iterator[tuple[str, Any, str]]:
    """Yield the settings under which this release would repeat the run, where the upgraded ones would not.

    Each comes as its key in the stage's block, its value, and what was wrong.
    """
    if run.stage != "ppo":
        return
    if _was_clipped(run, workspace):
        yield "reward_clip", OLD_REWARD_CLIP, "its rewards were clipped at 10, unless you meant ppo.reward_clip=10"
    if _ignored_kl_coef(run):
        yield "kl_coef", None, "it ignored ppo.kl_coef, unless you meant ppo.kl_coef=null"


def _lost_its_update(run: OldRun, workspace: Upgraded) -> bool:
    return bool(run.settings.get("lora", {}).get("rank")) and _trained_in_16_bits(run.record)


def _trained_in_16_bits(record: Mapping[str, Any]) -> bool:
    return record.get("precision") in ("bf16", "fp16") and "given" not in record


def _never_validated_step_0(run: OldRun, workspace: Upgraded) -> bool:
    return run.settings.get("keep") == "best" and not run.record.get("skipped")


def _had_another_baseline(run: OldRun, workspace: Upgraded) -> bool:
    params = workspace.settings.params
    if run.stage != "evaluate_ppo" or params.ppo.start == "sft":
        return False
    return not ModelLocations(workspace.root, params).is_ppo_round


def _may_share_prompts(run: OldRun, workspace: Upgraded) -> bool:
    params = workspace.settings.params
    folder = workspace.root / "data/prepared/prompts"
    if not (run.stage.startswith("evaluate_") and params.ppo.validate_every):
        return False
    if not folder.exists() or load_round(workspace.root).number > 1:
        return True
    held_out = len(PreparedSplit(folder, "held_out"))
    return params.evaluate.prompts > held_out - kept_for_validation(held_out, params.ppo)


#: The faults that no setting brings back: whether a finished run has one, and what was wrong.
_FAULTS: list[tuple[Callable[[OldRun, Upgraded], bool], str]] = [
    (_lost_its_update, "merging its LoRA update into 16-bit weights rounded much of it away"),
    (_never_validated_step_0, "ppo.keep=best did not consider the model that it began with"),
    (_had_another_baseline, "it compared with the SFT model, and not with ppo.start"),
    (_may_share_prompts, "its prompts may include those of validation"),
]


def faults_of(run: OldRun, workspace: Upgraded) -> list[str]:
    return [reason for has_it, reason in _FAULTS if has_it(run, workspace)]


def corrected_readers(params: Params) -> list[str]:
    """Name the corrected readers that the settings use. A finished run does not show whether they misread anything."""
    sources = [params.reward.from_ or "", *(extra.source for extra in params.scoring.extra)]
    used = {
        "exact_answer": any(source.endswith(":exact_answer") for source in sources),
        "judges' verdicts": any(kind_of(source) == "judge" for source in sources),
        "tool calls": bool(params.ppo.environment),
    }
    return [name for name, is_used in used.items() if is_used]
