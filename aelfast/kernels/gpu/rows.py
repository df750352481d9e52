# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The kernels that run between cuBLAS products. A program takes one row of hidden @ weight.T, in float32.

That row is as long as `biases`. What the next product needs is written over its start, in the compute dtype.
"""

import triton
import triton.language as tl

from aelfast.kernels.gpu.choose import store_summaries
from aelfast.kernels.gpu.entropy import lower, store_entropy
from aelfast.kernels.gpu.forward import store_statistics
from aelfast.kernels.gpu.matrices import padded
from aelfast.kernels.gpu.merge import add_target
from aelfast.kernels.gpu.terms import LOG_PROBS, logit_gradients, open_terms
from aelfast.kernels.gpu.tiles import HALF_PEAK, LN_2, LOG2_E, LOWEST, MAX_TILE, record_size, whole_tiles
from aelfast.kernels.gpu.transform import transform

STEP = tl.constexpr(8192)  # The words read at a time: enough bytes in flight for half the processors.
WARPS = 16


@triton.jit
def read(products, first, words):
    """STEP ids, and this program's products with them. Whole tiles are read, so that the loads are wide."""
    ids = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
    length = whole_tiles(words)
    return ids, tl.load(products + tl.program_id(0) * length + ids, ids < length.to(tl.int32))


@triton.jit
def read_logits(products, biases, seeds, first, words, scale, softcap):
    """STEP ids, and their `transform`. Without `biases`, the products are logits already."""
    ids, logits = read(products, first, words)
    slopes = 1.0
    if biases is not None:
        shifts = tl.load(biases + ids, ids < whole_tiles(words).to(tl.int32))
        key = None if seeds is None else tl.load(seeds + tl.program_id(0))
        logits, slopes = transform(logits, shifts, ids, words, key, scale, softcap)
    return ids, tl.where(ids < words, logits, float("-inf")), slopes


@triton.jit
def own_logit(products, biases, word, words, scale, softcap):
    """`transform` of one word, without noise."""
    product = tl.load(products + tl.program_id(0) * whole_tiles(words) + word)
    return transform(product, tl.load(biases + word), word, words, None, scale, softcap)


@triton.jit
def find_top(products, biases, seeds, words, scale, softcap):
    """The peak logit, and the first word that reaches it."""
    peaks = tl.full((STEP,), LOWEST, tl.float32)
    tops = tl.zeros((STEP,), tl.int32)
    for first in range(0, words, STEP):
        ids, logits, _ = read_logits(products, biases, seeds, first, words, scale, softcap)
        tops = tl.where(logits > peaks, ids, tops)
        peaks = tl.where(logits > peaks, logits, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, tops, words - 1))


@triton.jit
def narrow_row(products, words, DTYPE: tl.constexpr):
    return (products + tl.program_id(0) * whole_tiles(words)).to(tl.pointer_type(DTYPE))


@triton.jit
def overwrite(products, ids, values, words, DTYPE: tl.constexpr):
    tl.debug_barrier()  # Narrow values land on products that other threads have had to read.
    tl.store(narrow_row(products, words, DTYPE) + ids, values, ids < whole_tiles(words).to(tl.int32))


@triton.jit
def softmax_rows(
    products, biases, seeds, records, words, scale, softcap, D: tl.constexpr, DTYPE: tl.constexpr
):
    """Leave exp(logit - peak), and in `records` (rows,) the statistics that `forward_sweep` would."""
    peak, top = find_top(products, biases, seeds, words, scale, softcap)
    total = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits, _ = read_logits(products, biases, seeds, first, words, scale, softcap)
        masses = tl.exp2(logits - peak)
        total += masses
        overwrite(products, ids, masses * (HALF_PEAK if tl.float16 == DTYPE else 1.0), words, DTYPE)
    start = records + tl.program_id(0).to(tl.int64) * record_size(D)
    store_statistics(start + padded(D), peak, tl.sum(total), top, None)


