"""The four sweeps on packed tables. `pack` is a `Pack`, there is at least one row, and only `hidden` gets a
gradient. `PackedTables` has checked the arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Options, Pack, Soft, Tables
from aelfast.ops import _chosen_words
from aelfast.ops._registry import Op, through_formula

_Pair = tuple[Tensor, Tensor]
_Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _only_hidden(d_hidden: Tensor | None, others: int) -> tuple[Any, ...]:
    """The gradients of an op that takes `hidden`, some `others`, and then the pack."""
    return d_hidden, *(None,) * others, [None] * len(Pack._fields)


def _floats(hidden: Tensor, *shape: int) -> Tensor:
    return hidden.new_empty(hidden.shape[0], *shape, dtype=torch.float32)


def _choices(hidden: Tensor, *shape: int) -> _Pair:
    return _floats(hidden, *shape), _floats(hidden, *shape).long()


def _packed_soft_embed(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    scale: float,
    pack: Sequence[Tensor],
) -> _Six:
    """The expected embedding, which the caller may write to, then the fields of `Soft`, then the record."""
    tables = Tables(weight, embedding, bias, Options(scale))
    soft, record = kernels.packed_sweeps().soft_embed(hidden, tables, Pack(*pack))
    return soft.expected.to(dtype=hidden.dtype, copy=True), *soft, record


def _empty_soft(hidden: Tensor, weight: Tensor, embedding: Tensor, *args: Any) -> _Six:
    (lse, top), width = _choices(hidden), embedding.shape[1]
    record = _floats(hidden, kernels.packed_sweeps().record_size(Pack(*args[-1]), width))
    return (
        hidden.new_empty(hidden.shape[0], width),
        _floats(hidden, width),
        _floats(hidden, width),
        top,
        lse,
        record,
    )


def _packed_soft_embed_backward(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    scale: float,
    pack: Sequence[Tensor],
    soft: Sequence[Tensor],
    record: Tensor,
    grad: Tensor,
) -> Tensor:
    tables = Tables(weight, embedding, bias, Options(scale))
    return kernels.packed_sweeps().soft_embed_backward(hidden, tables, Pack(*pack), Soft(*soft), record, grad)


def _save_soft(ctx: Any, inputs: tuple[Any, ...], output: _Six) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:], *inputs[5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.scale = inputs[4]


def _soft_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    inputs, soft, record, pack = saved[:4], saved[4:8], saved[8], saved[9:]
    if grad is None:
        return _only_hidden(None, 4)
    if torch.is_grad_enabled():
        formula = partial(reference.approximate_embedding, options=Options(ctx.scale))
        return _only_hidden(through_formula(formula, inputs, ctx.needs_input_grad[:4], grad)[0], 4)
    return _only_hidden(packed_soft_embed_backward(*inputs, ctx.scale, pack, soft, record, grad), 4)


def _packed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, pack: Sequence[Tensor]
) -> _Pair:
    """Each row's loss, and that loss's gradient."""
    return kernels.packed_sweeps().cross_entropy(hidden, weight, bias, target, Pack(*pack))


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: _Pair) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.mark_non_differentiable(output[1])


def _loss_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    *inputs, target, d_rows = ctx.saved_tensors
    if torch.is_grad_enabled():
        formula = partial(reference.cross_entropy, target=target, smoothing=0.0)
        return _only_hidden(through_formula(formula, inputs, ctx.needs_input_grad[:3], grad)[0], 3)
    return _only_hidden(d_rows * grad[:, None], 3)


def _packed_topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int, pack: Sequence[Tensor]
) -> _Pair:
    return kernels.packed_sweeps().topk(hidden, weight, bias, k, Pack(*pack))


def _packed_sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor, pack: Sequence[Tensor]
) -> _Pair:
    return kernels.packed_sweeps().sample(hidden, weight, bias, scale, uniform, Pack(*pack))


def _save_choice(ctx: Any, inputs: tuple[Any, ...], output: _Pair) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.scale, ctx.others = inputs[3] if output[1].dim() == 1 else 1.0, len(inputs) - 2


def _choice_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    """On the dense kernels."""
    hidden, weight, bias, ids = ctx.saved_tensors
    ids, grad = (part.reshape(hidden.shape[0], -1) for part in (ids, grad))
    found = _chosen_words.gradients(
        hidden, weight, bias, Options(ctx.scale), ids, grad, ctx.needs_input_grad[:3]
    )
    return _only_hidden(found[0], ctx.others)


packed_soft_embed = Op(_packed_soft_embed, _empty_soft)
packed_soft_embed_backward = Op(
    _packed_soft_embed_backward, lambda hidden, *_: hidden.new_empty(hidden.shape)
)
packed_soft_embed.differentiate(_save_soft, _soft_backward)
packed_cross_entropy = Op(
    _packed_cross_entropy, lambda hidden, *_: (_floats(hidden), _floats(hidden, hidden.shape[1]))
)
packed_cross_entropy.differentiate(_save_loss, _loss_backward)
packed_topk = Op(_packed_topk, lambda hidden, weight, bias, k, pack: _choices(hidden, k))
packed_topk.differentiate(_save_choice, _choice_backward)
packed_sample = Op(_packed_sample, lambda hidden, *_: _choices(hidden))
packed_sample.differentiate(_save_choice, _choice_backward)
