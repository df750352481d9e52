"""The sweeps that do not stay on chip: cuBLAS products in blocks of rows, with a row kernel between them.

The products come out in float32, so no logit is rounded. `sweeps` has made every tensor but the tables dense.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import overload

import torch
from torch import Tensor

from aelfast.kernels.gpu import choose, merge, rows
from aelfast.kernels.gpu.launch import dense, floats, launch, with_width
from aelfast.kernels.gpu.tiles import DTYPES, HALF_PEAK, MAX_TILE, record_floats, stage_bias
from aelfast.kernels.gpu.transform import numbers_of, seeds_of
from aelfast.kernels.interface import FEW_ROWS, Gradients, Options, Soft, Tables

BLOCK_BYTES = 256 << 20
# Each block adds to the whole of a table's gradient. With fewer rows, that waits on memory.
FULL_ROWS = 1024
ALIGNMENT = 8  # cuBLAS's quick kernels for 16 bits want every size to be a multiple of this.


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    dtype, (words, width), options = hidden.dtype, tables.embedding.shape, tables.options
    states, weight, embedding = _aligned(hidden, tables.weight, tables.embedding)
    biases = stage_bias(tables.bias, weight, options.scale)
    records = floats(hidden, len(hidden), record_floats(width))
    for block, products in _blocks(states, weight, biases):
        launch(
            rows.softmax_rows, (len(products), 1),
            (products, biases, seeds_of(options.of_rows(block)), records[block]),
            (words, *numbers_of(options)), (width, DTYPES[dtype]), rows.WARPS,
        )  # fmt: skip
        _sum_words(records[block, : embedding.shape[1]], products, embedding, _unboost(dtype))
    return merge.soft(records, 1, hidden, embedding[:, :width])


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    dtype, (words, width), options = hidden.dtype, tables.embedding.shape, tables.options
    states, weight, embedding, grads = _aligned(hidden, tables.weight, tables.embedding, grad)
    biases, boost = stage_bias(tables.bias, weight, options.scale), None
    if dtype == torch.float16:  # A product's gradient is at most scale * p * (1 - p) * |g| * 2 max |E[word]|.
        lengths = [torch.linalg.vector_norm(each, dim=1, dtype=torch.float32) for each in (grad, embedding)]
        boost = _boost(lengths[0] * (options.scale / 2 * lengths[1].amax()))
    linear = _LinearGradients(states, weight, (needs[0], needs[1], needs[3]), boost, tables.weight.dtype)
    d_embedding = _total(states, embedding, tables.embedding.dtype) if needs[2] else None
    pulls = None
    for block, products in _blocks(states, weight, biases):
        if linear.wanted:
            pulls = torch.empty_like(products) if pulls is None else pulls[: len(products)]
            _project(pulls, grads[block], embedding)
        saved = grad[block], soft.expected[block], soft.top[block], soft.lse[block]
        launch(
            rows.softmax_backward_rows, (len(products), 1),
            (products, pulls, biases, seeds_of(options.of_rows(block)), *saved, boost),
            (words, *numbers_of(options)), (width, DTYPES[dtype], needs[2]), rows.WARPS,
        )  # fmt: skip
        if pulls is not None:
            linear.add(block, pulls)
        if d_embedding is not None:
            _sum_rows(d_embedding, products, grads[block], _unboost(dtype), add=block.start > 0)
    d_hidden, d_weight, d_bias = linear.results()
    return _as_inputs((d_hidden, d_weight, _trimmed(d_embedding, words), d_bias), (hidden, *tables[:3]))


def cross_entropy(
    hidden: Tensor,
    tables: Tables,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Gradients]:
    dtype, (words, width), options = hidden.dtype, tables.weight.shape, tables.options
    states, weight = _aligned(hidden, tables.weight)
    biases = stage_bias(tables.bias, weight, options.scale)
    boost = _boost(row_weight.abs() * options.scale) if dtype == torch.float16 and any(needs) else None
    linear = _LinearGradients(states, weight, needs, boost, weight_dtype)
    loss, lse = floats(hidden, len(hidden)), floats(hidden, len(hidden))
    for block, products in _blocks(states, weight, biases):
        launch(
            rows.loss_rows, (len(products), 1),
            (products, biases, target[block], row_weight[block], boost, loss[block], lse[block]),
            (words, *numbers_of(options), smoothing), (DTYPES[dtype], linear.wanted), rows.WARPS,
        )  # fmt: skip
        linear.add(block, products)
    d_hidden, d_weight, d_bias = linear.results()
    return loss, lse, (_cut(d_hidden, width, torch.float32), _cut(d_weight, width, weight_dtype), d_bias)


def entropies(hidden: Tensor, weight: Tensor, biases: Tensor, options: Options, records: Tensor) -> Tensor:
    """Fill `records` (N, `record_floats(0)`). Returns the weight as a kernel can read it."""
    states, weight = _aligned(hidden, weight)
    for block, products in _blocks(states, weight, biases):
        launch(
            rows.entropy_rows, (len(products), 1), (products, biases, records[block]),
            (len(weight), *numbers_of(options)), (), rows.WARPS,
        )  # fmt: skip
    return weight


def log_probs_backward(
    hidden: Tensor, tables: Tables, terms: Tensor, upstream: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    dtype, options, (a, b, c) = hidden.dtype, tables.options, upstream
    states, weight = _aligned(hidden, tables.weight)
    biases, boost = stage_bias(tables.bias, weight, options.scale), None
    if dtype == torch.float16:  # p * |log p + entropy| is at most log V.
        boost = _boost((a.abs() + b.abs() * math.log(len(weight)) + c.abs()) * options.scale)
    linear = _LinearGradients(states, weight, needs, boost, tables.weight.dtype)
    for block, products in _blocks(states, weight, biases):
        launch(
            rows.entropy_backward_rows, (len(products), 1), (products, biases, terms[:, block], boost),
            (len(hidden), len(weight), *numbers_of(options)), (DTYPES[dtype],), rows.WARPS,
        )  # fmt: skip
        linear.add(block, products)
    return _as_inputs(linear.results(), (hidden, tables.weight, tables.bias))


def summaries(hidden: Tensor, weight: Tensor, biases: Tensor, options: Options) -> Iterator[choose.Summaries]:
    words, tiles, numbers = len(weight), len(biases) // MAX_TILE.value, numbers_of(options)
    shifts, dropped = None if options.restricts else biases, 1 - options.top_p or None
    states, weight = _aligned(hidden, weight)
    for block, products in _blocks(states, weight, biases):
        if options.restricts:
            banned = None if options.banned is None else dense(options.banned[block])
            launch(
                rows.restrict_rows, (len(products), 1), (products, biases, banned),
                (words, *numbers, 0 if banned is None else banned.shape[1], dropped), (), rows.WARPS,
            )  # fmt: skip
        found = floats(hidden, len(products), tiles, 2)
        grid = len(products), -(-words // rows.STEP.value)
        launch(rows.summary_rows, grid, (products, shifts, found), (words, *numbers), (), rows.WARPS)
        yield choose.Summaries(block, (hidden[block], products, shifts, found), (0, 0, MAX_TILE.value))


def _step(dtype: torch.dtype) -> int:
    return ALIGNMENT if dtype.itemsize == 2 else 1


def _aligned(hidden: Tensor, *matrices: Tensor) -> list[Tensor]:
    """All of them in the dtype of `hidden`, and padded to ALIGNMENT if there are the rows to repay that."""
    dtype = hidden.dtype
    step = _step(dtype) if len(hidden) >= FEW_ROWS else 1
    return [_cut(each, each.shape[1] + -each.shape[1] % step, dtype) for each in (hidden, *matrices)]


@overload
def _cut(matrix: Tensor, width: int, dtype: torch.dtype) -> Tensor: ...
@overload
def _cut(matrix: None, width: int, dtype: torch.dtype) -> None: ...
def _cut(matrix: Tensor | None, width: int, dtype: torch.dtype) -> Tensor | None:
    """`with_width`, which copies only if it has to."""
    if matrix is None:
        return None
    return dense(matrix.to(dtype)) if matrix.shape[-1] == width else with_width(matrix, width, dtype)


def _as_inputs(gradients: Gradients, inputs: Gradients) -> Gradients:
    pairs = zip(gradients, inputs, strict=True)
    return tuple(None if like is None else _cut(total, like.shape[-1], like.dtype) for total, like in pairs)


def _block_rows(hidden: Tensor, words: int) -> int:
    """As many as fit BLOCK_BYTES or, up to FULL_ROWS, the size of the weight in float32; then evened out."""
    count, width = hidden.shape
    most = max(BLOCK_BYTES // (4 * words), min(width, FULL_ROWS), 1)
    even = -(-count // -(-count // most))
    return even + -even % 16  # Every block's tensors then stay aligned.


def _blocks(hidden: Tensor, weight: Tensor, biases: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows, and their products with `weight` as the row kernels take them. The blocks share their memory."""
    size = _block_rows(hidden, len(weight))
    products = floats(hidden, min(size, len(hidden)), len(biases))
    for start in range(0, len(hidden), size):
        block, products = slice(start, start + size), products[: len(hidden) - start]
        _project(products, hidden[block], weight)
        yield block, products


