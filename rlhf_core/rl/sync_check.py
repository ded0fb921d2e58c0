"""Asking the sampler for answers, and proving that it holds the weights that it should."""

import os
from collections.abc import Sequence

import numpy as np

from ..datasets.prepared import Record
from ..errors import RunError
from ..stage_inputs.context import Context
from ..trajectories import Group, SamplingRequest, Trajectory
from ..workers.specs import AnswerOutput

#: The mean absolute log-prob gap, per token, that rounding alone stays below.
SYNC_TOLERANCE = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.12}


def requests_for(records: Sequence[Record], first: int, samples: int, *seed: int) -> list[SamplingRequest]:
    """Make a sampling request for each prompt. Seeds come from `seed` and the prompt's number, not from the worker."""
    seeds = (np.random.SeedSequence([*seed, first + i]).generate_state(samples).tolist() for i in range(len(records)))
    return [
        SamplingRequest(r.group.prompt, own, r.prompt, r.tools, r.fields) for r, own in zip(records, seeds, strict=True)
    ]


def _as_group(record: Record, drawn: Sequence[Trajectory]) -> Group:
    """Make a group. Where its episodes began differently, the rest of each prompt leads its answer, untrained."""
    prompts = [each.prompt or record.group.prompt for each in drawn]
    shared = list(os.path.commonprefix(prompts))  # noqa: RUF071 (of lists)
    if not shared:
        raise RunError("Two episodes of one prompt begin with different roles, so they cannot be compared.")
    rests = [prompt[len(shared) :] for prompt in prompts]
    if not any(rests) and all(each.trained is None for each in drawn):
        return Group(shared, [each.tokens for each in drawn])
    answers, masks = [], []
    for rest, each in zip(rests, drawn, strict=True):
        answers.append(np.concatenate([np.array(rest, dtype=np.int32), each.tokens]))
        masks.append(np.concatenate([np.zeros(len(rest), dtype=bool), each.mask]))
    return Group(shared, answers, masks)


def as_groups(records: Sequence[Record], samples: Sequence[Sequence[Trajectory]]) -> list[Group]:
    return [_as_group(record, drawn) for record, drawn in zip(records, samples, strict=True)]


def log_prob_gap(samples: Sequence[Sequence[Trajectory]], outputs: Sequence[Sequence[AnswerOutput]]) -> float:
    """The mean gap between the sampler's log-probs and the policy's for the same tokens."""
    theirs = [sample.log_probs for drawn in samples for sample in drawn]
    ours = [output.tokens for group in outputs for output in group]
    gaps = [float(np.abs(one - other).sum()) for one, other in zip(theirs, ours, strict=True)]
    return sum(gaps) / sum(map(len, ours))


def prove_sync(
    context: Context, samples: Sequence[Sequence[Trajectory]], outputs: Sequence[Sequence[AnswerOutput]]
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