@triton.jit
def softmax_backward_rows(
    products, pulls, biases, seeds, grad, expected, top, lse, boost, words, scale, softcap,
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
    slope = own_logit(products, biases, word, words, scale, softcap)[1]
    total = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits, slopes = read_logits(products, biases, seeds, first, words, scale, softcap)
        probabilities = tl.exp2(logits - log_mass)
        if pulls is not None:
            d_logits = probabilities * (read(pulls, first, words)[1] - centre) * factor
            d_logits = tl.where((ids < words) & (ids != word), d_logits, 0.0)
            total += d_logits
            overwrite(pulls, ids, d_logits * slopes, words, DTYPE)
        if PROBABILITIES:
            overwrite(
                products, ids, probabilities * (HALF_PEAK if tl.float16 == DTYPE else 1.0), words, DTYPE
            )
    if pulls is not None:
        tl.debug_barrier()  # Another thread wrote a zero there.
        tl.store(narrow_row(pulls, words, DTYPE) + word, -tl.sum(total) * slope)


@triton.jit
def loss_rows(
    products, biases, target, row_weight, boost, loss, lse, words, scale, softcap, smoothing,
    DTYPE: tl.constexpr, GRADIENTS: tl.constexpr,
):  # fmt: skip
    """Fill `loss` and `lse`. With GRADIENTS, leave `boost` times the logits' gradient."""
    row = tl.program_id(0).to(tl.int64)
    word = tl.load(target + row).to(tl.int32)
    kept = word >= 0
    word = tl.maximum(word, 0)
    logit = own_logit(products, biases, word, words, scale, softcap)[0]
    peaks = tl.full((STEP,), LOWEST, tl.float32)
    masses = tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits, _ = read_logits(products, biases, None, first, words, scale, softcap)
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
        factor = tl.load(row_weight + row) * (scale if boost is None else scale * tl.load(boost))
        at_target = smoothing - others * shrink / mass  # p[target] - (1 - smoothing)
        for first in range(0, words, STEP):
            ids, logits, slopes = read_logits(products, biases, None, first, words, scale, softcap)
            d_logits = tl.where(ids == word, at_target, tl.exp2(logits - peak) * (1 / mass))
            d_logits = (d_logits - smoothing / words) * factor * slopes
            overwrite(products, ids, tl.where(kept, d_logits, 0.0), words, DTYPE)


@triton.jit
def entropy_rows(products, biases, records, words, scale, softcap):
    """Fill `records` (rows,) as `entropy_sweep` does."""
    peak, top = find_top(products, biases, None, words, scale, softcap)
    rests, total = tl.zeros((STEP,), tl.float32), tl.zeros((STEP,), tl.float32)
    for first in range(0, words, STEP):
        ids, logits, _ = read_logits(products, biases, None, first, words, scale, softcap)
        masses, moments = lower(1.0, 0.0, logits - peak)
        rests += tl.where(ids == top, 0.0, masses)
        total += moments
    start = records + tl.program_id(0).to(tl.int64) * record_size(0)
    store_entropy(start, peak, tl.sum(rests), top, tl.sum(total), None)


@triton.jit
def entropy_backward_rows(products, biases, terms, boost, rows, words, scale, softcap, DTYPE: tl.constexpr):
    """Leave `boost` times the products' gradient. `terms` has `rows` rows, and starts at this block's."""
    known = open_terms(terms, tl.program_id(0), rows, LOG_PROBS, 0)
    factor = scale if boost is None else scale * tl.load(boost)
    for first in range(0, words, STEP):
        ids, logits, slopes = read_logits(products, biases, None, first, words, scale, softcap)
        d_logits = logit_gradients(logits, None, ids, known, 0.0, LOG_PROBS)
        overwrite(products, ids, d_logits * factor * slopes, words, DTYPE)


@triton.jit
def restrict_rows(products, biases, banned, words, scale, softcap, bans, dropped):
    """Leave the logits, with -inf for the `bans` words of `banned`, and outside the nucleus.

    That is what remains when the rarest words, with up to the share `dropped` of the mass, have gone.
    """
    for first in range(0, words, STEP):
        ids, logits, _ = read_logits(products, biases, None, first, words, scale, softcap)
        overwrite(products, ids, logits, words, tl.float32)
    tl.debug_barrier()
    if banned is not None:
        for first in range(0, bans, MAX_TILE):
            places = first + tl.arange(0, MAX_TILE)
            word = tl.load(banned + tl.program_id(0).to(tl.int64) * bans + places, places < bans, -1)
            tl.store(narrow_row(products, words, tl.float32) + word, float("-inf"), word >= 0)
        tl.debug_barrier()
    if dropped is not None:
        peak = find_top(products, None, None, words, scale, None)[0]
        floor = least_kept_mass(products, words, peak, dropped)
        for first in range(0, words, STEP):
            ids, logits, _ = read_logits(products, None, None, first, words, scale, None)
            kept = tl.where(tl.exp2(logits - peak) < floor, float("-inf"), logits)
            overwrite(products, ids, kept, words, tl.float32)


@triton.jit
def least_kept_mass(logits, words, peak, dropped):
    """A bisection in place of a sort. Masses up to 1 have 30 bits, and each pass settles two of them."""
    inside = masses_within(logits, words, peak, 0, 1 << 29)[1]
    allowed = dropped * inside
    bits, unit = tl.zeros((), tl.int32), tl.full((), 1 << 28, tl.int32)
    # The range that is left holds the mass `inside`. Well under twice its lower end, that is one word.
    while (unit > 0) & (inside >= 1.5 * bits.to(tl.float32, bitcast=True)):
        sums = masses_within(logits, words, peak, bits, unit)
        gone = tl.zeros((), tl.float32)
        for i in tl.static_range(3):
            bits += tl.where(sums[i] <= allowed, unit, 0)
            gone = tl.where(sums[i] <= allowed, sums[i], gone)
            inside = tl.where(sums[i] <= allowed, inside, tl.minimum(inside, sums[i]))
        inside, allowed, unit = inside - gone, allowed - gone, unit >> 2
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def masses_within(logits, words, peak, bits, unit):
    """The sums of the masses whose bits lie in the one, two and three `unit`s from `bits` on."""
    low, middle, high = (
        tl.zeros((STEP,), tl.float32),
        tl.zeros((STEP,), tl.float32),
        tl.zeros((STEP,), tl.float32),
    )
    for first in tl.range(0, words, STEP, num_stages=3):
        masses = tl.exp2(read_logits(logits, None, None, first, words, 1.0, None)[1] - peak)
        beyond = masses.to(tl.int32, bitcast=True) - bits
        masses = tl.where(beyond < 0, 0.0, masses)
        low += tl.where(beyond < unit, masses, 0.0)
        middle += tl.where(beyond < 2 * unit, masses, 0.0)
        high += tl.where(beyond < 3 * unit, masses, 0.0)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def summary_rows(products, biases, summaries, words, scale, softcap):
    """Fill `summaries` as `summary_sweep` does, in tiles of MAX_TILE. A program takes STEP words."""
    logits = read_logits(products, biases, None, tl.program_id(1) * STEP, words, scale, softcap)[1]
    count = tl.cdiv(words, MAX_TILE)
    tiles = tl.program_id(1) * (STEP // MAX_TILE) + tl.arange(0, STEP // MAX_TILE)
    places = summaries + (tl.program_id(0).to(tl.int64) * count + tiles) * 2
    store_summaries(places, tiles < count, tl.reshape(logits, (STEP // MAX_TILE, MAX_TILE)))
