"""The `Sweeps` on the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aelfast.kernels import chunked
from aelfast.kernels.interface import Gradients, Options, Soft, Tables
from aelfast.kernels.native.binding import allows_int8, matrix, row, run, table_fields, threads

# Each thread sums a gradient of `hidden` over its own words. This bounds the floats in all those sums.
_PARTIAL_SUMS = 1 << 25
_FEW_ROWS, _FEW_ROWS_FROM = 8, 1 << 18  # kFewRows, and the elements of the smallest weight that gains.


def _kernel(name: str, hidden: Tensor, weight: Tensor, *others: Tensor) -> str:
    """A few rows that train a weight get the kernel whose lanes lie along the width. Its last bits differ."""
    few = weight.requires_grad and hidden.shape[0] <= _FEW_ROWS and weight.numel() >= _FEW_ROWS_FROM
    return f"few_{name}" if few and all(table.dtype == hidden.dtype for table in (weight, *others)) else name


def empty_soft(hidden: Tensor, tables: Tables) -> Soft:
    rows = hidden.shape[0]
    expected = hidden.new_empty(rows, tables.embedding.shape[1], dtype=torch.float32)
    return Soft(
        expected,
        torch.empty_like(expected),
        hidden.new_empty(rows, dtype=torch.int64),
        expected.new_empty(rows),
    )


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    if not tables.options.only_scales:
        return chunked.soft_embed(hidden, tables)
    soft = empty_soft(hidden, tables)
    kernel = _kernel("soft_embed", hidden, *tables[:2])
    run(kernel, hidden.dtype, matrix(hidden), *table_fields(tables), *map(matrix, soft))
    return soft


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    if not tables.options.only_scales:
        return chunked.soft_embed_backward(hidden, tables, soft, grad, needs)
    if needs[0] and any(needs[1:]) and threads() * hidden.numel() > _PARTIAL_SUMS:
        # Asked for that gradient alone, the kernel takes the rows in blocks.
        d_hidden = _backward(hidden, tables, soft, grad, (True, False, False, False))[0]
        return d_hidden, *_backward(hidden, tables, soft, grad, (False, *needs[1:]))[1:]
    return _backward(hidden, tables, soft, grad, needs)


def _backward(hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]) -> Gradients:
    d_hidden, d_weight, d_embedding, d_bias = gradients = tuple(
        like.new_empty(like.shape) if need and like is not None else None
        for like, need in zip((hidden, *tables[:3]), needs, strict=True)
    )
    inputs = matrix(hidden), *table_fields(tables), *map(matrix, soft), matrix(grad)
    run(
        _kernel("soft_embed_backward", hidden, *tables[:2]),
        hidden.dtype,
        *inputs,
        matrix(d_hidden),
        matrix(d_weight),
        row(d_bias),
        matrix(d_embedding),
    )
    return gradients


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    narrow: bool = False,
) -> tuple[Tensor, Tensor, Gradients]:
    if options.scale != 1 or not options.only_scales:
        return chunked.cross_entropy(
            hidden, weight, bias, options, target, row_weight, smoothing, needs, narrow
        )
    losses, lse = row_weight.new_zeros(hidden.shape[0]), row_weight.new_zeros(hidden.shape[0])
    d_hidden = losses.new_zeros(hidden.shape) if needs[0] else None
    d_weight = (weight if narrow else losses).new_empty(weight.shape) if needs[1] else None
    d_bias = losses.new_empty(weight.shape[0]) if needs[2] else None
    inputs = matrix(hidden), matrix(weight), row(bias), 1.0, matrix(target), matrix(row_weight), smoothing
    outputs = matrix(losses), matrix(lse), matrix(d_hidden), matrix(d_weight), row(d_bias)
    run(_kernel("cross_entropy", hidden, weight), hidden.dtype, *inputs, allows_int8(), *outputs)
    return losses, lse, (d_hidden, d_weight, d_bias)


def choices(hidden: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int64)


log_probs, log_probs_backward = chunked.log_probs, chunked.log_probs_backward


def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    if not options.only_scales:
        return chunked.topk(hidden, weight, bias, options, k)
    chosen = choices(hidden, hidden.shape[0], k)
    run("topk", hidden.dtype, matrix(hidden), matrix(weight), row(bias), options.scale, *map(matrix, chosen))
    return chosen


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    if not options.only_scales:
        return chunked.sample(hidden, weight, bias, options, uniform)
    scale = options.scale
    chosen = choices(hidden, hidden.shape[0])
    run(
        "sample",
        hidden.dtype,
        matrix(hidden),
        matrix(weight),
        row(bias),
        scale,
        matrix(uniform),
        *map(matrix, chosen),
    )
    return chosen
