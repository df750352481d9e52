"""Softmax times embedding, without the rows × V tensor in between."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Soft, Tables, wide
from aelfast.ops import _checks
from aelfast.ops._registry import Op, asked, filled, through_formula

_Four = tuple[Tensor, Tensor, Tensor, Tensor]


def approximate_embedding(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None = None, *, temperature: float = 1.0
) -> Tensor:
    """softmax((hidden @ weight.T + bias) / temperature) @ embedding.

    Takes hidden (..., H), weight (V, H), embedding (V, D) and bias (V,). Returns (..., D).
    """
    rows, tables = checked_tables(hidden, weight, embedding, bias, temperature)
    if torch.is_grad_enabled() and kernels.keeps_probabilities(rows, tables.weight):
        expected = reference.approximate_embedding(rows, *tables)
    else:
        # A copy, since the backward pass reads the original and the caller may write to the result.
        expected = soft_embed(rows, *tables)[0].to(rows.dtype, copy=True)
    return _checks.as_given(expected, hidden)


def checked_tables(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    temperature: float,
    name: str = "hidden",
) -> tuple[Tensor, Tables]:
    rows, weight, bias = _checks.projection(hidden, weight, bias, (name, "weight", "bias"))
    embedding = _checks.operand("embedding", embedding, (weight.shape[0], None), name, rows, table=True)
    if embedding.shape[1] == 0:
        raise _checks.ArgumentError(f"embedding of shape {tuple(embedding.shape)} is empty")
    return rows, Tables(weight, embedding, bias, _checks.inverse(temperature))


def _soft_embed(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None, scale: float
) -> _Four:
    if len(hidden) == 0:
        return _empty_soft(hidden, weight, embedding)
    return kernels.sweeps(hidden, embedding.shape[1]).soft_embed(
        hidden, Tables(weight, embedding, bias, scale)
    )


def _empty_soft(hidden: Tensor, weight: Tensor, embedding: Tensor, *_: Any) -> _Four:
    expected = hidden.new_empty(hidden.shape[0], embedding.shape[1], dtype=wide(hidden.dtype))
    top = hidden.new_empty(hidden.shape[0], dtype=torch.int64)
    return expected, torch.empty_like(expected), top, expected.new_empty(hidden.shape[0])


def _soft_embed_backward(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    scale: float,
    soft: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> _Four:
    tables = Tables(weight, embedding, bias, scale)
    if len(hidden) == 0:
        return tuple(part.zero_() for part in _empty_gradients(hidden, *tables, soft, grad, needs))  # type: ignore[return-value]
    back_end = kernels.sweeps(hidden, embedding.shape[1])
    return filled(back_end.soft_embed_backward(hidden, tables, Soft(*soft), grad, needs), hidden)


def _empty_gradients(*args: Any) -> _Four:
    pairs = zip(args[:4], args[-1], strict=True)
    return filled(tuple(like.new_empty(like.shape) if need else None for like, need in pairs), args[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Four) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.scale = inputs[4]


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:4]
    inputs, soft, grad = saved[:4], saved[4:], grad.to(saved[0].dtype)
    if torch.is_grad_enabled():
        return *through_formula(
            partial(reference.approximate_embedding, scale=ctx.scale), inputs, needs, grad
        ), None
    return *asked(soft_embed_backward(*inputs, ctx.scale, soft, grad, needs), needs), None


soft_embed = Op(_soft_embed, _empty_soft)
soft_embed_backward = Op(_soft_embed_backward, _empty_gradients)
soft_embed.differentiate(_save, _backward)