def _spans(table: Tensor) -> list[slice]:
    """The words: a multiple of ALIGNMENT, then the few that are left. That spares a copy of the table."""
    words = len(table)
    bounds = dict.fromkeys((0, words - words % _step(table.dtype), words))
    return [slice(*pair) for pair in pairwise(bounds)]


def _project(products: Tensor, hidden: Tensor, table: Tensor) -> None:
    for span in _spans(table):
        _multiply(products[:, span], hidden, table[span].T)


def _sum_words(out: Tensor, products: Tensor, table: Tensor, factor: float = 1.0) -> None:
    """What a row kernel has left in `products`, times `table`."""
    for span in _spans(table):
        _multiply(out, products.view(table.dtype)[:, span], table[span], factor, add=span.start > 0)


def _sum_rows(out: Tensor, products: Tensor, rows: Tensor, factor: float = 1.0, add: bool = False) -> None:
    """The transpose of what a row kernel has left in `products`, times `rows`, into a `_by_word`."""
    _multiply(out, products.view(rows.dtype)[:, : len(out)].T, rows, factor, add)


def _by_word(table: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Room for a row for each word, and for spare ones up to a multiple of ALIGNMENT: see `_trimmed`."""
    return table.new_empty((len(table) + -len(table) % ALIGNMENT, width), dtype=dtype)


def _trimmed(total: Tensor | None, words: int) -> Tensor | None:
    return None if total is None else total.resize_(words, total.shape[1])


def _multiply(out: Tensor, left: Tensor, right: Tensor, factor: float = 1.0, add: bool = False) -> None:
    """Write or `add` factor * left @ right to `out`. Autocast leaves a call with `out` alone."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(add), alpha=factor, out=out)
    else:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), alpha=factor, out=out)


