"""The teacher of on-policy distillation."""

from collections.abc import Sequence
from pathlib import Path

from ..config.params import Params
from ..datasets.render.renderer import load_tokenizer
from ..errors import InputError
from ..models.building import model_class
from ..models.files import find_model, load_config
from ..rewards.totals import Reward
from ..stage_inputs.model_locations import teacher_of
from .experience import PerToken


def check_teacher(root: Path, params: Params, student: Path) -> None:
    """Refuse a teacher that is no language model, or that would read the student's token ids as other text."""
    where = f"ppo.teacher: {params.ppo.teacher}"
    teacher = find_model(root, teacher_of(params))
    model_class(load_config(teacher, where), "policy", where)

    student_ids = load_tokenizer(student).get_vocab()
    teacher_ids = load_tokenizer(teacher).get_vocab()
    mismatches = [token for token, number in student_ids.items() if teacher_ids.get(token) != number]
    if mismatches:
        example = min(mismatches, key=student_ids.get)
        raise InputError(
            f"{where}: it scores the policy's own tokens, but {len(mismatches)} of those are others in its vocabulary, "
            f"such as {example!r}. Choose a teacher with the same tokenizer."
        )


def with_teacher(
    rewards: Sequence[Reward], sampled_log_probs: PerToken, teacher_log_probs: PerToken, is_total: bool
) -> list[Reward]:
    """Add the part `teacher` to each reward: the mean, over the tokens, of the teacher's log-prob less the sampler's.

    With `is_total`, the run has no other reward, and this part also becomes the total.
    """
    extended = []
    for reward, from_sampler, from_teacher in zip(rewards, sampled_log_probs, teacher_log_probs, strict=True):
        mean = float((from_teacher - from_sampler).mean())
        total = mean if is_total else reward.total
        extended.append(Reward(total, reward.parts | {"teacher": mean}))
    return extended
