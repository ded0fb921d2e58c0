"""Asking the sampler for answers, and proving that it holds the weights that it should."""

from collections.abc import Sequence

import numpy as np

from ..datasets.prepared import Record
from ..errors import RunError
from ..modeling.groups import Group, Request, Sample
from ..workers.specs import AnswerOutput
from .context import Context

#: The mean absolute log-prob gap, per token, that rounding alone stays below.
SYNC_TOLERANCE = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.12}


def requests_for(records: Sequence[Record], first: int, samples: int, *seed: int) -> list[Request]:
    """Make a sampling request for each prompt. Seeds come from `seed` and the prompt's number, not from the worker."""
    return [
        Request(record.group.prompt, np.random.SeedSequence([*seed, first + i]).generate_state(samples).tolist())
        for i, record in enumerate(records)
    ]


def as_groups(records: Sequence[Record], samples: Sequence[Sequence[Sample]]) -> list[Group]:
    return [Group(r.group.prompt, [s.tokens for s in drawn]) for r, drawn in zip(records, samples, strict=True)]


def log_prob_gap(samples: Sequence[Sequence[Sample]], outputs: Sequence[Sequence[AnswerOutput]]) -> float:
    """The mean gap between the sampler's log-probs and the policy's for the same tokens."""
    theirs = np.concatenate([sample.log_probs for drawn in samples for sample in drawn])
    ours = np.concatenate([output.tokens for group in outputs for output in group])
    return float(np.abs(theirs - ours).mean())


def prove_sync(
    context: Context, samples: Sequence[Sequence[Sample]], outputs: Sequence[Sequence[AnswerOutput]]
) -> float:
    """Check that the sampler's log-probs match the policy's. Returns the mean gap."""
    return require_small_gap(context, log_prob_gap(samples, outputs))


def sync_tolerance(context: Context) -> float:
    return context.cluster.roles.sampler.sync_tolerance or SYNC_TOLERANCE[context.precision]


def require_small_gap(context: Context, gap: float) -> float:
    limit = sync_tolerance(context)
    if not np.isfinite(gap):
        raise RunError("The policy's log-probs are NaN or infinite. Lower the learning rate, or raise `precision`.")
    if gap > limit:
        raise RunError(
            f"The sampler is stale: its log-probs differ from the policy's by {gap:.4f} a token, and rounding explains "
            f"at most {limit:g}. Try roles.sampler.sync: store, or roles.sampler.engine: builtin. If this model is "
            "known to round badly, raise roles.sampler.sync_tolerance."
        )
    return gap