def _unboost(dtype: torch.dtype) -> float:
    return 1 / HALF_PEAK.value if dtype == torch.float16 else 1.0


def _boost(bounds: Tensor) -> Tensor:
    """The factor that fits gradients within `bounds` to float16's range. A NaN is to stay in its row."""
    return HALF_PEAK.value / bounds.nan_to_num(0.0, 0.0).amax().clamp(min=1e-30)


def _total(hidden: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for a table's gradient: in `dtype` if one block makes all of it unboosted, else in float32."""
    direct = _block_rows(hidden, len(table)) >= len(hidden) and hidden.dtype != torch.float16
    return _by_word(table, table.shape[1], dtype if direct else torch.float32)


class _LinearGradients:
    """Sums the gradients of (hidden, weight, bias) over blocks of the products' gradient times `boost`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        needs: Sequence[bool],
        boost: Tensor | None,
        weight_dtype: torch.dtype,
    ) -> None:
        self.hidden, self.weight, self.boost = hidden, weight, boost
        self.wanted = any(needs)
        self.d_hidden = floats(hidden, *hidden.shape) if needs[0] else None
        self.d_weight = _total(hidden, weight, weight_dtype) if needs[1] else None
        # A product with ones sums the rows faster than torch does.
        self.d_bias = _by_word(weight, _step(hidden.dtype), torch.float32) if needs[2] else None

    def add(self, block: slice, d_products: Tensor) -> None:
        if self.d_hidden is not None:
            _sum_words(self.d_hidden[block], d_products, self.weight)
        if self.d_weight is not None:
            _sum_rows(self.d_weight, d_products, self.hidden[block], add=block.start > 0)
        if self.d_bias is not None:
            ones = self.hidden.new_ones(len(d_products), self.d_bias.shape[1])
            _sum_rows(self.d_bias, d_products, ones, add=block.start > 0)

    def results(self) -> Gradients:
        for total in (self.d_hidden, self.d_weight, self.d_bias):
            if total is not None and self.boost is not None:
                total.div_(self.boost)
        words = len(self.weight)
        d_bias = (
            None
            if self.d_bias is None
            else self.d_bias[:words, 0].clone(memory_format=torch.contiguous_format)
        )
        return self.d_hidden, _trimmed(self.d_weight, words), d_bias
