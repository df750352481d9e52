"""Softmax times embedding, without the rows × V tensor in between."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Options, Soft, Tables, wide
from aelfast.ops import _checks
from aelfast.ops._options import gumbel_seeds, options_of
from aelfast.ops._registry import Op, asked, through_formula, zero_gradients

_Four = tuple[Tensor, Tensor, Tensor, Tensor]
_Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def approximate_embedding(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    gumbel: bool = False,
    straight_through: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """softmax((hidden @ weight.T + bias) / temperature) @ embedding.

    Takes hidden (..., H), weight (V, H), embedding (V, D) and bias (V,). Returns (..., D).

    Before the temperature, the logits become softcap * tanh(logits / softcap), and then `gumbel` adds fresh
    Gumbel noise from `generator` to each. `straight_through` gives the top word's embedding, with the
    gradients of the soft result.
    """
    rows, weight, embedding, bias = checked_tables(hidden, weight, embedding, bias)
    seeds = gumbel_seeds(rows.shape[:1], rows.device, generator) if gumbel else None
    found = soft_embed(rows, weight, embedding, bias, options_of(temperature, softcap, seeds), rows.dtype)
    result = reference.straight_through(found[0], embedding, found[3]) if straight_through else found[0]
    return _checks.as_given(result, hidden)


def checked_tables(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None, name: str = "hidden"
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    rows, weight, bias = _checks.projection(hidden, weight, bias, (name, "weight", "bias"))
    embedding = _checks.operand("embedding", embedding, (weight.shape[0], None), name, rows, table=True)
    if embedding.shape[1] == 0:
        raise _checks.ArgumentError(f"embedding of shape {tuple(embedding.shape)} is empty")
    return rows, weight, embedding, bias


def _soft_embed(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
) -> _Five:
    """The expected embedding in `dtype`, which the caller may write to, and then the fields of `Soft`."""
    if hidden.shape[0] == 0:
        return _empty_soft(hidden, weight, embedding, bias, options, dtype)
    soft = kernels.sweeps(hidden).soft_embed(hidden, Tables(weight, embedding, bias, options))
    return soft.expected.to(dtype=dtype, copy=True), *soft


def _empty_soft(hidden: Tensor, weight: Tensor, embedding: Tensor, *args: Any) -> _Five:
    expected = hidden.new_empty(hidden.shape[0], embedding.shape[1], dtype=wide(hidden.dtype))
    top, lse = hidden.new_empty(hidden.shape[0], dtype=torch.int64), expected.new_empty(hidden.shape[0])
    return torch.empty_like(expected, dtype=args[-1]), expected, torch.empty_like(expected), top, lse


def _soft_embed_backward(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    options: Options,
    soft: Sequence[Tensor],
    grad: Tensor,
    needs: Sequence[bool],
) -> _Four:
    if hidden.shape[0] == 0:
        return zero_gradients((hidden, weight, embedding, bias), needs)  # type: ignore[return-value]
    tables = Tables(weight, embedding, bias, options)
    return kernels.sweeps(hidden).soft_embed_backward(hidden, tables, Soft(*soft), grad, needs)  # type: ignore[return-value]


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Five) -> None:
    soft = output[1:]
    ctx.save_for_backward(*inputs[:4], *soft)
    ctx.mark_non_differentiable(*soft)
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:4]
    inputs, soft, dtype = saved[:4], saved[4:], saved[0].dtype
    grad = grad if grad.dtype == dtype else grad.to(dtype)
    if torch.is_grad_enabled():
        formula = partial(reference.approximate_embedding, options=ctx.options)
        return *through_formula(formula, inputs, needs, grad), None, None
    return *asked(soft_embed_backward(*inputs, ctx.options, soft, grad, needs), needs), None, None


soft_embed = Op(_soft_embed, _empty_soft)
soft_embed_backward = Op(_soft_embed_backward, lambda *args: zero_gradients(args[:4], args[-1]))
soft_embed.differentiate(_save, _backward)
