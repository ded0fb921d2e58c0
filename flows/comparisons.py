"""Groups evaluated models into comparisons: figures that one scorer gave on the same prompts, against one baseline.

The reward model changes from round to round, and so do the held-out prompts. So every table and chart of results
is drawn from one `Comparison`, and `merge_comparisons` is the only way in which two evaluations come together.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.config.ppo import OWN_STARTS
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.rounds.evaluations import CONFIDENCE, Gain, algorithm_of, prompt_rows, with_gains_and_ids
from rlhf_core.rounds.history import GIVEN, SFT, Outcome, read_outcomes, read_standing, tag_of
from rlhf_core.storage.lineage import RECORD_FILE, read_record, record_id

#: The metrics that a table of results shows for each model.
COLUMNS = ("reward", "judge", "win_rate", "kl", "length")
#: The keys of an evaluation's metrics that must be equal for its figures to be compared with another's.
_CONDITIONS = ("reward_id", "judge_id", "prompts_id", "baseline_id", "baseline")

Metrics = Mapping[str, Any]


class StoredAnswers(NamedTuple):
    """Where a model's answers are stored: in this stage's samples, under this key of each row."""

    stage: str
    key: str


@dataclass(frozen=True)
class ComparedModel:
    """One model in a comparison."""

    title: str
    metrics: Metrics
    #: The gain over the comparison's baseline.
    gain: Gain | None = None
    #: The round that made the model, if one did.
    round: int | None = None
    #: None if a later evaluation has replaced them.
    answers: StoredAnswers | None = None


@dataclass(frozen=True)
class PartResult:
    """One model's result on one task or benchmark."""

    name: str
    #: What is measured, such as `reward, 32 prompts`.
    measure: str
    model: str
    score: float | None
    baseline_score: float | None
    gain: Gain | None

    @property
    def verdict(self) -> str:
        """Whether the model is clearly better or worse here than the baseline."""
        if self.gain is None:
            return "unscored"
        if self.gain.low is None or self.gain.high is None:
            return "too few prompts"
        if self.gain.low > 0:
            return "better"
        if self.gain.high < 0:
            return "worse"
        return "within the noise"


def _measure_of(kind: str, figures: Metrics) -> tuple[str, str]:
    """Return the key of a task's or a benchmark's score, and what that measures in words."""
    if kind == "benchmarks":
        direction = "" if figures["higher_is_better"] else ", lower is better"
        return "score", f"{figures['metric']}{direction}, {figures['items']:,} items"
    scorer = "reward"
    if figures["reward"] is None and figures.get("judge") is not None:
        scorer = "judge"
    return scorer, f"{scorer}, {figures['prompts']:,} prompts"


@dataclass(frozen=True)
class Comparison:
    """A baseline and other models that answered the same prompts, and that the same scorer scored."""

    baseline: ComparedModel
    models: list[ComparedModel]
    #: The number of held-out prompts.
    prompts: int
    #: None for a round that did not record its reward. Such a comparison is never merged with another.
    reward_id: str | None
    #: The values of `_CONDITIONS`.
    conditions: list[Any]
    #: The rounds whose promotion gates made these measurements.
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def all_models(self) -> list[ComparedModel]:
        """The baseline, and then the other models."""
        return [self.baseline, *self.models]

    @property
    def caption(self) -> str:
        """How the figures were measured, such as `64 held-out prompts, scored by reward 3fa9c1`."""
        prompts = f"{self.prompts:,} held-out prompts"
        if self.outcomes:
            prompts += f" of {tag_of(self.outcomes[-1].number)}"

        if all(model.metrics["reward"] is None for model in self.all_models):
            return f"{prompts}, with no reward"
        if self.reward_id:
            return f"{prompts}, scored by reward {self.reward_id[:6]}"
        return f"{prompts}, scored by that round's reward"

    @property
    def parts(self) -> list[PartResult]:
        """Each model's result on each task, and then on each benchmark."""
        results = []
        for kind in ("tasks", "benchmarks"):
            for name, baseline in self.baseline.metrics.get(kind, {}).items():
                key, measure = _measure_of(kind, baseline)
                for model in self.models:
                    figures = model.metrics[kind][name]
                    gain = Gain(**figures["gain"]) if "gain" in figures else None
                    results.append(PartResult(name, measure, model.title, figures[key], baseline[key], gain))
        return results

    @property
    def pass_ks(self) -> list[str]:
        """The values of k for which pass@k is shown. There are none unless pass@k says something about a model."""
        measured = [model.metrics for model in self.all_models if model.metrics.get("pass_at_k")]
        if not any(_is_pass_at_k_informative(metrics) for metrics in measured):
            return []

        ks: set[str] = set()
        for metrics in measured:
            ks.update(metrics["pass_at_k"])
        return sorted(ks, key=int)


def _is_pass_at_k_informative(metrics: Metrics) -> bool:
    """Return whether each prompt had several answers, or the reward marks an answer as either right or wrong."""
    pass_at_k = metrics["pass_at_k"]
    if len(pass_at_k) > 1:
        return True
    return bool(pass_at_k["1"]) and math.isclose(pass_at_k["1"], metrics["reward"] or 0)


