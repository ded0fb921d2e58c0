"""Which figures may stand side by side: those that one scorer gave on the same prompts, against one baseline.

A reward model changes from round to round, and so do the held-out prompts. So every table and chart of results
is drawn from one `Comparison`, and `merged` is the only way in which two evaluations come together.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.rounds.evaluations import Gain, algorithm_of, with_gains_and_ids
from rlhf_core.rounds.history import SFT, Outcome, read_outcomes, standing, tag_of
from rlhf_core.storage.lineage import RECORD_FILE, read_record, record_id

COLUMNS = ("reward", "judge", "win_rate", "kl", "length")
#: The keys of an evaluation's metrics that have to be equal for its figures to stand beside another's.
_CONDITIONS = ("reward_id", "judge_id", "prompts_id", "baseline_id", "baseline")

Metrics = Mapping[str, Any]


class Answers(NamedTuple):
    """Where a model's answers are: in this stage's samples, under this key of each row."""

    stage: str
    key: str


@dataclass(frozen=True)
class Entry:
    """One model in a comparison."""

    title: str
    figures: Metrics
    #: Over the comparison's baseline.
    gain: Gain | None = None
    #: The round that made the model, if one did.
    round: int | None = None
    #: None if a later evaluation has replaced them.
    answers: Answers | None = None


@dataclass(frozen=True)
class Comparison:
    """Models that answered the same prompts, and that one scorer scored."""

    baseline: Entry
    models: list[Entry]
    prompts: int
    #: None for a round that did not record its reward. Such a comparison is merged with no other.
    reward_id: str | None
    conditions: list[Any]
    #: The rounds whose gates measured this.
    outcomes: list[Outcome]

    @property
    def entries(self) -> list[Entry]:
        return [self.baseline, *self.models]

    @property
    def caption(self) -> str:
        """Say on what and by what the figures were measured."""
        prompts = f"{self.prompts:,} held-out prompts"
        if self.outcomes:
            prompts += f" of {tag_of(self.outcomes[-1].number)}"
        if all(entry.figures["reward"] is None for entry in self.entries):
            return f"{prompts}, with no reward"
        reward = f"reward {self.reward_id[:6]}" if self.reward_id else "that round's reward"
        return f"{prompts}, scored by {reward}"

    @property
    def ks(self) -> list[str]:
        """The k for which pass@k is shown: all, if several answers were sampled or the reward is right or wrong."""
        rows = [entry.figures for entry in self.entries if entry.figures.get("pass_at_k")]
        rates = [(row["pass_at_k"], row["reward"]) for row in rows]
        is_telling = any(len(own) > 1 or (own["1"] and math.isclose(own["1"], reward or 0)) for own, reward in rates)
        return sorted({k for own, _ in rates for k in own}, key=int) if is_telling else []


def baseline_of(metrics: Metrics) -> str:
    """Name the model in `models/` that an evaluation compares with."""
    return metrics.get("baseline_model", "sft")


def figures_of(metrics: Metrics) -> list[str]:
    """Format a model's figures, one for each of `COLUMNS`."""
    return ["-" if metrics[column] is None else f"{metrics[column]:.2f}" for column in COLUMNS]


def gain_figures(gain: Gain | None) -> str:
    if gain is None:
        return "-"
    if gain.low is None:
        return f"{gain.mean:+.2f}"
    return f"{gain.mean:+.2f} ({gain.low:+.2f} to {gain.high:+.2f})"


def pass_figures(metrics: Metrics, k: str) -> str:
    if k not in metrics.get("pass_at_k", {}):
        return "-"
    low, high = metrics["pass_at_k_interval"][k]
    return f"{metrics['pass_at_k'][k]:.2f} ({low:.2f} to {high:.2f})"


def stored_gain(figures: Metrics, baseline: Metrics) -> Gain | None:
    """Read a model's gain. If none is stored, the means give it, provided that both are over all of the answers."""
    if "gain" in figures:
        return Gain(**figures["gain"])
    if any(each["reward"] is None or each.get("unscored") for each in (figures, baseline)):
        return None
    return Gain(mean=figures["reward"] - baseline["reward"])


def read_rows(root: Path, stage: str) -> list[dict[str, Any]]:
    """Read all rows of an evaluation's samples. A clone that has not pulled them has none."""
    path = root / "samples" / f"{stage}.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def merged(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Join the comparisons that were measured alike. Of a model that is in several, the last figures count."""
    groups: list[Comparison] = []
    for new in comparisons:
        old = next((group for group in groups if new.reward_id and group.conditions == new.conditions), None)
        if old:
            groups.remove(old)
            models = {entry.title: entry for entry in (*old.models, *new.models)}
            baseline = new.baseline if new.baseline.answers else old.baseline
            new = replace(new, baseline=baseline, models=list(models.values()), outcomes=old.outcomes + new.outcomes)
        groups.append(new)
    return groups


