"""On-policy distillation (Agarwal et al. 2024): the policy samples, and a teacher scores each of its tokens."""

from torch import Tensor

from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(teacher_log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return the teacher's log-prob minus the policy's. In expectation, that minimises the reverse KL at each token."""
    return teacher_log_probs - old_log_probs