def baseline_of(metrics: Metrics) -> str:
    """Return the name of the model in `models/` that an evaluation compared with."""
    return metrics.get("baseline_model", "sft")


def format_columns(metrics: Metrics) -> list[str]:
    """Format a model's metrics, one for each of `COLUMNS`."""
    return ["-" if metrics[column] is None else f"{metrics[column]:.2f}" for column in COLUMNS]


def format_gain(gain: Gain | None) -> str:
    """Format a gain with its interval, such as `+0.20 (+0.17 to +0.23)`."""
    if gain is None:
        return "-"
    if gain.low is None:
        return f"{gain.mean:+.2f}"
    return f"{gain.mean:+.2f} ({gain.low:+.2f} to {gain.high:+.2f})"


def format_pass_at_k(metrics: Metrics, k: str) -> str:
    """Format a model's pass@k with its interval."""
    if k not in metrics.get("pass_at_k", {}):
        return "-"
    low, high = metrics["pass_at_k_interval"][k]
    return f"{metrics['pass_at_k'][k]:.2f} ({low:.2f} to {high:.2f})"


def stored_gain(metrics: Metrics, baseline_metrics: Metrics) -> Gain | None:
    """Return a model's stored gain. Without one, return the difference of the means, if every answer was scored."""
    if "gain" in metrics:
        return Gain(**metrics["gain"])

    for side in (metrics, baseline_metrics):
        if side["reward"] is None or side.get("unscored"):
            return None
    return Gain(mean=metrics["reward"] - baseline_metrics["reward"])


def samples_file(root: Path, stage: str) -> Path:
    """Return the file of an evaluation's samples."""
    return root / "samples" / f"{stage}.jsonl"


def read_sample_rows(root: Path, stage: str) -> list[Mapping[str, Any]]:
    """Read an evaluation's answers to the held-out prompts. A clone that has not pulled them has none."""
    path = samples_file(root, stage)
    if not path.exists():
        return []
    return prompt_rows([json.loads(line) for line in path.read_bytes().splitlines()])


def _merge_two(earlier: Comparison, later: Comparison) -> Comparison:
    models_by_title = {model.title: model for model in (*earlier.models, *later.models)}
    baseline = later.baseline if later.baseline.answers else earlier.baseline
    outcomes = earlier.outcomes + later.outcomes
    return replace(later, baseline=baseline, models=list(models_by_title.values()), outcomes=outcomes)


