"""Argument checks and autocast. A back end gets raw pointers, so everything is settled here first."""

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class ArgumentError(ValueError, RuntimeError):
    """Bad arguments to an op. torch raises either of the two bases, so code that catches one still works."""


def _autocasting(tensor: Tensor) -> bool:
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in _FLOATS[:3]


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype in which a matmul would now run."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _autocasting(tensor) else tensor


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False) if _autocasting(tensor) else nullcontext()


def floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS or tensor.dim() == 0:
        found = (
            f"{tensor.dtype} {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        )
        raise ArgumentError(f"{name} must be a floating-point tensor of at least one dimension, not {found}")


def leading(name: str, tensor: Tensor) -> Tensor:
    """Check the argument that sets an op's dtype and device, and apply autocast to it."""
    floats(name, tensor)
    return autocast(tensor)


def expect(name: str, tensor: Tensor, shape: tuple[int | None, ...], lead_name: str, lead: Tensor) -> None:
    """Check a tensor's shape, in which None is any size, and that it is on the device of `lead`."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(tensor).__name__}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for have, want in zip(sizes, shape):  # noqa: B905
        fits = fits and (want is None or have == want)
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but needs ({wanted}) "
            f"to go with {lead_name} of shape {tuple(lead.shape)} and the other arguments"
        )
    if not (tensor.is_cpu and lead.is_cpu) and tensor.device != lead.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but {lead_name} is on {lead.device}")


def operand(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    lead_name: str,
    lead: Tensor,
    *,
    table: bool = False,
) -> Tensor:
    """Check a floating-point argument against `lead`, and apply autocast.

    A float32 `table` is left as it is under autocast: the kernels round it as they read, which saves a copy.
    """
    expect(name, tensor, shape, lead_name, lead)
    # Autocast has already given `lead` its dtype.
    if tensor.dtype == lead.dtype or (table and tensor.dtype == torch.float32 and _autocasting(lead)):
        return tensor
    tensor = autocast(tensor)
    if tensor.dtype != lead.dtype:
        raise ArgumentError(f"{name} is {tensor.dtype}, but {lead_name} is {lead.dtype}")
    return tensor


def projection(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str, str] = ("hidden", "weight", "bias"),
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check hidden (..., H), weight (V, H) and bias (V,). Returns them with `hidden` as (N, H)."""
    hidden = leading(names[0], hidden)
    weight = operand(names[1], weight, (None, hidden.shape[-1]), names[0], hidden, table=True)
    if weight.numel() == 0:
        raise ArgumentError(f"{names[1]} of shape {tuple(weight.shape)} is empty")
    if weight.requires_grad and not torch.is_grad_enabled():
        weight = weight.detach()  # A back end may choose its kernel by whether the weight is being trained.
    if bias is not None:
        bias = operand(names[2], bias, (weight.shape[0],), names[0], hidden, table=True)
    return hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1]), weight, bias


def expect_k(k: int, weight: Tensor) -> None:
    if not 0 <= k <= weight.shape[0]:
        raise ArgumentError(f"k={k} is out of range: weight has {weight.shape[0]} words")


def word_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int64, torch.int32, torch.int16, torch.uint8):
        raise ArgumentError(f"{name} must hold integer word ids, not {ids.dtype}")


def loss_arguments(target: Tensor, reduction: str, lead_name: str, lead: Tensor) -> None:
    """Check word ids `target` (...) against `lead` (..., H), and the `reduction`."""
    expect("target", target, tuple(lead.shape[:-1]), lead_name, lead)
    word_ids("target", target)
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def as_given(result: Tensor, hidden: Tensor) -> Tensor:
    """`result` (N, ...) with the leading dimensions that `hidden` (..., H) had."""
    return result if hidden.dim() == 2 else result.reshape((*hidden.shape[:-1], *result.shape[1:]))


def lengths_of(name: str, lengths: Tensor | list[int], lead_name: str, lead: Tensor) -> Tensor:
    """One integer for each row of `lead`, as int64 on its device."""
    lengths = torch.as_tensor(lengths, device=lead.device)
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise ArgumentError(f"{name} must hold integers, not {lengths.dtype}")
    expect(name, lengths, (lead.shape[0],), lead_name, lead)
    return lengths.long()


def inverse(temperature: float) -> float:
    if not isinstance(temperature, (float, int, Real)):
        raise ArgumentError(
            f"temperature must be a Python number, not a {type(temperature).__name__}; "
            "to learn one, divide hidden and bias by it"
        )
    if not 0 < temperature < math.inf:
        raise ArgumentError(f"temperature must be positive and finite, not {temperature}")
    return 1.0 / float(temperature)
