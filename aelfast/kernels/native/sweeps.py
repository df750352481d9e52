"""The `Sweeps` on the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aelfast.kernels import chunked, rules
from aelfast.kernels.interface import FEW_ROWS, Gradients, LogProbs, Options, Soft, Tables, rounded
from aelfast.kernels.native.binding import (
    instruction_set,
    matrix,
    projection_fields,
    row,
    run,
    table_fields,
    threads,
)


def _kernel(name: str, options: Options, hidden: Tensor, weight: Tensor, *others: Tensor) -> str:
    few = rules.has_few_rows(hidden, weight, instruction_set()) and options.only_scales
    few = few and (options.scale == 1 or name != "cross_entropy")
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
    soft = empty_soft(hidden, tables)
    kernel = _kernel("soft_embed", tables.options, hidden, *tables[:2])
    run(kernel, hidden.dtype, matrix(hidden), *table_fields(tables), *map(matrix, soft))
    return soft


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    if needs[0] and any(needs[1:]) and threads() * hidden.numel() > rules.PARTIAL_SUMS:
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
        _kernel("soft_embed_backward", tables.options, hidden, *tables[:2]),
        hidden.dtype,
        *inputs,
        matrix(d_hidden),
        matrix(d_weight),
        row(d_bias),
        matrix(d_embedding),
    )
    return gradients


def _wide_gradients(hidden: Tensor, weight: Tensor, needs: Sequence[bool], narrow: bool) -> Gradients:
    """Room for those of (hidden, weight, bias). A `narrow` one is in the weight's dtype."""
    return (
        hidden.new_zeros(hidden.shape, dtype=torch.float32) if needs[0] else None,
        weight.new_empty(weight.shape, dtype=weight.dtype if narrow else torch.float32) if needs[1] else None,
        weight.new_empty(weight.shape[0], dtype=torch.float32) if needs[2] else None,
    )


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
    if options.top_p != 1:  # Only the gradient of a sampled word asks for this.
        return chunked.cross_entropy(
            hidden, weight, bias, options, target, row_weight, smoothing, needs, narrow
        )
    losses, lse = row_weight.new_zeros(hidden.shape[0]), row_weight.new_zeros(hidden.shape[0])
    d_hidden, d_weight, d_bias = _wide_gradients(hidden, weight, needs, narrow)
    inputs = matrix(hidden), *projection_fields(weight, bias, options), matrix(target), matrix(row_weight)
    outputs = matrix(losses), matrix(lse), matrix(d_hidden), matrix(d_weight), row(d_bias)
    run(
        _kernel("cross_entropy", options, hidden, weight),
        hidden.dtype,
        *inputs,
        smoothing,
        rules.allows_int8(),
        *outputs,
    )
    return losses, lse, (d_hidden, d_weight, d_bias)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    saved: Tensor | None = None,
) -> LogProbs:
    found = LogProbs.empty(hidden)
    inputs = matrix(hidden), *projection_fields(weight, bias, options), matrix(target)
    run("log_probs", hidden.dtype, *inputs, *map(matrix, found), matrix(saved))
    return found


def log_probs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    found: LogProbs,
    upstream: Sequence[Tensor],
    needs: Sequence[bool],
    saved: Tensor | None = None,
) -> Gradients:
    d_hidden, d_weight, d_bias = gradients = _wide_gradients(hidden, weight, needs, len(hidden) <= FEW_ROWS)
    inputs = (
        matrix(hidden),
        *projection_fields(weight, bias, options),
        *map(matrix, (target, *found, *upstream)),
    )
    outputs = matrix(d_hidden), matrix(d_weight), row(d_bias)
    run("log_probs_backward", hidden.dtype, *inputs, None, None, matrix(saved), rules.allows_int8(), *outputs)
    return rounded(gradients, (hidden, weight, bias))


def choices(hidden: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int64)


def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    chosen = choices(hidden, hidden.shape[0], k)
    run("topk", hidden.dtype, matrix(hidden), *projection_fields(weight, bias, options), *map(matrix, chosen))
    return chosen


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    chosen = choices(hidden, hidden.shape[0])
    kernel, nucleus = ("sample", ()) if options.top_p == 1 else ("sample_nucleus", (options.top_p,))
    inputs = matrix(hidden), *projection_fields(weight, bias, options), *nucleus, matrix(uniform)
    run(kernel, hidden.dtype, *inputs, *map(matrix, chosen))
    return chosen