def merge_comparisons(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Merge the comparisons that were measured alike. A model that is in several keeps its last figures."""
    merged: list[Comparison] = []
    for comparison in comparisons:
        alike = [earlier for earlier in merged if earlier.conditions == comparison.conditions]
        if comparison.reward_id and alike:
            merged.remove(alike[0])
            merged.append(_merge_two(alike[0], comparison))
        else:
            merged.append(comparison)
    return merged


def _gain_at_gate(outcome: Outcome) -> Gain | None:
    """Return the gain over the champion that a round's promotion gate measured, if it has an interval."""
    check = outcome.checks[0]
    if check.name != "reward" or check.low is None:
        return None

    # A stored check has no field for its confidence level. Its finding holds it, as its only percentage.
    percentage = re.search(r"([\d.]+)%", check.finding)
    confidence = float(percentage[1]) / 100 if percentage else CONFIDENCE
    return Gain(mean=check.value, low=check.low, high=check.high, confidence=confidence)


def _stored_answers(stage: str | None, key: str) -> StoredAnswers | None:
    if stage is None:
        return None
    return StoredAnswers(stage, key)


class Evaluations:
    """A workspace's evaluations as comparisons: `of_rounds` by the round's number, and `of_stages` by the stage.

    `metrics` holds the stages' present metrics. An evaluation that a round has put to its gate is in both.
    """

    def __init__(self, root: Path, metrics: Mapping[str, Metrics]) -> None:
        self.root = root
        self.standing = read_standing(root)
        self.outcomes = {outcome.number: outcome for outcome in read_outcomes(root)}

        self.of_rounds: dict[int, Comparison] = {}
        for number, outcome in self.outcomes.items():
            self.of_rounds[number] = self._compare_round(outcome, outcome.metrics, self._given_stage(outcome))

        self.of_stages: dict[str, Comparison] = {}
        for stage, stage_metrics in metrics.items():
            if "baseline" in stage_metrics:
                self._add_stage(stage, stage_metrics)

    def _given_stage(self, outcome: Outcome) -> str | None:
        """Return the name under which the answers of a round's given candidate are stored, if they still are."""
        stage = f"evaluate_{GIVEN}"
        path = self.root / "metrics" / f"{stage}.json"
        if outcome.given and path.exists() and json.loads(path.read_bytes()) == outcome.metrics:
            return stage
        return None

    def _add_stage(self, stage: str, stored_metrics: Metrics) -> None:
        """Add a stage's present evaluation. If it is a round's, that round's comparison gets the stored answers."""
        metrics = self._with_gains_and_ids(stage, stored_metrics)
        its_rounds = [outcome for outcome in self.outcomes.values() if outcome.metrics == stored_metrics]
        if its_rounds:
            outcome = its_rounds[-1]
            comparison = self._compare_round(outcome, metrics, stage)
            self.of_rounds[outcome.number] = comparison
        else:
            comparison = self._compare_stage(stage, metrics)
        self.of_stages[stage] = comparison

    def _with_gains_and_ids(self, stage: str, metrics: Metrics) -> Metrics:
        """Add the gains and ids to an evaluation that did not record them, from its samples and `dvc.lock`."""
        lock_file = self.root / "dvc.lock"
        if "reward_id" in metrics or not lock_file.exists():
            return metrics

        locked_stage = read_yaml(lock_file).get("stages", {}).get(stage)
        rows = read_sample_rows(self.root, stage)
        if not locked_stage or not rows:
            return metrics

        inputs = {dependency["path"]: dependency.get("md5") for dependency in locked_stage["deps"]}
        inputs.update(locked_stage.get("params", {}))
        plain_inputs = json.loads(json.dumps(inputs))  # without the YAML library's own types
        return with_gains_and_ids(metrics, rows, plain_inputs)

    def _present_id(self, name: str) -> str | None:
        """Return the record id of the model that is now in `models/NAME`, if it is known."""
        folder = self.root / "models" / name
        if (folder / RECORD_FILE).exists():
            return record_id(folder)
        if name == "sft":
            return self.standing.sft
        return None

    def _model_title(self, name: str, measured_id: str | None) -> str:
        """Return a title for `models/NAME`: its algorithm, with "Earlier" if it was replaced since it was measured."""
        present_id = self._present_id(name)
        is_replaced = measured_id and present_id and measured_id != present_id
        if name == "champion":
            return "Earlier champion" if is_replaced else "Champion"
        if name not in OWN_STARTS and name != "ppo":  # what `ppo.start` names
            return name
        if is_replaced:
            return f"Earlier {name.upper()}"

        record = read_record(self.root / "models" / name)
        if record:
            return algorithm_of(record).upper()
        return name.upper()

    def _round_title(self, number: int) -> str:
        """Return a title for a round's model, such as `round-0002 (DPO)`."""
        outcome = self.outcomes.get(number)
        if outcome and outcome.given:
            return f"{tag_of(number)} ({outcome.given})"
        if outcome and outcome.metrics.get("algorithm"):
            return f"{tag_of(number)} ({outcome.metrics['algorithm'].upper()})"
        return tag_of(number)

    def _build_comparison(self, metrics: Metrics, stage: str | None, names: Mapping[str, str | int]) -> Comparison:
        """Build one evaluation's comparison.

        `names` has a title or a round's number for each model, by its key in the samples. `stage` is the stage whose
        samples hold the answers, if they are still stored.
        """
        models = []
        for key, name in names.items():
            model_metrics = metrics if key == "policy" else metrics[key]
            gain = stored_gain(model_metrics, metrics["baseline"])
            answers = _stored_answers(stage, key)
            if isinstance(name, int):
                models.append(ComparedModel(self._round_title(name), model_metrics, gain, name, answers))
            else:
                models.append(ComparedModel(name, model_metrics, gain, None, answers))

        baseline_title = self._model_title(baseline_of(metrics), metrics.get("baseline_id"))
        baseline = ComparedModel(baseline_title, metrics["baseline"], answers=_stored_answers(stage, "baseline"))
        conditions = [metrics.get(key) for key in _CONDITIONS]
        return Comparison(baseline, models, metrics["prompts"], metrics.get("reward_id"), conditions)

    def _compare_round(self, outcome: Outcome, metrics: Metrics, stage: str | None = None) -> Comparison:
        """Build the comparison that a round's promotion gate decided on."""
        metrics = {"baseline_id": outcome.sft, **metrics}
        if "gain" not in metrics and outcome.parent == SFT:  # the champion at the gate was the baseline
            gain = _gain_at_gate(outcome)
            if gain:
                metrics["gain"] = gain.model_dump()

        names = {}
        if "champion" in metrics:
            names["champion"] = outcome.parent
        names["policy"] = outcome.number
        return replace(self._build_comparison(metrics, stage, names), outcomes=[outcome])

    def _compare_stage(self, stage: str, metrics: Metrics) -> Comparison:
        """Build the comparison of an evaluation that no promotion gate has decided on."""
        metrics = {"baseline_id": self._present_id(baseline_of(metrics)), **metrics}

        names: dict[str, str | int] = {}
        if "champion" in metrics:
            measured_id = metrics.get("champion_id") or self._present_id("parent")
            is_still_champion = measured_id and measured_id == self._present_id("champion")
            if is_still_champion and self.standing.champion != SFT:
                names["champion"] = self.standing.champion
            else:
                names["champion"] = "Earlier champion"

        policy = stage.removeprefix("evaluate_")
        title = metrics.get("algorithm", "").upper() or self._model_title(policy, None)
        is_replaced = "policy_id" in metrics and self._present_id(policy) not in (None, metrics["policy_id"])
        names["policy"] = f"Earlier {title}" if is_replaced else title
        return self._build_comparison(metrics, stage, names)
