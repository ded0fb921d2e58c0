"""Computes a model's gain from an evaluation's samples, and ids for the scorers and prompts that it was measured by."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from ..config.files import PARAMS_FILE
from ..storage.lineage import TARGETS_FILE

RESAMPLES = 4000
CONFIDENCE = 0.95

#: The rows of an evaluation's samples. Each holds a prompt, and an answer under `baseline`, `policy` and `champion`.
Rows = Sequence[Mapping[str, Any]]


class Gain(BaseModel, frozen=True):
    """How much higher one model scores than another, averaged over the prompts that both answered."""

    by: Literal["reward", "judge"] = "reward"
    mean: float
    #: The paired confidence interval, if there is one.
    low: float | None = None
    high: float | None = None
    confidence: float = CONFIDENCE

    @property
    def is_clear(self) -> bool:
        """Whether the whole interval lies above 0."""
        return self.low is not None and self.low > 0

    @property
    def text(self) -> str:
        """The gain in words, such as `+0.250 in reward (95% interval +0.100 to +0.400)`."""
        measure = "reward" if self.by == "reward" else "the score of the judge"
        gain = f"{self.mean:+.3f} in {measure}"
        if self.low is None:
            return gain
        return f"{gain} ({100 * self.confidence:g}% interval {self.low:+.3f} to {self.high:+.3f})"


def confidence_interval(differences: np.ndarray, confidence: float) -> tuple[float, float]:
    """Return a percentile bootstrap interval for the mean. The seed is fixed, so that a verdict can be repeated."""
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def are_too_few(prompts: int, confidence: float) -> bool:
    """Return whether there are so few prompts that even a win on every one could be chance."""
    chance_of_winning_all = 0.5**prompts
    return chance_of_winning_all > (1 - confidence) / 2


def answer_of(row: Mapping[str, Any], model: str) -> Mapping[str, Any]:
    """Return a model's answer in a row. A champion that is the SFT model has only answered as the baseline."""
    return row.get(model, row["baseline"])


def metric_values(rows: Rows, model: str, metric: str) -> np.ndarray:
    """Return one metric of each of a model's answers. It is NaN where it is None, or where the episode failed.

    The metric `problem` is 1 for a failed episode, and 0 for any other.
    """
    answers = [answer_of(row, model) for row in rows]
    if metric == "problem":
        return np.array([bool(answer["problem"]) for answer in answers], dtype=float)

    values = [None if answer.get("problem") else answer[metric] for answer in answers]
    return np.array(values, dtype=float)


def paired_differences(rows: Rows, metric: str, over: str, model: str = "policy") -> np.ndarray:
    """Return, for each prompt, how much higher `model` scores than the model `over`.

    A prompt with several rows gets their mean. A row in which either answer is unscored is left out.
    """
    row_differences = metric_values(rows, model, metric) - metric_values(rows, over, metric)

    by_prompt = defaultdict(list)
    for number, difference in enumerate(row_differences):
        if not np.isnan(difference):
            prompt = rows[number].get("group", number)
            by_prompt[prompt].append(difference)
    return np.array([np.mean(differences) for differences in by_prompt.values()])


def gain_over_baseline(rows: Rows, model: str = "policy") -> Gain | None:
    """Measure a model's gain over the baseline by the reward or, if there is none, by the LLM judge."""
    for scorer in ("reward", "judge"):
        gains = paired_differences(rows, scorer, over="baseline", model=model)
        if len(gains) == 0:
            continue
        if are_too_few(len(gains), CONFIDENCE):
            return Gain(by=scorer, mean=gains.mean())
        low, high = confidence_interval(gains, CONFIDENCE)
        return Gain(by=scorer, mean=gains.mean(), low=low, high=high)
    return None


def algorithm_of(record: Mapping[str, Any]) -> str:
    """Name the algorithm that made a model, from its record. For a user's own loss, name the stage."""
    stage = record["stage"]
    settings = record["settings"]

    algorithm = None
    if stage == "ppo":
        algorithm = settings.get("ppo", {}).get("algorithm")
    elif stage == "dpo":
        algorithm = settings.get("dpo", {}).get("loss")

    if not algorithm or ":" in algorithm:  # a user's loss is written `file.py:function`
        return stage
    return algorithm


def _id_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _link_identity(inputs: Mapping[str, Any], link: str) -> list[Any]:
    """Return what identifies a link in `data/links`: its target, its content's hash and its imports' hash."""
    target = inputs.get(TARGETS_FILE, {}).get(link)
    return [target, inputs.get(f"data/links/{link}"), inputs.get(f"data/links/{link}_imports")]


def with_gains_and_ids(
    metrics: Mapping[str, Any], rows: Rows, inputs: Mapping[str, Any], environment: Any = None
) -> dict[str, Any]:
    """Copy an evaluation's metrics, and add each model's gain and the ids of the reward, the judge and the prompts.

    `inputs` is what DVC knows of the stage's dependencies. `environment` identifies an environment that adds to the
    reward.
    """
    settings = inputs.get(PARAMS_FILE, {})
    reward = [inputs.get("models/reward"), settings.get("scoring"), _link_identity(inputs, "scoring"), environment]
    judge_settings = settings.get("evaluate", {}).get("judge")

    result = dict(metrics)
    result["reward_id"] = _id_of(reward)
    result["judge_id"] = _id_of(judge_settings, _link_identity(inputs, "judge"))
    result["prompts_id"] = _id_of([row["prompt"] for row in rows])

    gain = gain_over_baseline(rows)
    if gain:
        result["gain"] = gain.model_dump(exclude_none=True)

    if "champion" in metrics:
        champion_gain = gain_over_baseline(rows, "champion")
        if champion_gain:
            result["champion"] = {**metrics["champion"], "gain": champion_gain.model_dump(exclude_none=True)}
    return result
