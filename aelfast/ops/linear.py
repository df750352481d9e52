"""The recurrences' batched matmuls. On a CPU our kernel gives a row the same bits in any batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast import kernels
from aelfast.ops._registry import Op


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear on checked arguments of one dtype: input (M, K), weight (N, K), bias (N,)."""
    if kernels.takes_linear(input.device, input.dtype):
        return native_linear(input, weight, bias)
    if bias is not None and kernels.pads_linear(input, weight.shape[0]):
        return _padded_linear(input, weight, bias)
    return F.linear(input, weight, bias)


def _padded_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Inputs are padded with ones, so the bias is a column of the weight and its gradient needs no sum."""
    extra = 8 - input.shape[1] % 8
    columns = weight, bias[:, None], weight.new_zeros(weight.shape[0], extra - 1)
    return F.linear(F.pad(input, (0, extra), value=1.0), torch.cat(columns, 1))


def _native_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return kernels.native.linear(input, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    needs = ctx.needs_input_grad
    return (
        linear(grad, weight.T) if needs[0] else None,
        linear(grad.T, input.T) if needs[1] else None,
        grad.sum(0) if needs[2] else None,
    )


native_linear = Op(_native_linear, lambda input, weight, _: input.new_empty(input.shape[0], weight.shape[0]))
native_linear.differentiate(_save, _backward)
