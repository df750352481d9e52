"""The `Sweeps` protocol on Triton. A pass that has no plan to stay on chip goes to `blocked`."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels import chunked
from aelfast.kernels.gpu import blocked, choose, entropy, hopper, merge, table, tilings
from aelfast.kernels.gpu.backward import backward_sweep
from aelfast.kernels.gpu.forward import forward_sweep
from aelfast.kernels.gpu.launch import dense, floats, launch, streamable
from aelfast.kernels.gpu.terms import LOG_PROBS, LOSS_WEIGHT, SOFT_WEIGHT, empty_terms
from aelfast.kernels.gpu.tiles import LOG2_E, padded_count, record_floats, stage_bias
from aelfast.kernels.gpu.tilings import Plan
from aelfast.kernels.gpu.transform import numbers_of, seeds_of
from aelfast.kernels.interface import Gradients, LogProbs, Options, Soft, Tables

MAX_K = 64
SUMMARY_BYTES = 64 << 20  # Top-k and sampling take the rows in batches whose summaries fit this.


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    hidden = dense(hidden)
    plan = _soft_plan(hidden, tables, False)
    if plan is None:
        return blocked.soft_embed(hidden, tables)
    weight, embedding, biases, options = tables = stage(tables, hidden.dtype, plan)
    if faster := hopper.plan(hopper.Kind.EMBEDDING, hidden, tables):
        return merge.soft(hopper.soft(faster, hidden, tables), faster.splits, hidden, embedding)
    rows, (words, width) = hidden.shape[0], embedding.shape
    records = floats(hidden, plan.splits * rows * record_floats(width))
    launch(
        forward_sweep, plan.grid, (hidden, weight, embedding, biases, seeds_of(options), None, None, records),
        (rows, words, *numbers_of(options), 0), soft_constants(tables, plan), plan.warps,
    )  # fmt: skip
    return merge.soft(records, plan.splits, hidden, embedding)


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    for_hidden, for_weight, for_embedding, for_bias = needs
    hidden, grad = dense(hidden), dense(grad)
    expected, _, top, lse = soft = Soft(dense(soft.expected), soft.offset, dense(soft.top), dense(soft.lse))
    plan = _soft_plan(hidden, tables, True)
    if plan is None or not table.fits(SOFT_WEIGHT.value, hidden, tables, needs[1:]):
        return blocked.soft_embed_backward(hidden, tables, soft, grad, needs)

    weight, embedding, biases, options = staged = stage(tables, hidden.dtype, plan)
    rows, (words, width), numbers = hidden.shape[0], weight.shape, numbers_of(options)
    grad_hidden = hidden.new_empty(rows, width) if for_hidden else None
    terms = empty_terms(hidden, SOFT_WEIGHT.value) if for_weight or for_bias else None
    if for_hidden or terms is not None:
        if faster := hopper.plan(hopper.Kind.EMBEDDING_BACKWARD, hidden, staged):
            plan, records = faster, hopper.soft_backward(faster, hidden, staged, soft, grad)
        else:
            records, seeds = floats(hidden, plan.splits * rows * record_floats(width)), seeds_of(options)
            # Descending, it starts on the words that the forward sweep left in L2.
            launch(
                backward_sweep, plan.grid,
                (hidden, weight, embedding, biases, seeds, grad, expected, top, lse, None, records),
                (rows, words, *numbers, 1), soft_constants(staged, plan), plan.warps,
            )  # fmt: skip
        merge.run(
            merge.merge_backward, rows, plan.splits, width,
            (records, hidden, weight, biases, top, lse, grad_hidden, terms), numbers, (weight.stride(0),),
        )  # fmt: skip
    if terms is None and for_embedding:
        terms = F.pad(lse * LOG2_E.value, (0, padded_count(rows) - rows), value=torch.inf)
    if terms is None:
        return grad_hidden, None, None, None
    return grad_hidden, *table.gradients(
        SOFT_WEIGHT.value, hidden, staged, grad, terms, _dtypes(tables, needs[1:])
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
    if options.restricts:  # Only the gradient of a chosen word asks for this.
        return chunked.cross_entropy(
            hidden, weight, bias, options, target, row_weight, smoothing, needs, narrow
        )
    for_hidden, for_weight, for_bias = needs
    weight_dtype = weight.dtype if narrow else torch.float32
    # A NaN in an ignored row must not reach the tables.
    hidden = dense(hidden.masked_fill((target < 0)[:, None], 0) if for_weight or for_bias else hidden)
    target, row_weight, smoothing = dense(target), dense(row_weight), float(smoothing)
    rows, (words, width), numbers = len(hidden), weight.shape, numbers_of(options)
    summed = width if for_hidden else 0
    plan, tables = _projection_plan(hidden, weight, summed), Tables(weight, weight, bias, options)
    if plan is None or not table.fits(LOSS_WEIGHT.value, hidden, tables, (for_weight, False, for_bias)):
        return blocked.cross_entropy(hidden, tables, target, row_weight, smoothing, needs, weight_dtype)

    weight, biases = _stage_table(weight, hidden.dtype, plan), stage_bias(bias, weight, options.scale)
    staged = Tables(weight, weight, biases, options)
    if for_hidden and (faster := hopper.plan(hopper.Kind.LOSS, hidden, staged)):
        plan, records = faster, hopper.loss(faster, hidden, staged, target)
    else:
        records = floats(hidden, plan.splits * rows * record_floats(summed))
        launch(
            forward_sweep, plan.grid, (hidden, weight, None, biases, None, target, None, records),
            (rows, words, *numbers, 0), (width, summed, weight.stride(0), 0, *plan.tiles), plan.warps,
        )  # fmt: skip
    loss, lse = floats(hidden, rows), floats(hidden, rows)
    grad_hidden = floats(hidden, rows, width) if for_hidden else None
    terms = empty_terms(hidden, LOSS_WEIGHT.value) if for_weight or for_bias else None
    mean_weight = weight.mean(0, dtype=torch.float32) if smoothing and for_hidden else None
    merge.run(
        merge.merge_loss, rows, plan.splits, summed,
        (records, hidden, weight, biases, target, row_weight, mean_weight, loss, lse, grad_hidden, terms),
        (words, *numbers, smoothing), (weight.stride(0), width),
    )  # fmt: skip
    grad_weight = grad_bias = None
    if terms is not None:
        grad_weight, _, grad_bias = table.gradients(
            LOSS_WEIGHT.value, hidden, staged, None, terms,
            (weight_dtype if for_weight else None, None, torch.float32 if for_bias else None),
            smoothing / words,
        )  # fmt: skip
    return loss, lse, (grad_hidden, grad_weight, grad_bias)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    saved: Tensor | None = None,
) -> LogProbs:
    hidden, biases, numbers = dense(hidden), stage_bias(bias, weight, options.scale), numbers_of(options)
    plan, rows, (words, width) = _projection_plan(hidden, weight, 0), len(hidden), weight.shape
    splits = plan.splits if plan else 1
    records = floats(hidden, splits * rows, record_floats(0))
    if plan is None:
        weight = blocked.entropies(hidden, weight, biases, options, records)
    else:
        weight = _stage_table(weight, hidden.dtype, plan)
        launch(
            entropy.entropy_sweep, plan.grid, (hidden, weight, biases, records), (rows, words, *numbers),
            (width, weight.stride(0), *plan.tiles), plan.warps,
        )  # fmt: skip
    found = LogProbs.empty(hidden)
    launch(
        entropy.merge_entropy, (rows, 1), (records, hidden, weight, biases, dense(target), *found),
        (rows, splits, *numbers), (weight.stride(0), width, max(256, 1 << splits.bit_length())),
    )  # fmt: skip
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
    hidden, terms = dense(hidden), entropy.terms_of(hidden, target, found, upstream)
    rows, (words, width), numbers = len(hidden), weight.shape, numbers_of(options)
    plan, tables = _projection_plan(hidden, weight, width), Tables(weight, weight, bias, options)
    for_tables = needs[1], False, needs[2]
    if plan is None or not table.fits(LOG_PROBS.value, hidden, tables, for_tables):
        return blocked.log_probs_backward(hidden, tables, terms, upstream, needs)

    weight, biases = _stage_table(weight, hidden.dtype, plan), stage_bias(bias, weight, options.scale)
    grad_hidden = grad_weight = grad_bias = None
    if needs[0]:
        grad_hidden = hidden.new_empty(rows, width)
        records = floats(hidden, plan.splits * rows * record_floats(width))
        launch(
            entropy.entropy_backward_sweep, plan.grid, (hidden, weight, biases, terms, records),
            (rows, words, *numbers), (width, weight.stride(0), *plan.tiles), plan.warps,
        )  # fmt: skip
        merge.run(
            merge.merge_backward, rows, plan.splits, width,
            (records, hidden, None, None, None, None, grad_hidden, None), numbers, (0,),
        )  # fmt: skip
    if any(for_tables):
        staged = Tables(weight, weight, biases, options)
        grad_weight, _, grad_bias = table.gradients(
            LOG_PROBS.value, hidden, staged, None, terms, _dtypes(tables, for_tables)
        )
    return grad_hidden, grad_weight, grad_bias


def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    if k > MAX_K:
        return chunked.topk(hidden, weight, bias, options, k)
    log_probs, ids = floats(hidden, len(hidden), k), hidden.new_empty((len(hidden), k), dtype=torch.int64)
    for batch, operands, constants in _summaries(hidden, weight, bias, options):
        launch(
            choose.pick_top, (len(operands[0]), 1), (*operands, log_probs[batch], ids[batch]),
            (len(weight), *numbers_of(options), k), (*constants, 16 if k <= 16 else MAX_K), choose.WARPS,
        )  # fmt: skip
    return log_probs, ids


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    log_probs, ids = floats(hidden, len(hidden)), hidden.new_empty(len(hidden), dtype=torch.int64)
    uniform = dense(uniform)
    for batch, operands, constants in _summaries(hidden, weight, bias, options):
        launch(
            choose.pick_sample, (len(operands[0]), 1),
            (*operands, uniform[batch], log_probs[batch], ids[batch]), (len(weight), *numbers_of(options)),
            constants, choose.WARPS,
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


def _dtypes(tables: Tables, needs: Sequence[bool]) -> list[torch.dtype | None]:
    """Those of the gradients of (weight, embedding, bias)."""
    return [
        each.dtype if need and each is not None else None
        for each, need in zip(tables[:3], needs, strict=True)
    ]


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


def _summaries(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Iterator[choose.Summaries]:
    hidden, biases = dense(hidden), stage_bias(bias, weight, options.scale)
    plan = _projection_plan(hidden, weight, 0)
    if plan is None or options.restricts:
        yield from blocked.summaries(hidden, weight, biases, options)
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
            choose.summary_sweep, plan.grid, operands, (len(operands[0]), words, *numbers_of(options)),
            (width, weight.stride(0), *plan.tiles), plan.warps,
        )  # fmt: skip
        yield choose.Summaries(batch, operands, (width, weight.stride(0), tile))
