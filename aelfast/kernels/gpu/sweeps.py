"""The `Sweeps` protocol on Triton."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels import chunked
from aelfast.kernels.gpu import choose, launch, limits, merge, table
from aelfast.kernels.gpu.backward import backward_sweep
from aelfast.kernels.gpu.forward import forward_sweep
from aelfast.kernels.gpu.launch import Load, Plan, dense, streamable
from aelfast.kernels.gpu.tiles import LOG2_E, MAX_TILE, prepare_bias, record_size
from aelfast.kernels.interface import FEW_ROWS, Gradients, Soft, Tables

MAX_K = 64
SUMMARY_BYTES = 64 << 20  # Top-k and sampling take the rows in batches whose summaries fit this.


def supports(device: torch.device, dtype: torch.dtype, hidden_width: int, embedding_width: int) -> bool:
    """The limits are the same on every card that the dispatch sends here."""
    return limits.takes_sweep(dtype, hidden_width, embedding_width)


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    with torch.cuda.device_of(hidden):
        hidden = dense(hidden)
        weight, embedding, bias, scale = tables = stage(tables, hidden.dtype, len(hidden) > FEW_ROWS)
        rows, (words, width) = len(hidden), embedding.shape
        plan = soft_plan(tables, hidden.dtype, rows, summed=width)
        records = _floats(hidden, plan.splits, rows, record_size(width))
        forward_sweep[(plan.blocks,)](
            hidden, weight, embedding, bias, None, None, records, rows, words, scale, 0,
            **soft_constants(tables, plan),
        )  # fmt: skip
        top = hidden.new_empty(rows, dtype=torch.int64)
        soft = Soft(_floats(hidden, rows, width), _floats(hidden, rows, width), top, _floats(hidden, rows))
        merge.merge_expected[_merge_grid(rows, width)](
            records, hidden, embedding, embedding.stride(0), *soft, rows, plan.splits, width
        )
        return soft


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    for_hidden, for_weight, for_embedding, for_bias = needs
    weight_dtype, embedding_dtype, bias_dtype = (
        given.dtype if need and given is not None else None
        for given, need in zip(tables[:3], needs[1:], strict=True)
    )
    grad_hidden = grad_weight = grad_embedding = grad_bias = None
    with torch.cuda.device_of(hidden):
        hidden, grad, top, lse = dense(hidden), dense(grad), dense(soft.top), dense(soft.lse)
        weight, embedding, bias, scale = tables = stage(tables, hidden.dtype, len(hidden) > FEW_ROWS)
        rows, (words, width) = len(hidden), weight.shape
        terms = _floats(hidden, 4, _whole_tiles(rows)) if for_weight or for_bias else None
        if for_hidden or terms is not None:
            plan = soft_plan(tables, hidden.dtype, rows, summed=width, backward=True)
            records = _floats(hidden, plan.splits, rows, record_size(width))
            # Descending, it starts on the words that the forward sweep left in L2.
            backward_sweep[(plan.blocks,)](
                hidden, weight, embedding, bias, grad, dense(soft.expected), top, lse, None, records,
                rows, words, scale, 1, **soft_constants(tables, plan),
            )  # fmt: skip
            grad_hidden = torch.empty_like(hidden) if for_hidden else None
            merge.merge_backward[_merge_grid(rows, width)](
                records, hidden, weight, weight.stride(0), top, lse, grad_hidden, terms,
                rows, plan.splits, scale, width,
            )  # fmt: skip
        if terms is not None:
            grad_weight, grad_bias = _table_gradients(
                table.SOFT_WEIGHT.value, hidden, tables, grad, terms, weight_dtype, bias_dtype
            )
        if for_embedding:
            if terms is None:
                terms = F.pad(lse * LOG2_E.value, (0, _whole_tiles(rows) - rows), value=torch.inf)
            grad_embedding, _ = _table_gradients(
                table.SOFT_EMBEDDING.value, hidden, tables, grad, terms, embedding_dtype, None
            )
    return grad_hidden, grad_weight, grad_embedding, grad_bias


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    narrow: bool = False,
) -> tuple[Tensor, Tensor, Gradients]:
    for_hidden, for_weight, for_bias = needs
    weight_dtype = weight.dtype if narrow else torch.float32
    grad_weight = grad_bias = None
    with torch.cuda.device_of(hidden):
        hidden, target, smoothing = dense(hidden), dense(target), float(smoothing)
        weight, bias = _stage_table(weight, hidden), stage_bias(bias, weight, 1.0)
        rows, (words, width) = len(hidden), weight.shape
        summed = width if for_hidden else 0
        load = Load(hidden.dtype, (width,), ((width, weight.dtype),), summed)
        tiling, splits, blocks, _ = launch.plan(load, hidden.device, rows, words)
        records = _floats(hidden, splits, rows, record_size(summed))
        forward_sweep[(blocks,)](
            hidden, weight, None, bias, target, None, records, rows, words, 1.0, 0,
            width, summed, weight.stride(0), 0, tiling.held, tiling.tile, **tiling.options,
        )  # fmt: skip
        loss, lse = _floats(hidden, rows), _floats(hidden, rows)
        grad_hidden = _floats(hidden, rows, width) if for_hidden else None
        terms = _floats(hidden, 4, _whole_tiles(rows)) if for_weight or for_bias else None
        mean_weight = weight.mean(0, dtype=torch.float32) if smoothing and for_hidden else None
        merge.merge_loss[_merge_grid(rows, summed)](
            records, hidden, weight, weight.stride(0), bias, target, dense(row_weight), mean_weight,
            loss, lse, grad_hidden, terms, rows, words, splits, smoothing, width, summed,
        )  # fmt: skip
        if terms is not None:
            # A NaN in an ignored row must not reach the tables.
            kept = hidden.masked_fill((target < 0)[:, None], 0)
            grad_weight, grad_bias = _table_gradients(
                table.LOSS_WEIGHT.value, kept, Tables(weight, weight, bias, 1.0), kept, terms,
                weight_dtype if for_weight else None, torch.float32 if for_bias else None, smoothing / words,
            )  # fmt: skip
    return loss, lse, (grad_hidden, grad_weight, grad_bias)


def topk(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    if k > MAX_K:
        return chunked.topk(hidden, weight, bias, k)
    log_probs, ids = _floats(hidden, len(hidden), k), hidden.new_empty((len(hidden), k), dtype=torch.int64)
    with torch.cuda.device_of(hidden):
        for batch, operands, constants in _summaries(hidden, weight, bias, 1.0):
            choose.pick_top[(len(operands[0]),)](
                *operands, log_probs[batch], ids[batch], len(weight), k, *constants,
                16 if k <= 16 else MAX_K, num_warps=8,
            )  # fmt: skip
    return log_probs, ids


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    log_probs, ids = _floats(hidden, len(hidden)), hidden.new_empty(len(hidden), dtype=torch.int64)
    with torch.cuda.device_of(hidden):
        uniform, scale = dense(uniform), float(scale)
        for batch, operands, constants in _summaries(hidden, weight, bias, scale):
            choose.pick_sample[(len(operands[0]),)](
                *operands, uniform[batch], log_probs[batch], ids[batch], len(weight), scale, *constants,
                num_warps=8,
            )  # fmt: skip
    return log_probs, ids


def stage(tables: Tables, dtype: torch.dtype, rounded: bool) -> Tables:
    """The tables as the sweeps read them. If read many times, they are best `rounded` to `dtype` first."""
    weight, embedding = (streamable(matrix, dtype if rounded else matrix.dtype) for matrix in tables[:2])
    scale = float(tables.scale)
    return Tables(weight, embedding, stage_bias(tables.bias, weight, scale), scale)


def stage_bias(bias: Tensor | None, weight: Tensor, scale: float) -> Tensor:
    words = len(weight)
    biases = _floats(weight, _whole_tiles(words))
    stride = 0 if bias is None else bias.stride(0)
    prepare_bias[(len(biases) // MAX_TILE.value,)](bias, stride, biases, words, scale)
    return biases


def soft_plan(tables: Tables, dtype: torch.dtype, rows: int, summed: int, backward: bool = False) -> Plan:
    weight, embedding = tables[:2]
    (words, hidden_width), width = weight.shape, embedding.shape[1]
    held = (hidden_width, width) if backward else (hidden_width,)
    load = Load(dtype, held, ((hidden_width, weight.dtype), (width, embedding.dtype)), summed)
    return launch.plan(load, weight.device, rows, words)


def soft_constants(tables: Tables, plan: Plan) -> dict[str, int]:
    weight, embedding = tables[:2]
    return {
        "H": weight.shape[1],
        "D": embedding.shape[1],
        "W_STRIDE": weight.stride(0),
        "E_STRIDE": embedding.stride(0),
        "ROWS": plan.tiling.held,
        "WORDS": plan.tiling.tile,
        **plan.tiling.options,
    }


def _stage_table(matrix: Tensor, hidden: Tensor) -> Tensor:
    return streamable(matrix, matrix.dtype if len(hidden) <= FEW_ROWS else hidden.dtype)


def _whole_tiles(count: int) -> int:
    return count + -count % MAX_TILE.value


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _merge_grid(rows: int, width: int) -> tuple[int, int]:
    return rows, max(1, -(-width // merge.COLUMNS.value))


def _table_gradients(
    kind: int,
    hidden: Tensor,
    tables: Tables,
    grad: Tensor,
    terms: Tensor,
    table_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    spread: float = 0.0,
) -> tuple[Tensor | None, Tensor | None]:
    """Gradients of the table that `kind` names and of the bias, in the given dtypes; None skips one."""
    weight, embedding, bias, scale = tables
    dtype = hidden.dtype
    hidden, grad = streamable(hidden, dtype), streamable(grad, dtype)
    (rows, hidden_width), (words, width) = hidden.shape, embedding.shape
    both = (hidden_width, width)
    held = both if kind == table.SOFT_WEIGHT.value else both[:1]
    streamed = both[:1] if kind == table.LOSS_WEIGHT.value else both
    summed = width if kind == table.SOFT_EMBEDDING.value else hidden_width
    load = Load(dtype, held, tuple((each, dtype) for each in streamed), summed)
    tiling, splits, blocks, _ = launch.plan(load, hidden.device, words, rows)

    direct = splits == 1 and tiling.resident  # Otherwise the blocks leave float32 shares, to be summed.

    def allocate(wanted: torch.dtype | None, *shape: int) -> Tensor | None:
        if wanted is None:
            return None
        return hidden.new_empty((splits, *shape), dtype=wanted if direct else torch.float32)

    def finish(shares: Tensor | None, wanted: torch.dtype | None) -> Tensor | None:
        return None if shares is None else (shares.squeeze_(0) if splits == 1 else shares.sum(0)).to(wanted)

    grad_table, grad_bias = allocate(table_dtype, words, summed), allocate(bias_dtype, words)
    table.table_sweep[(blocks,)](
        hidden, weight, embedding, bias, grad, terms, grad_table, grad_bias, rows, words, scale, spread,
        kind, hidden_width, width, weight.stride(0), embedding.stride(0), hidden.stride(0), grad.stride(0),
        tiling.held, tiling.tile, **tiling.options,
    )  # fmt: skip
    return finish(grad_table, table_dtype), finish(grad_bias, bias_dtype)


def _summaries(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> Iterator[tuple[slice, tuple[Any, ...], tuple[int, ...]]]:
    """Sweep each batch of rows. Yields it, and the first arguments and the constants of a `pick` kernel."""
    hidden = dense(hidden)
    weight, bias = _stage_table(weight, hidden), stage_bias(bias, weight, scale)
    words, width = weight.shape
    load = Load(hidden.dtype, (width,), ((width, weight.dtype),), 0)
    tiling = launch.plan(load, hidden.device, len(hidden), words).tiling
    tiles = -(-words // tiling.tile)
    size = max(1, SUMMARY_BYTES // (8 * tiles * tiling.held)) * tiling.held
    summaries = _floats(hidden, min(size, len(hidden)), tiles, 2)
    for start in range(0, len(hidden), size):
        batch = slice(start, start + size)
        rows = len(states := hidden[batch])
        blocks = launch.spread(tiling, hidden.device, rows, words).blocks
        choose.summary_sweep[(blocks,)](
            states, weight, bias, summaries, rows, words, scale,
            width, weight.stride(0), tiling.held, tiling.tile,
            **tiling.options,
        )  # fmt: skip
        yield batch, (states, weight, bias, summaries), (width, weight.stride(0), tiling.tile)
