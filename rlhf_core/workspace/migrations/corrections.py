"""Finds out whether a run of an earlier release was affected by a bug that has since been fixed.

There are two kinds. A *wrong setting* is a bad default that a setting can bring back, so the run is recorded under that
setting. A *fault* cannot be brought back, so the run is marked as outdated.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.algorithms import RL_ALGORITHMS
from ...config.files import PARAMS_FILE
from ...config.migrations import OLD_KL_COEF, OLD_REWARD_CLIP
from ...config.params import Params
from ...config.reward_kinds import reward_kind_of
from ...config.round import load_round
from ...datasets.prepared import PreparedSplit
from ...rounds.prompts import PREPARED_PROMPTS, kept_for_validation
from ...stage_inputs.model_locations import ModelLocations
from ...storage.lineage import RECORD_FILE
from ...storage.samples import SAMPLES_FOLDER, TRAINING, SampleLog
from ..dvc.run_records import Inputs
from .old_checkpoints import old_name
from .upgraded import UpgradedWorkspace


@dataclass(frozen=True)
class OldRun:
    """A run of a stage under an earlier release, finished or not."""

    stage: str
    inputs: Inputs
    #: Reads one of its outputs, by its path in the workspace. It gives None for one that is not at hand.
    read: Callable[[str], bytes | None] = lambda path: None
    #: For a run that is not finished: the metrics of each step so far.
    steps_so_far: Sequence[Mapping[str, float]] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The stage's own block of settings."""
        return self.inputs.get(PARAMS_FILE, {}).get(self.stage, {})

    @property
    def history(self) -> Sequence[Mapping[str, float]]:
        """The metrics of each training step."""
        plot = self.read(f"plots/{self.stage}.json")
        finished_steps = json.loads(plot or "[]")
        return finished_steps or self.steps_so_far

    @property
    def record(self) -> dict[str, Any]:
        """The record of the model that it made. It is empty if that is not at hand."""
        record = self.read(f"models/{self.stage}/{RECORD_FILE}")
        return json.loads(record or "{}")


@dataclass(frozen=True)
class WrongSetting:
    """A setting under which this release would repeat an old run, where the upgraded settings would not."""

    #: Its key in the stage's block.
    key: str
    value: Any
    #: What was wrong, for the user.
    reason: str


def old_sample_log(run: OldRun, workspace: UpgradedWorkspace) -> SampleLog:
    """Return the log in which an old run stored its sampled answers."""
    return SampleLog(workspace.root / SAMPLES_FOLDER / old_name(workspace.root, run.stage, run.inputs))


def _stored_rewards(run: OldRun, workspace: UpgradedWorkspace) -> Iterator[float]:
    """Yield the rewards of the run's stored answers, which include each step's best and worst."""
    log = old_sample_log(run, workspace)
    for step in log.steps():
        for answer in log.read(TRAINING, step).answers:
            yield answer["reward"] or 0.0


def _mean_reward_was_changed(step: Mapping[str, float]) -> bool:
    shaped_reward = step.get("shaped_reward", step["reward"])
    return not math.isclose(step["reward"], shaped_reward, abs_tol=1e-4)


def _was_clipped(run: OldRun, workspace: UpgradedWorkspace) -> bool:
    """Return whether the old default of `ppo.reward_clip` cut off any of the run's rewards."""
    ppo = run.settings
    history = run.history
    algorithm = RL_ALGORITHMS[ppo.get("algorithm", "ppo")]
    had_old_default = ppo.get("reward_clip", OLD_REWARD_CLIP) == OLD_REWARD_CLIP
    if not had_old_default or ppo.get("normalise_reward") or algorithm.teacher:
        return False

    if any(abs(step["reward"]) > OLD_REWARD_CLIP for step in history):
        return True

    # Where nothing else shapes or replaces rewards, only the clip can have moved their mean.
    shaping_settings = ("missing_eos_penalty", "overlong_share", "max_resamples")
    is_shaped = any(ppo.get(key) for key in shaping_settings) or algorithm.overlong_share
    if not is_shaped and any(_mean_reward_was_changed(step) for step in history):
        return True

    return any(abs(reward) > OLD_REWARD_CLIP for reward in _stored_rewards(run, workspace))


