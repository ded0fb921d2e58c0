"""Trying the user's loss and advantage functions on made-up answers, so that a mistake shows before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..config.params import DpoSettings
from ..config.ppo import PpoSettings
from ..errors import InputError, RunError
from ..modeling.networks import Output
from ..modeling.packing import Batch, pack
from ..runtime.functions import forget_files
from ..trajectories import Group
from .advantages import token_rewards
from .objectives import Preference
from .rl_objectives import PolicyGradient, estimate_advantages
from .selection import preference_loss, rl_function


def _made_up(prompts: int, answers: int) -> tuple[Batch, torch.Tensor]:
    """A batch and its log-probs. The answers differ in length, and there are more tokens in each than answers."""
    lengths = iter(range(prompts * answers + 1, 2 * prompts * answers + 1))
    groups = [Group([0], [[0] * next(lengths) for _ in range(answers)]) for _ in range(prompts)]
    batch = pack(groups, torch.device("cpu"))
    return batch, torch.linspace(-2.0, -0.5, len(batch.targets), requires_grad=True)


@contextmanager
def _as_trial() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(f"{error} That was a trial on made-up numbers, before any training.") from None
    finally:
        forget_files()


@_as_trial()
def try_preference_loss(root: Path, dpo: DpoSettings) -> None:
    batch, log_probs = _made_up(prompts=3, answers=2)
    objective = Preference(*preference_loss(root, dpo), dpo, pairs=3, chosen_tokens=sum(batch.lengths()[0::2]))
    objective(Output(log_probs), batch, {"reference": 1.01 * batch.per_answer(log_probs.detach())})


@_as_trial()
def try_rl_functions(root: Path, ppo: PpoSettings) -> None:
    batch, log_probs = _made_up(prompts=2, answers=ppo.samples)
    numbers, mask = log_probs.detach(), batch.mask()
    rewards = torch.linspace(0.1, 0.9, len(mask))
    per_token = token_rewards(rewards, batch.padded(-0.01 * numbers), mask, ppo.first_kl_coef)
    others = {
        "values": 0.5 * mask if ppo.needs.critic else None,
        "old_log_probs": batch.padded(numbers),
        "teacher_log_probs": batch.padded(0.9 * numbers) if ppo.needs.teacher else None,
    }
    advantages = estimate_advantages(rl_function(root, ppo, "advantage"), ppo, rewards, per_token, mask, **others)
    given = dict.fromkeys(("old_log_probs", "sampled_log_probs", "reference_log_probs"), 1.01 * numbers)
    objective = PolicyGradient(rl_function(root, ppo, "loss"), ppo, len(numbers), len(mask))
    objective(Output(log_probs), batch, {**given, "advantages": advantages[mask]})
