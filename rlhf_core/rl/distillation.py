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
from ..trajectories import Trajectory
from ..workers.specs import AnswerOutput


def check_teacher(root: Path, params: Params, student: Path) -> None:
    """Refuse a teacher that is no language model, or that would read the student's token ids as other text."""
    folder, where = find_model(root, teacher_of(params)), f"ppo.teacher: {params.ppo.teacher}"
    config = load_config(folder, where)
    model_class(config, "policy", where)
    ours, theirs = (load_tokenizer(each).get_vocab() for each in (student, folder))
    if unlike := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise InputError(
            f"{where}: it scores the policy's own tokens, but {len(unlike)} of those are others in its vocabulary, "
            f"such as {min(unlike, key=ours.get)!r}. Choose a teacher with the same tokenizer."
        )


def with_teacher(
    rewards: Sequence[Reward],
    samples: Sequence[Sequence[Trajectory]],
    outputs: Sequence[Sequence[AnswerOutput]],
    is_total: bool,
) -> list[Reward]:
    """Add the part `teacher`: an answer's mean of the teacher's log-probs less the sampler's."""
    pairs = (pair for drawn, scored in zip(samples, outputs, strict=True) for pair in zip(drawn, scored, strict=True))
    means = [float((output.tokens - sample.log_probs).mean()) for sample, output in pairs]
    return [
        Reward(mean if is_total else reward.total, reward.parts | {"teacher": mean})
        for reward, mean in zip(rewards, means, strict=True)
    ]
