"""What an evaluation records besides its means: which scorer gave them, on which prompts, and each model's gain."""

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
        gain = f"{self.mean:+.3f} in {'reward' if self.by == 'reward' else 'the score of the judge'}"
        if self.low is None:
            return gain
        return f"{gain} ({100 * self.confidence:g}% interval {self.low:+.3f} to {self.high:+.3f})"


def confidence_interval(differences: np.ndarray, confidence: float) -> tuple[float, float]:
    """A percentile bootstrap interval for the mean. The seed is fixed, so that a verdict can be repeated."""
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def are_too_few(prompts: int, confidence: float) -> bool:
    """Whether even a win on every prompt could be chance."""
    return 0.5**prompts > (1 - confidence) / 2


def column(rows: Rows, model: str, name: str) -> np.ndarray:
    """Return one figure of each of a model's answers. It is NaN where the answer lacks it, or its episode failed."""
    # Where the champion is the SFT model, it did not answer a second time.
    answers = [row.get(model, row["baseline"]) for row in rows]
    if name == "problem":
        return np.array([bool(answer[name]) for answer in answers], dtype=float)
    return np.array([None if answer.get("problem") else answer[name] for answer in answers], dtype=float)


def differences(rows: Rows, name: str, over: str, model: str = "policy") -> np.ndarray:
    """Return each prompt's mean difference between two models, over the pairs in which both answers are scored."""
    by_prompt = defaultdict(list)
    for number, difference in enumerate(column(rows, model, name) - column(rows, over, name)):
        if not np.isnan(difference):
            by_prompt[rows[number].get("group", number)].append(difference)
    return np.array([np.mean(own) for own in by_prompt.values()])


def gain_over_baseline(rows: Rows, model: str = "policy") -> Gain | None:
    """Measure a model's gain by the reward or, if there is none, by the judge."""
    for score in ("reward", "judge"):
        gains = differences(rows, score, "baseline", model)
        if not len(gains):
            continue
        if are_too_few(len(gains), CONFIDENCE):
            return Gain(by=score, mean=gains.mean())
        low, high = confidence_interval(gains, CONFIDENCE)
        return Gain(by=score, mean=gains.mean(), low=low, high=high)
    return None


def algorithm_of(record: Mapping[str, Any]) -> str:
    """Name the algorithm that made a model, from its record. A loss of the user's goes by its stage."""
    stage, settings = record["stage"], record["settings"]
    name = {"ppo": settings.get("ppo", {}).get("algorithm"), "dpo": settings.get("dpo", {}).get("loss")}.get(stage)
    return name if name and ":" not in name else stage


def _id_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _linked(inputs: Mapping[str, Any], link: str) -> list[Any]:
    """Return all that DVC knows of what a link in `data/links` stands for."""
    target = inputs.get(TARGETS_FILE, {}).get(link)
    return [target, inputs.get(f"data/links/{link}"), inputs.get(f"data/links/{link}_imports")]


def with_gains_and_ids(
    metrics: Mapping[str, Any], rows: Rows, inputs: Mapping[str, Any], environment: Any = None
) -> dict[str, Any]:
    """Add to an evaluation's metrics each model's gain, and ids of the reward, the judge and the prompts.

    `inputs` is what DVC knows of the stage's dependencies. `environment` identifies one that adds to the reward.
    """
    settings = inputs.get(PARAMS_FILE, {})
    reward = [inputs.get("models/reward"), settings.get("scoring"), _linked(inputs, "scoring"), environment]
    added: dict[str, Any] = {
        "reward_id": _id_of(reward),
        "judge_id": _id_of(settings.get("evaluate", {}).get("judge"), _linked(inputs, "judge")),
        "prompts_id": _id_of([row["prompt"] for row in rows]),
    }
    if gain := gain_over_baseline(rows):
        added["gain"] = gain.model_dump(exclude_none=True)
    if "champion" in metrics and (gain := gain_over_baseline(rows, "champion")):
        added["champion"] = {**metrics["champion"], "gain": gain.model_dump(exclude_none=True)}
    return {**metrics, **added}
