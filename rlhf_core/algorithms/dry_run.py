"""Tries the user's loss and advantage functions on made-up answers, so that a mistake shows before any training."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..config.params import DpoSettings
from ..config.ppo import PpoSettings
from ..errors import InputError, RunError
from ..modeling.networks import NetworkOutput
from ..modeling.packing import Batch, pack
from ..runtime.functions import forget_files
from ..trajectories import Group
from .advantages import token_rewards
from .objectives import PreferenceObjective
from .rl_objectives import PolicyGradient, estimate_advantages
from .selection import preference_loss, rl_function


def _made_up_batch(prompts: int, answers_per_prompt: int) -> tuple[Batch, torch.Tensor]:
    """Return a batch and its log-probs.

    The answers differ in length, and each has more tokens than the batch has answers. So a function that mixes up two
    dimensions returns a wrong shape.
    """
    length = prompts * answers_per_prompt
    groups = []
    for _ in range(prompts):
        answers = []
        for _ in range(answers_per_prompt):
            length += 1
            answers.append([0] * length)
        groups.append(Group([0], answers))

    batch = pack(groups, torch.device("cpu"))
    log_probs = torch.linspace(-2.0, -0.5, len(batch.targets), requires_grad=True)
    return batch, log_probs


@contextmanager
def _dry_run() -> Iterator[None]:
    """Report a failure as a mistake in the input, and afterwards drop any state that the user's file has kept."""
    try:
        yield
    except RunError as error:
        raise InputError(f"{error} That was a trial on made-up numbers, before any training.") from None
    finally:
        forget_files()


@_dry_run()
def try_preference_loss(root: Path, dpo: DpoSettings) -> None:
    """Call the function of `dpo.loss` once. Raises `InputError` if it does not work."""
    batch, log_probs = _made_up_batch(prompts=3, answers_per_prompt=2)
    loss, needs = preference_loss(root, dpo)
    objective = PreferenceObjective(loss, needs, dpo, pairs=3, chosen_tokens=sum(batch.lengths()[0::2]))
    reference = 1.01 * batch.per_answer(log_probs.detach())
    objective(NetworkOutput(log_probs), batch, {"reference": reference})


@_dry_run()
def try_rl_functions(root: Path, ppo: PpoSettings) -> None:
    """Call the advantage function and the RL loss once each. Raises `InputError` if one does not work."""
    batch, log_probs = _made_up_batch(prompts=2, answers_per_prompt=ppo.group_size)
    fixed_log_probs = log_probs.detach()
    mask = batch.mask()
    rewards = torch.linspace(0.1, 0.9, len(mask))
    kl = batch.padded(-0.01 * fixed_log_probs)

    advantages = estimate_advantages(
        rl_function(root, ppo, "advantage"),
        ppo,
        rewards,
        token_rewards(rewards, kl, mask, ppo.first_kl_coef),
        mask,
        values=0.5 * mask if ppo.needs.critic else None,
        old_log_probs=batch.padded(fixed_log_probs),
        teacher_log_probs=batch.padded(0.9 * fixed_log_probs) if ppo.needs.teacher else None,
    )

    other_log_probs = 1.01 * fixed_log_probs
    inputs = {
        "old_log_probs": other_log_probs,
        "sampled_log_probs": other_log_probs,
        "reference_log_probs": other_log_probs,
        "advantages": advantages[mask],
    }
    objective = PolicyGradient(rl_function(root, ppo, "loss"), ppo, tokens=len(log_probs), answers=len(mask))
    objective(NetworkOutput(log_probs), batch, inputs)
