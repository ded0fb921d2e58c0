"""Calls a loss or an advantage function, whether built in or the user's, and checks what it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..runtime.functions import NamedFunction


def call_checked(
    function: NamedFunction,
    arguments: Mapping[str, Any],
    shapes: Mapping[str, torch.Size],
    log_probs: Tensor | None = None,
) -> Tensor:
    """Call a function with those of the arguments that it names, and check that it returns a finite tensor.

    `shapes` lists the shapes that it may return, such as `{"answer": (8,), "token": (8, 16)}`. For a loss, pass the
    policy's `log_probs`: the gradient towards them must be finite too. If the arguments have a `mask`, the result has
    one value for each token, and its padding is set to 0.
    """
    result = _call_on_copies(function, arguments, log_probs)
    _check_shape(function, result, shapes)

    if "mask" in arguments:
        if result.dim() == 1:
            result = result[:, None]
        result = result.where(arguments["mask"], 0)

    must_be_finite = {"a value": result}
    if log_probs is not None:
        must_be_finite["a gradient"] = _gradient(function, result, log_probs)
    for description, values in must_be_finite.items():
        # If the inputs are not finite either, the model is at fault, and the stage reports that.
        if not values.isfinite().all() and _are_finite(arguments):
            raise RunError(f"The {function} gave {description} that is NaN or infinite, so the stage cannot go on.")
    return result


def _call_on_copies(function: NamedFunction, arguments: Mapping[str, Any], log_probs: Tensor | None) -> Any:
    """Call the function on copies of the tensors, so that it may change them in place."""
    copies = dict(arguments)
    for name, value in function.arguments(arguments).items():
        if isinstance(value, Tensor):
            copies[name] = value.clone()

    # Tensors that the function creates must be on the same device as its arguments.
    device = "cpu" if log_probs is None else log_probs.device
    with torch.device(device):
        return function(**copies)


def _check_shape(function: NamedFunction, result: Any, shapes: Mapping[str, torch.Size]) -> None:
    if not isinstance(result, Tensor):
        returned = f"a {type(result).__name__}"
    elif result.shape not in shapes.values():
        returned = f"the shape {tuple(result.shape)}"
    else:
        return
    expected = " or ".join(f"for each {unit}, here {tuple(shape)}" for unit, shape in shapes.items())
    raise InputError(f"The {function} returned {returned}, but must return a tensor with one value {expected}.")


def _gradient(function: NamedFunction, loss: Tensor, log_probs: Tensor) -> Tensor:
    """Return the gradient of the summed loss towards the log-probs, and keep the graph for the real backward pass."""
    try:
        return torch.autograd.grad(loss.sum(), log_probs, retain_graph=True)[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = first_line(error)
        raise InputError(f"The {function} has no gradient towards the policy's log-probs ({cause}).") from None


def _are_finite(arguments: Mapping[str, Any]) -> bool:
    return all(value.isfinite().all() for value in arguments.values() if isinstance(value, Tensor))
