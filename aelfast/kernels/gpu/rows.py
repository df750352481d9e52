# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The kernels that run between cuBLAS products. A program takes one row of hidden @ weight.T, in float32.

That row is as long as `biases`. What the next product needs is written over its start, in the compute dtype.
"""

import triton
import triton.language as tl

from aelfast.kernels.gpu.choose import store_summaries
from aelfast.kernels.gpu.forward import store_statistics
from aelfast.kernels.gpu.matrices import padded
from aelfast.kernels.gpu.merge import add_target
from aelfast.kernels.gpu.tiles import HALF_PEAK, LN_2, LOG2_E, LOWEST, MAX_TILE, record_size, whole_tiles

STEP = tl.constexpr(8192)  # The words read at a time: enough bytes in flight for half the processors.
WARPS = 16


@triton.jit
def read(products, first, words):
    """STEP ids, and this program's products with them. Whole tiles are read, so that the loads are wide."""
    ids = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
    length = whole_tiles(words)
    return ids, tl.load(products + tl.program_id(0) * length + ids, ids < length.to(tl.int32))


@triton.jit
def read_logits(products, biases, first, words, scale):
    ids, values = read(products, first, words)
    logits = values * (scale * LOG2_E) + tl.load(biases + ids, ids < whole_tiles(words).to(tl.int32))
    return ids, tl.where(ids < words, logits, float("-inf"))


@triton.jit
def narrow_row(products, words, DTYPE: tl.constexpr):
    return (products + tl.program_id(0) * whole_tiles(words)).to(tl.pointer_type(DTYPE))


@triton.jit
def overwrite(products, ids, values, words, DTYPE: tl.constexpr):
    tl.debug_barrier()  # Narrow values land on products that other threads have had to read.
    tl.store(narrow_row(products, words, DTYPE) + ids, values, ids < whole_tiles(words).to(tl.int32))


@triton.jit
def softmax_rows(products, biases, records, words, scale, D: tl.constexpr, DTYPE: tl.constexpr):
    """Leave exp(logit - peak), and in `records` (rows,) the statistics that `forward_sweep` would."""
    peaks = tl.full((STEP,), LOWEST, tl.float32)
    tops = tl.zeros((STEP,), tl.int32)
    for first in range(0, words, STEP):
        ids, logits = read_logits(products, biases, first, words, scale)
        tops = tl.where(logits > peaks, ids, tops)
        peaks = tl.where(logits > peaks, logits, peaks)
    peak = tl.max(peaks)
    top = tl.min(tl.where(peaks == peak, tops, words - 1))

    total = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits = read_logits(products, biases, first, words, scale)
        masses = tl.exp2(logits - peak)
        total += masses
        overwrite(products, ids, masses * (HALF_PEAK if tl.float16 == DTYPE else 1.0), words, DTYPE)
    start = records + tl.program_id(0).to(tl.int64) * record_size(D)
    store_statistics(start + padded(D), peak, tl.sum(total), top, None)


@triton.jit
def softmax_backward_rows(
    products, pulls, biases, grad, expected, top, lse, boost, words, scale,
    D: tl.constexpr, DTYPE: tl.constexpr, PROBABILITIES: tl.constexpr,
):  # fmt: skip
    """Turn `pulls`, which are grad @ embedding.T or None, into `boost` times the products' gradient.

    As in `backward_sweep`, the top word's is minus the sum of the others'. With PROBABILITIES, `products`
    become those.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(D))
    upstream = tl.load(grad + row * D + columns, columns < D, 0.0).to(tl.float32)
    centre = tl.sum(upstream * tl.load(expected + row * D + columns, columns < D, 0.0))
    word, log_mass = tl.load(top + row).to(tl.int32), tl.load(lse + row) * LOG2_E
    factor = scale if boost is None else scale * tl.load(boost)
    total = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits = read_logits(products, biases, first, words, scale)
        probabilities = tl.exp2(logits - log_mass)
        if pulls is not None:
            d_logits = probabilities * (read(pulls, first, words)[1] - centre) * factor
            d_logits = tl.where((ids < words) & (ids != word), d_logits, 0.0)
            total += d_logits
            overwrite(pulls, ids, d_logits, words, DTYPE)
        if PROBABILITIES:
            overwrite(
                products, ids, probabilities * (HALF_PEAK if tl.float16 == DTYPE else 1.0), words, DTYPE
            )
    if pulls is not None:
        tl.debug_barrier()  # Another thread wrote a zero there.
        tl.store(narrow_row(pulls, words, DTYPE) + word, -tl.sum(total))


@triton.jit
def loss_rows(
    products, biases, target, row_weight, boost, loss, lse, words, smoothing,
    DTYPE: tl.constexpr, GRADIENTS: tl.constexpr,
):  # fmt: skip
    """Fill `loss` and `lse`. With GRADIENTS, leave `boost` times the logits' gradient."""
    row = tl.program_id(0).to(tl.int64)
    word = tl.load(target + row).to(tl.int32)
    kept = word >= 0
    word = tl.maximum(word, 0)
    logit = tl.load(products + row * whole_tiles(words) + word) * LOG2_E + tl.load(biases + word)
    peaks = tl.full((STEP,), LOWEST, tl.float32)
    masses = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits = read_logits(products, biases, first, words, 1.0)
        logits = tl.where(ids == word, float("-inf"), logits)
        grown = tl.maximum(peaks, logits)
        masses = masses * tl.exp2(peaks - grown) + tl.exp2(logits - grown)
        peaks = grown
    others_peak = tl.max(peaks)
    others = tl.sum(masses * tl.exp2(peaks - others_peak))
    peak, shrink, mass, own_loss = add_target(others_peak, others, logit)
    tl.store(loss + row, tl.where(kept, own_loss, 0.0))
    tl.store(lse + row, tl.where(kept, (peak + tl.log2(mass)) * LN_2, 0.0))

    if GRADIENTS:
        factor = tl.load(row_weight + row) * (1.0 if boost is None else tl.load(boost))
        at_target = smoothing - others * shrink / mass  # p[target] - (1 - smoothing)
        for first in range(0, words, STEP):
            ids, logits = read_logits(products, biases, first, words, 1.0)
            d_logits = tl.where(ids == word, at_target, tl.exp2(logits - peak) * (1 / mass))
            overwrite(
                products, ids, tl.where(kept, (d_logits - smoothing / words) * factor, 0.0), words, DTYPE
            )


@triton.jit
def summary_rows(products, biases, summaries, words, scale):
    """Fill `summaries` as `summary_sweep` does, in tiles of MAX_TILE. A program takes STEP words."""
    logits = read_logits(products, biases, tl.program_id(1) * STEP, words, scale)[1]
    count = tl.cdiv(words, MAX_TILE)
    tiles = tl.program_id(1) * (STEP // MAX_TILE) + tl.arange(0, STEP // MAX_TILE)
    places = summaries + (tl.program_id(0).to(tl.int64) * count + tiles) * 2
    store_summaries(places, tiles < count, tl.reshape(logits, (STEP // MAX_TILE, MAX_TILE)))
