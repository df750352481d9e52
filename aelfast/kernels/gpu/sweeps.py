"""The `Sweeps` protocol on Triton. A pass that has no plan to stay on chip goes to `blocked`."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels import chunked
from aelfast.kernels.gpu import blocked, choose, merge, table, tilings
from aelfast.kernels.gpu.backward import backward_sweep
from aelfast.kernels.gpu.forward import forward_sweep
from aelfast.kernels.gpu.launch import dense, floats, launch, streamable
from aelfast.kernels.gpu.tiles import LOG2_E, padded_count, record_floats, stage_bias
from aelfast.kernels.gpu.tilings import Plan
from aelfast.kernels.interface import Gradients, Options, Soft, Tables

MAX_K = 64
SUMMARY_BYTES = 64 << 20  # Top-k and sampling take the rows in batches whose summaries fit this.


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    if not tables.options.only_scales:
        return chunked.soft_embed(hidden, tables)
    hidden = dense(hidden)
    plan = _soft_plan(hidden, tables, False)
    if plan is None:
        return blocked.soft_embed(hidden, tables)
    weight, embedding, biases, (scale, *_) = tables = stage(tables, hidden.dtype, plan)
    rows, (words, width) = hidden.shape[0], embedding.shape
    records = floats(hidden, plan.splits * rows * record_floats(width))
    launch(
        forward_sweep, plan.grid, (hidden, weight, embedding, biases, None, None, records),
        (rows, words, scale, 0), soft_constants(tables, plan), plan.warps,
    )  # fmt: skip
    return merge.soft(records, plan.splits, hidden, embedding)


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    if not tables.options.only_scales:
        return chunked.soft_embed_backward(hidden, tables, soft, grad, needs)
    for_hidden, for_weight, for_embedding, for_bias = needs
    hidden, grad = dense(hidden), dense(grad)
    expected, top, lse = dense(soft.expected), dense(soft.top), dense(soft.lse)
    plan = _soft_plan(hidden, tables, True)
    weight_plan = _table_plan(table.SOFT_WEIGHT.value, hidden, tables) if for_weight or for_bias else plan
    embedding_plan = _table_plan(table.SOFT_EMBEDDING.value, hidden, tables) if for_embedding else plan
    if plan is None or weight_plan is None or embedding_plan is None:
        return blocked.soft_embed_backward(hidden, tables, Soft(expected, soft.offset, top, lse), grad, needs)

    weight, embedding, biases, (scale, *_) = staged = stage(tables, hidden.dtype, plan)
    rows, (words, width) = hidden.shape[0], weight.shape
    grad_hidden = hidden.new_empty(rows, width) if for_hidden else None
    terms = floats(hidden, 4, padded_count(rows)) if for_weight or for_bias else None
    grad_weight = grad_embedding = grad_bias = None
    if for_hidden or terms is not None:
        records = floats(hidden, plan.splits * rows * record_floats(width))
        # Descending, it starts on the words that the forward sweep left in L2.
        launch(
            backward_sweep, plan.grid,
            (hidden, weight, embedding, biases, grad, expected, top, lse, None, records),
            (rows, words, scale, 1), soft_constants(staged, plan), plan.warps,
        )  # fmt: skip
        merge.run(
            merge.merge_backward, rows, plan.splits, width,
            (records, hidden, weight, top, lse, grad_hidden, terms), (scale,), (weight.stride(0),),
        )  # fmt: skip
    if terms is not None:
        grad_weight, grad_bias = _table_gradients(
            table.SOFT_WEIGHT.value, weight_plan, hidden, staged, grad, terms,
            tables.weight.dtype if for_weight else None,
            tables.bias.dtype if for_bias and tables.bias is not None else None,
        )  # fmt: skip
    if for_embedding:
        if terms is None:
            terms = F.pad(lse * LOG2_E.value, (0, padded_count(rows) - rows), value=torch.inf)
        grad_embedding, _ = _table_gradients(
            table.SOFT_EMBEDDING.value,
            embedding_plan,
            hidden,
            staged,
            grad,
            terms,
            tables.embedding.dtype,
            None,
        )
    return grad_hidden, grad_weight, grad_embedding, grad_bias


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
    for_hidden, for_weight, for_bias = needs
    weight_dtype = weight.dtype if narrow else torch.float32
    # A NaN in an ignored row must not reach the tables.
    hidden = dense(hidden.masked_fill((target < 0)[:, None], 0) if for_weight or for_bias else hidden)
    target, row_weight, smoothing = dense(target), dense(row_weight), float(smoothing)
    rows, (words, width) = len(hidden), weight.shape
    summed = width if for_hidden else 0
    plan = table_plan = _projection_plan(hidden, weight, summed)
    if for_weight or for_bias:
        table_plan = _table_plan(table.LOSS_WEIGHT.value, hidden, Tables(weight, weight, bias))
    if plan is None or table_plan is None:
        return blocked.cross_entropy(hidden, weight, bias, target, row_weight, smoothing, needs, weight_dtype)

    weight, biases = _stage_table(weight, hidden.dtype, plan), stage_bias(bias, weight, 1.0)
    records = floats(hidden, plan.splits * rows * record_floats(summed))
    launch(
        forward_sweep, plan.grid, (hidden, weight, None, biases, target, None, records),
        (rows, words, 1.0, 0), (width, summed, weight.stride(0), 0, *plan.tiles), plan.warps,
    )  # fmt: skip
    loss, lse = floats(hidden, rows), floats(hidden, rows)
    grad_hidden = floats(hidden, rows, width) if for_hidden else None
    terms = floats(hidden, 4, padded_count(rows)) if for_weight or for_bias else None
    mean_weight = weight.mean(0, dtype=torch.float32) if smoothing and for_hidden else None
    merge.run(
        merge.merge_loss, rows, plan.splits, summed,
        (records, hidden, weight, biases, target, row_weight, mean_weight, loss, lse, grad_hidden, terms),
        (words, smoothing), (weight.stride(0), width),
    )  # fmt: skip
    grad_weight = grad_bias = None
    if terms is not None:
        grad_weight, grad_bias = _table_gradients(
            table.LOSS_WEIGHT.value, table_plan, hidden, Tables(weight, weight, biases), None, terms,
            weight_dtype if for_weight else None, torch.float32 if for_bias else None, smoothing / words,
        )  # fmt: skip
    return loss, lse, (grad_hidden, grad_weight, grad_bias)


log_probs, log_probs_backward = chunked.log_probs, chunked.log_probs_backward


def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    if k > MAX_K or options.scale != 1 or not options.only_scales:
        return chunked.topk(hidden, weight, bias, options, k)
    log_probs, ids = floats(hidden, len(hidden), k), hidden.new_empty((len(hidden), k), dtype=torch.int64)
    for batch, operands, constants in _summaries(hidden, weight, bias, 1.0):
        launch(
            choose.pick_top, (len(operands[0]), 1), (*operands, log_probs[batch], ids[batch]),
            (len(weight), k), (*constants, 16 if k <= 16 else MAX_K), choose.WARPS,
        )  # fmt: skip
    return log_probs, ids


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    if not options.only_scales:
        return chunked.sample(hidden, weight, bias, options, uniform)
    scale = options.scale
    log_probs, ids = floats(hidden, len(hidden)), hidden.new_empty(len(hidden), dtype=torch.int64)
    uniform = dense(uniform)
    for batch, operands, constants in _summaries(hidden, weight, bias, scale):
        launch(
            choose.pick_sample, (len(operands[0]), 1),
            (*operands, uniform[batch], log_probs[batch], ids[batch]), (len(weight), scale), constants,
            choose.WARPS,
        )  # fmt: skip
    return log_probs, ids


def stage(tables: Tables, dtype: torch.dtype, plan: Plan) -> Tables:
    """The tables as a sweep with that `plan` reads them."""
    weight, embedding, bias, options = tables
    biases = stage_bias(bias, weight, options.scale)
    return Tables(_stage_table(weight, dtype, plan), _stage_table(embedding, dtype, plan), biases, options)


def soft_constants(staged: Tables, plan: Plan) -> tuple[int, ...]:
    weight, embedding, _, _ = staged
    return weight.shape[1], embedding.shape[1], weight.stride(0), embedding.stride(0), *plan.tiles


def _stage_table(matrix: Tensor, dtype: torch.dtype, plan: Plan) -> Tensor:
    return streamable(matrix, matrix.dtype if plan.rounds else dtype)


def _soft_plan(hidden: Tensor, tables: Tables, backward: bool) -> Plan | None:
    (rows, hidden_width), (words, width), stored = hidden.shape, tables.embedding.shape, tables.weight.dtype
    return tilings.soft_plan(
        hidden.dtype, hidden.get_device(), hidden_width, width, rows, words, backward,
        stored if stored == tables.embedding.dtype else None,
    )  # fmt: skip


def _projection_plan(hidden: Tensor, weight: Tensor, summed: int) -> Plan | None:
    (rows, width), words = hidden.shape, len(weight)
    return tilings.plan(
        hidden.dtype, hidden.get_device(), (width,), (width,), summed, rows, words, weight.dtype
    )


def _table_plan(kind: int, hidden: Tensor, tables: Tables) -> Plan | None:
    (rows, hidden_width), (words, width) = hidden.shape, tables.embedding.shape
    both = hidden_width, width
    held = both if kind == table.SOFT_WEIGHT.value else both[:1]
    streamed = both[:1] if kind == table.LOSS_WEIGHT.value else both
    summed = both[kind == table.SOFT_EMBEDDING.value]
    return tilings.plan(hidden.dtype, hidden.get_device(), held, streamed, summed, words, rows)


def _table_gradients(
    kind: int,
    plan: Plan,
    hidden: Tensor,
    staged: Tables,
    grad: Tensor | None,
    terms: Tensor,
    table_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    spread: float = 0.0,
) -> tuple[Tensor | None, Tensor | None]:
    """Gradients of the table that `kind` names and of the bias, in the given dtypes; None skips one."""
    weight, embedding, biases, (scale, *_) = staged
    hidden = streamable(hidden, hidden.dtype)
    grad = hidden if grad is None else streamable(grad, hidden.dtype)
    (rows, hidden_width), (words, width), splits = hidden.shape, embedding.shape, plan.splits

    def allocate(wanted: torch.dtype | None, *shape: int) -> Tensor | None:
        """Several splits leave float32 shares, to be summed."""
        if wanted is None:
            return None
        return hidden.new_empty(shape, dtype=wanted) if splits == 1 else floats(hidden, splits, *shape)

    def finish(shares: Tensor | None, wanted: torch.dtype | None) -> Tensor | None:
        return shares if shares is None or splits == 1 else shares.sum(0).to(wanted)

    grad_table = allocate(table_dtype, words, width if kind == table.SOFT_EMBEDDING.value else hidden_width)
    grad_bias = allocate(bias_dtype, words)
    strides = weight.stride(0), embedding.stride(0), hidden.stride(0), grad.stride(0)
    launch(
        table.table_sweep, plan.grid, (hidden, weight, embedding, biases, grad, terms, grad_table, grad_bias),
        (rows, words, scale, spread), (kind, hidden_width, width, *strides, *plan.tiles), plan.warps,
    )  # fmt: skip
    return finish(grad_table, table_dtype), finish(grad_bias, bias_dtype)


def _summaries(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> Iterator[choose.Summaries]:
    hidden, biases = dense(hidden), stage_bias(bias, weight, scale)
    plan = _projection_plan(hidden, weight, 0)
    if plan is None:
        yield from blocked.summaries(hidden, weight, biases, scale)
        return
    weight = _stage_table(weight, hidden.dtype, plan)
    (words, width), (held, tile, _) = weight.shape, plan.tiles
    tiles = -(-words // tile)
    # Every batch keeps the plan, as `share` divides any fewer rows among its blocks.
    size = max(1, SUMMARY_BYTES // (8 * tiles * held)) * held
    summaries = floats(hidden, min(size, len(hidden)), tiles, 2)
    for start in range(0, len(hidden), size):
        batch = slice(start, start + size)
        operands = hidden[batch], weight, biases, summaries
        launch(
            choose.summary_sweep, plan.grid, operands, (len(operands[0]), words, scale),
            (width, weight.stride(0), *plan.tiles), plan.warps,
        )  # fmt: skip
        yield choose.Summaries(batch, operands, (width, weight.stride(0), tile))
