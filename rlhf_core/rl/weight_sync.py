"""Sends the policy's weights to the sampler, and proves that they arrived.

The proof is the sampler gap: the mean difference between the sampler's log-probs and the policy's, for the same
tokens. With the same weights, only rounding separates them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..errors import RunError
from ..stage_inputs.context import Context
from ..trajectories import SamplingOptions, Trajectory
from ..workers.specs import AnswerOutput
from .experience import Experience, PerToken, per_token, sampled_log_probs
from .generation import Samples, as_groups, requests_for
from .wait_clock import WaitClock

#: The sampler gap that rounding alone stays below, for each precision.
SYNC_TOLERANCE = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.12}
#: The size of a probe, for each engine.
PROBE_ANSWERS = 4
PROBE_TOKENS = 16


def _mean_gap(from_sampler: PerToken, from_policy: PerToken) -> float:
    gaps = [float(np.abs(one - other).sum()) for one, other in zip(from_sampler, from_policy, strict=True)]
    tokens = sum(len(answer) for answer in from_policy)
    return sum(gaps) / tokens


def log_prob_gap(samples: Sequence[Sequence[Trajectory]], outputs: Sequence[Sequence[AnswerOutput]]) -> float:
    """Return the sampler gap, given the samples and the policy's outputs for them."""
    return _mean_gap(sampled_log_probs(samples), per_token(outputs))


def sync_tolerance(context: Context) -> float:
    """Return the largest sampler gap that is allowed."""
    return context.cluster.roles.sampler.sync_tolerance or SYNC_TOLERANCE[context.precision]


def require_small_gap(context: Context, gap: float) -> None:
    """Raise a `RunError` if the sampler gap is more than rounding explains."""
    limit = sync_tolerance(context)
    if not np.isfinite(gap):
        raise RunError("The policy's log-probs are NaN or infinite. Lower the learning rate, or raise `precision`.")
    if gap > limit:
        raise RunError(
            f"The sampler is stale: its log-probs differ from the policy's by {gap:.4f} a token, and rounding explains "
            f"at most {limit:g}. Try roles.sampler.sync: store, or roles.sampler.engine: builtin. If this model is "
            "known to round badly, raise roles.sampler.sync_tolerance."
        )


class WeightSync:
    """Keeps the sampler's weights equal to the policy's during RL, and measures the sampler gap in every step.

    The gap comes from the first of these that the step has:

    1. A probe. Answers that were sampled ahead come from older weights, so each engine writes a few new tokens.
    2. The policy's pass over the step's answers, before it learns from them.
    3. The policy's update, in a step that leaves that pass out.
    """

    def __init__(self, context: Context, models: Mapping[str, Any], waits: WaitClock) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.sampler = models["sampler"]
        self.policy = models["policy"]
        self.waits = waits
        self.prompts = context.training_data("prompts")
        #: The step whose weights the sampler holds.
        self._synced_step: int | None = None
        self._probe: Pending[float] | None = None
        #: The sampler gap of the current step. It is 0 until it has been measured.
        self.gap = 0.0

    def send(self, step: int) -> None:
        """Give the sampler the policy's weights at the start of a step."""
        self.gap = 0.0
        self.ensure_synced(step)
        if self.ppo.max_staleness:
            self._probe = self._start_probe(step)

    def ensure_synced(self, step: int) -> None:
        """Send the weights unless the sampler holds them already."""
        if self._synced_step != step:
            self.context.report.emit("activity", name="syncing weights")
            self.sampler.load_weights(self.policy)
            self._synced_step = step

    def forget(self) -> None:
        """Note that the sampler may have dropped its weights, as it does when it sleeps while a reward model scores."""
        self._synced_step = None

    def check_probe(self) -> None:
        """Wait for the step's probe, if it has one, and stop the run if the sampler is stale."""
        if self._probe:
            self._check(self.waits.wait_for(self._probe.result))

    def check_experience(self, experience: Experience) -> None:
        """In a step with no probe, compare the sampler's log-probs with those of the policy's pass, if it made one."""
        if experience.has_policy_pass and not self._probe:
            self._check(_mean_gap(experience.sampled_log_probs, experience.old_log_probs))

    def check_update(self, update_metrics: Mapping[str, float]) -> None:
        """In a step with neither a probe nor a pass, check the gap that the update has measured."""
        if "sampler_gap" in update_metrics:
            self._check(update_metrics["sampler_gap"])

    def _check(self, gap: float) -> None:
        require_small_gap(self.context, gap)
        self.gap = gap

    def _start_probe(self, step: int) -> Pending[float]:
        """Have each engine write a few tokens. The result is the largest sampler gap of any engine."""
        engines = len(self.sampler.ranks)
        records = self.prompts.take([step % len(self.prompts)]) * engines
        requests = requests_for(records, 0, PROBE_ANSWERS, step)
        options = SamplingOptions(min(PROBE_TOKENS, self.ppo.max_new_tokens), self.ppo.temperature, [])

        def largest_gap(samples: Samples) -> float:
            outputs = self.policy.infer(as_groups(records, samples), self.ppo.temperature).result()
            gaps = [log_prob_gap([answers], [output]) for answers, output in zip(samples, outputs, strict=True)]
            return float(np.max(gaps))

        return self.sampler.start(requests, options).then(largest_gap)
