"""Selecting distinct rows, and putting them back. Each is the other's backward pass."""

from typing import Any

import torch
from torch import Tensor


def select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """tensor[rows]. As no row repeats, its gradient is copied, which is quicker than adding it up."""
    return _SelectRows.apply(tensor, rows) if tensor.requires_grad else tensor.index_select(0, rows)


def spread_rows(selected: Tensor, rows: Tensor, count: int) -> Tensor:
    """`count` rows, with `selected` at `rows` and zeros elsewhere."""
    return selected.new_zeros(count, *selected.shape[1:]).index_copy_(0, rows, selected)


class _SelectRows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, rows: Tensor) -> Tensor:
        return tensor.index_select(0, rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.count = inputs[0].shape[0]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return spread_rows(grad, ctx.saved_tensors[0], ctx.count), None
