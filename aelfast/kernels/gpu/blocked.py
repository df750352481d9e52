"""The sweeps that do not stay on chip: cuBLAS products in blocks of rows, with a row kernel between them.

The products come out in float32, so no logit is rounded. `sweeps` has made every tensor but the tables dense.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from aelfast.kernels.gpu import choose, merge, rows
from aelfast.kernels.gpu.launch import dense, floats, launch
from aelfast.kernels.gpu.tiles import DTYPES, HALF_PEAK, MAX_TILE, record_floats, stage_bias
from aelfast.kernels.interface import Gradients, Soft, Tables

BLOCK_BYTES = 256 << 20
# Each block adds to the whole of a table's gradient. With fewer rows, that waits on memory.
FULL_ROWS = 1024


def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    dtype, (words, width) = hidden.dtype, tables.embedding.shape
    weight, embedding = tables.weight.to(dtype), dense(tables.embedding.to(dtype))
    biases = stage_bias(tables.bias, weight, tables.options.scale)
    records = floats(hidden, len(hidden), record_floats(width))
    for block, products in _blocks(hidden, weight, biases):
        launch(
            rows.softmax_rows, (len(products), 1), (products, biases, records[block]),
            (words, tables.options.scale), (width, DTYPES[dtype]), rows.WARPS,
        )  # fmt: skip
        _multiply(records[block, :width], _narrowed(products, dtype, words), embedding, _unboost(dtype))
    return merge.soft(records, 1, hidden, embedding)


def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    dtype, (words, width) = hidden.dtype, tables.embedding.shape
    weight, embedding = tables.weight.to(dtype), tables.embedding.to(dtype)
    biases, boost = stage_bias(tables.bias, weight, tables.options.scale), None
    if dtype == torch.float16:  # A product's gradient is at most scale * p * (1 - p) * |g| * 2 max |E[word]|.
        lengths = [torch.linalg.vector_norm(each, dim=1, dtype=torch.float32) for each in (grad, embedding)]
        boost = _boost(lengths[0] * (tables.options.scale / 2 * lengths[1].amax()))
    linear = _LinearGradients(hidden, weight, (needs[0], needs[1], needs[3]), boost, tables.weight.dtype)
    d_embedding = _total(hidden, embedding, tables.embedding.dtype) if needs[2] else None
    pulls = None
    for block, products in _blocks(hidden, weight, biases):
        if linear.wanted:
            pulls = torch.empty_like(products) if pulls is None else pulls[: len(products)]
            _multiply(pulls[:, :words], grad[block], embedding.T)
        saved = grad[block], soft.expected[block], soft.top[block], soft.lse[block]
        launch(
            rows.softmax_backward_rows, (len(products), 1), (products, pulls, biases, *saved, boost),
            (words, tables.options.scale), (width, DTYPES[dtype], needs[2]), rows.WARPS,
        )  # fmt: skip
        if pulls is not None:
            linear.add(block, _narrowed(pulls, dtype, words))
        if d_embedding is not None:
            probabilities = _narrowed(products, dtype, words)
            _multiply(d_embedding, probabilities.T, grad[block], _unboost(dtype), add=block.start > 0)
    d_hidden, d_weight, d_bias = linear.results()
    pairs = zip((d_hidden, d_weight, d_embedding, d_bias), (hidden, *tables[:3]), strict=True)
    return tuple(None if total is None or like is None else total.to(like.dtype) for total, like in pairs)


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    weight_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Gradients]:
    dtype, words = hidden.dtype, len(weight)
    weight, biases = weight.to(dtype), stage_bias(bias, weight, 1.0)
    boost = _boost(row_weight.abs()) if dtype == torch.float16 and any(needs) else None
    linear = _LinearGradients(hidden, weight, needs, boost, weight_dtype)
    loss, lse = floats(hidden, len(hidden)), floats(hidden, len(hidden))
    for block, products in _blocks(hidden, weight, biases):
        launch(
            rows.loss_rows, (len(products), 1),
            (products, biases, target[block], row_weight[block], boost, loss[block], lse[block]),
            (words, smoothing), (DTYPES[dtype], linear.wanted), rows.WARPS,
        )  # fmt: skip
        linear.add(block, _narrowed(products, dtype, words))
    return loss, lse, linear.results()


def summaries(hidden: Tensor, weight: Tensor, biases: Tensor, scale: float) -> Iterator[choose.Summaries]:
    words, tiles = len(weight), len(biases) // MAX_TILE.value
    for block, products in _blocks(hidden, weight.to(hidden.dtype), biases):
        found = floats(hidden, len(products), tiles, 2)
        grid = len(products), -(-words // rows.STEP.value)
        launch(rows.summary_rows, grid, (products, biases, found), (words, scale), (), rows.WARPS)
        yield choose.Summaries(block, (hidden[block], products, biases, found), (0, 0, MAX_TILE.value))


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
        _multiply(products[:, : len(weight)], hidden[block], weight.T)
        yield block, products


def _narrowed(products: Tensor, dtype: torch.dtype, words: int) -> Tensor:
    """What a row kernel has left in `products`."""
    return products.view(dtype)[:, :words]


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
    return table.new_empty(table.shape, dtype=dtype if direct else torch.float32)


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
        self.hidden, self.weight, self.boost, self.weight_dtype = hidden, weight, boost, weight_dtype
        self.wanted = any(needs)
        self.d_hidden = floats(hidden, *hidden.shape) if needs[0] else None
        self.d_weight = _total(hidden, weight, weight_dtype) if needs[1] else None
        self.d_bias = hidden.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None

    def add(self, block: slice, d_products: Tensor) -> None:
        if self.d_hidden is not None:
            _multiply(self.d_hidden[block], d_products, self.weight)
        if self.d_weight is not None:
            _multiply(self.d_weight, d_products.T, self.hidden[block], add=block.start > 0)
        if self.d_bias is not None:
            self.d_bias += d_products.sum(0, dtype=torch.float32)

    def results(self) -> Gradients:
        for total in (self.d_hidden, self.d_weight, self.d_bias):
            if total is not None and self.boost is not None:
                total.div_(self.boost)
        return (
            self.d_hidden,
            None if self.d_weight is None else self.d_weight.to(self.weight_dtype),
            self.d_bias,
        )