def _ignored_kl_coef(run: OldRun) -> bool:
    """Return whether the user set `ppo.kl_coef`, and the run had no KL penalty to apply it to."""
    ppo = run.settings
    algorithm = RL_ALGORITHMS[ppo.get("algorithm", "ppo")]
    if algorithm.kl_penalty or ppo.get("kl_penalty") is not None:
        return False
    return ppo.get("kl_coef", 0) not in (0, OLD_KL_COEF)


def wrong_settings_of(run: OldRun, workspace: UpgradedWorkspace) -> list[WrongSetting]:
    """List the wrong settings that had an effect on a run."""
    if run.stage != "ppo":
        return []

    wrong_settings = []
    if _was_clipped(run, workspace):
        reason = "its rewards were clipped at 10, unless you meant ppo.reward_clip=10"
        wrong_settings.append(WrongSetting("reward_clip", OLD_REWARD_CLIP, reason))
    if _ignored_kl_coef(run):
        reason = "it ignored ppo.kl_coef, unless you meant ppo.kl_coef=null"
        wrong_settings.append(WrongSetting("kl_coef", None, reason))
    return wrong_settings


def _merged_lora_in_16_bits(run: OldRun) -> bool:
    if not run.settings.get("lora", {}).get("rank"):
        return False
    record = run.record
    was_trained = "given" not in record
    return was_trained and record.get("precision") in ("bf16", "fp16")


def _never_validated_step_0(run: OldRun) -> bool:
    return run.settings.get("keep") == "best" and not run.record.get("skipped")


def _had_another_baseline(run: OldRun, workspace: UpgradedWorkspace) -> bool:
    """Return whether this is an evaluation of PPO whose baseline should have been `ppo.start`."""
    params = workspace.settings.params
    if run.stage != "evaluate_ppo" or params.ppo.start == "sft":
        return False
    return not ModelLocations(workspace.root, params).is_ppo_round


def _may_share_prompts(run: OldRun, workspace: UpgradedWorkspace) -> bool:
    """Return whether this is an evaluation that may have used prompts on which RL validates."""
    params = workspace.settings.params
    if not run.stage.startswith("evaluate_") or not params.ppo.validate_every:
        return False

    folder = workspace.root / PREPARED_PROMPTS
    if not folder.exists() or load_round(workspace.root).number > 1:
        return True
    held_out = len(PreparedSplit(folder, "held_out"))
    return params.evaluate.prompts > held_out - kept_for_validation(held_out, params.ppo)


def faults_of(run: OldRun, workspace: UpgradedWorkspace) -> list[str]:
    """Describe each fault that a finished run has."""
    faults = []
    if _merged_lora_in_16_bits(run):
        faults.append("merging its LoRA update into 16-bit weights rounded much of it away")
    if _never_validated_step_0(run):
        faults.append("ppo.keep=best did not consider the model that it began with")
    if _had_another_baseline(run, workspace):
        faults.append("it compared with the SFT model, and not with ppo.start")
    if _may_share_prompts(run, workspace):
        faults.append("its prompts may include those of validation")
    return faults


def corrected_parsers(params: Params) -> list[str]:
    """List the things that these settings parse from a model's output, and that this release parses differently.

    A finished run does not show whether anything was misread, so the user has to decide.
    """
    reward_sources = [params.reward.from_ or ""]
    reward_sources += [extra.source for extra in params.scoring.extra]

    parsers = []
    if any(source.endswith(":exact_answer") for source in reward_sources):
        parsers.append("exact_answer")
    if any(reward_kind_of(source) == "judge" for source in reward_sources):
        parsers.append("judges' verdicts")
    if params.ppo.environment:
        parsers.append("tool calls")
    return parsers
