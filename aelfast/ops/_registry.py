"""Registration with torch.library, and what the ops' autograd formulas share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aelfast.kernels.interface import Gradients

_LIBRARY = torch.library.Library("aelfast", "FRAGMENT")


def define(kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `kernel`, whose annotations give the schema, as torch.ops.aelfast.<its name>.

    torch.library.custom_op would do the same, but imports the whole compiler on an op's first call.
    """
    name = kernel.__name__.lstrip("_")
    schema = torch.library.infer_schema(kernel, mutates_args=())
    _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.aelfast, name).default


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)


def filled(gradients: Gradients, like: Tensor) -> Any:
    """An op cannot return None, so an empty tensor stands in for a gradient that nobody asked for."""
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def asked(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    """Undo `filled`."""
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))


def through_formula(
    formula: Callable[..., Any], inputs: Sequence[Tensor | None], needs: Sequence[bool], upstream: Any
) -> Gradients:
    """Gradients that can be differentiated again, as create_graph=True asks, from the plain `formula`."""
    # Aliases keep the two roles of a tied table apart.
    aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need and alias is not None]
    with torch.autocast(wanted[0].device.type, enabled=False):
        found = iter(
            torch.autograd.grad(formula(*aliases), wanted, upstream, create_graph=True, allow_unused=True)
        )
    return tuple(next(found) if need else None for need in needs)