def _gates_gain(outcome: Outcome) -> Gain | None:
    """Return the gain over the champion that a round's gate found, if it has an interval."""
    check = outcome.checks[0]
    if percent := re.search(r"([\d.]+)% interval", check.finding):
        return Gain(mean=check.value, low=check.low, high=check.high, confidence=float(percent[1]) / 100)
    return None


class Evaluations:
    """A workspace's evaluations as comparisons: `of_rounds` by number, and `of_stages` by stage.

    `metrics` holds the stages' present metrics. A stage that a round has put to its gate is in both.
    """

    def __init__(self, root: Path, metrics: Mapping[str, Metrics]) -> None:
        self.root = root
        self.standing = standing(root)
        self.outcomes = {outcome.number: outcome for outcome in read_outcomes(root)}
        self.of_rounds = {number: self._of_round(each, each.metrics) for number, each in self.outcomes.items()}
        self.of_stages: dict[str, Comparison] = {}
        for stage, stored in metrics.items():
            if "baseline" not in stored:
                continue
            completed = self._completed(stage, stored)
            if same := [outcome for outcome in self.outcomes.values() if outcome.metrics == stored]:
                self.of_stages[stage] = self.of_rounds[same[-1].number] = self._of_round(same[-1], completed, stage)
            else:
                self.of_stages[stage] = self._of_stage(stage, completed)

    def _completed(self, stage: str, metrics: Metrics) -> Metrics:
        """Work out the gains and ids that an evaluation did not record, from its samples and `dvc.lock`."""
        lock = self.root / "dvc.lock"
        if "reward_id" in metrics or not lock.exists():
            return metrics
        locked = read_yaml(lock).get("stages", {}).get(stage)
        rows = read_rows(self.root, stage)
        if not locked or not rows:
            return metrics
        inputs = {each["path"]: each.get("md5") for each in locked["deps"]} | locked.get("params", {})
        return with_gains_and_ids(metrics, rows, json.loads(json.dumps(inputs)))

    def _present_id(self, model: str) -> str | None:
        folder = self.root / "models" / model
        if (folder / RECORD_FILE).exists():
            return record_id(folder)
        return self.standing.sft if model == "sft" else None

    def _title(self, model: str, measured_id: str | None) -> str:
        """Name a model in `models/` by its algorithm. If it has been replaced since it was measured, say so."""
        present_id = self._present_id(model)
        is_replaced = measured_id and present_id and measured_id != present_id
        if model == "champion":
            return "Earlier champion" if is_replaced else "Champion"
        if is_replaced:
            return f"Earlier {model.upper()}"
        record = read_record(self.root / "models" / model)
        return (algorithm_of(record) if record else model).upper()

    def _round_title(self, number: int) -> str:
        algorithm = number in self.outcomes and self.outcomes[number].metrics.get("algorithm")
        return f"{tag_of(number)} ({algorithm.upper()})" if algorithm else tag_of(number)

    def _comparison(self, metrics: Metrics, stage: str | None, models: Mapping[str, str | int]) -> Comparison:
        """Build one evaluation's comparison. `models` has a title or a round's number for each key of its samples."""
        entries = []
        for key, name in models.items():
            figures = metrics if key == "policy" else metrics[key]
            gain = stored_gain(figures, metrics["baseline"])
            answers = Answers(stage, key) if stage else None
            if isinstance(name, int):
                entries.append(Entry(self._round_title(name), figures, gain, name, answers))
            else:
                entries.append(Entry(name, figures, gain, None, answers))
        title = self._title(baseline_of(metrics), metrics.get("baseline_id"))
        baseline = Entry(title, metrics["baseline"], answers=Answers(stage, "baseline") if stage else None)
        conditions = [metrics.get(key) for key in _CONDITIONS]
        return Comparison(baseline, entries, metrics["prompts"], metrics.get("reward_id"), conditions, [])

    def _of_round(self, outcome: Outcome, metrics: Metrics, stage: str | None = None) -> Comparison:
        metrics = {"baseline_id": outcome.sft, **metrics}
        if "gain" not in metrics and outcome.parent == SFT and (gain := _gates_gain(outcome)):
            metrics["gain"] = gain.model_dump()
        rival = {"champion": outcome.parent} if "champion" in metrics else {}
        return replace(self._comparison(metrics, stage, {**rival, "policy": outcome.number}), outcomes=[outcome])

    def _of_stage(self, stage: str, metrics: Metrics) -> Comparison:
        metrics = {"baseline_id": self._present_id(baseline_of(metrics)), **metrics}
        models: dict[str, str | int] = {}
        if "champion" in metrics:
            rival = metrics.get("champion_id") or self._present_id("parent")
            is_champion = rival and rival == self._present_id("champion") and self.standing.champion != SFT
            models["champion"] = self.standing.champion if is_champion else "Earlier champion"
        model = stage.removeprefix("evaluate_")
        title = metrics.get("algorithm", "").upper() or self._title(model, None)
        is_replaced = self._present_id(model) not in (None, metrics.get("policy_id")) and "policy_id" in metrics
        models["policy"] = f"Earlier {title}" if is_replaced else title
        return self._comparison(metrics, stage, models)
