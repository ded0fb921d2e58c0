"""Calling a loss or an advantage function, built in or the user's, and checking what it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..runtime.functions import NamedFunction


def _gradient(function: NamedFunction, loss: Tensor, policy: Tensor) -> Tensor:
    try:
        return torch.autograd.grad(loss.sum(), policy, retain_graph=True)[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"The {function} has no gradient towards the policy's log-probs ({first_line(error)})."
        ) from None


def call_checked(
    function: NamedFunction, offered: Mapping[str, Any], shapes: Mapping[str, torch.Size], policy: Tensor | None = None
) -> Tensor:
    """Call `function`, which must return a finite tensor in one of `shapes`, by what each shape holds a value for.

    A loss must also have a finite gradient towards `policy`. Padding, which `offered["mask"]` marks, is not checked.
    """
    # It gets copies, which it may change in place, and the tensors that it makes land on the same device as those.
    copies = {name: x.clone() for name, x in function.arguments(offered).items() if isinstance(x, Tensor)}
    with torch.device("cpu" if policy is None else policy.device):
        result = function(**{**offered, **copies})
    if not isinstance(result, Tensor) or result.shape not in shapes.values():
        found = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        wanted = " or ".join(f"for each {unit}, here {tuple(shape)}" for unit, shape in shapes.items())
        raise InputError(f"The {function} returned {found}, but must return a tensor with one value {wanted}.")
    if "mask" in offered:
        result = (result[:, None] if result.dim() == 1 else result).where(offered["mask"], 0)
    checked = {"a value": result}
    if policy is not None:
        checked["a gradient"] = _gradient(function, result, policy)
    for what, values in checked.items():
        # Where the inputs are broken already, the model is at fault, and the stage says so.
        if not values.isfinite().all() and all(x.isfinite().all() for x in offered.values() if isinstance(x, Tensor)):
            raise RunError(f"The {function} gave {what} that is NaN or infinite, so the stage cannot go on.")
    return result
