# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""Join the records that a sweep's blocks left. A program takes one row and COLUMNS of its columns.

The backward merges also fill `terms` (4, padded rows), which is what `table_sweep` needs to know of each row.
"""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import padded
from aelfast.kernels.gpu.tiles import LN_2, LOG2_E, LOWEST, MAX_TILE, record_size

COLUMNS = tl.constexpr(128)
SPLITS = tl.constexpr(32)


@triton.jit
def place():
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def load_records(records, row, rows, first, splits, columns, WIDTH: tl.constexpr):
    """For SPLITS splits: whether each exists, a pointer to its statistics, and its sums in `columns`."""
    ids = first + tl.arange(0, SPLITS)
    live = ids < splits
    starts = records + (ids.to(tl.int64) * rows + row) * record_size(WIDTH)
    mask = live[:, None] & (columns < padded(WIDTH))[None, :]
    return live, starts + padded(WIDTH), tl.load(starts[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def join_softmax(records, row, rows, splits, columns, WIDTH: tl.constexpr):
    """The peak logit, the mass and sums relative to it, and the first word that reaches it."""
    peak = tl.full((), LOWEST, tl.float32)
    mass = tl.zeros((), tl.float32)
    top = tl.zeros((), tl.int32)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, splits, SPLITS):
        live, statistics, partial = load_records(records, row, rows, first, splits, columns, WIDTH)
        peaks = tl.load(statistics, mask=live, other=LOWEST)
        masses = tl.load(statistics + 1, mask=live, other=0.0)
        tops = tl.load(statistics + 2, mask=live, other=0.0).to(tl.int32, bitcast=True)
        grown = tl.maximum(peak, tl.max(peaks))
        top = tl.where(grown > peak, tl.min(tl.where(peaks == grown, tops, 0x7FFFFFFF)), top)
        shrink, shares = tl.exp2(peak - grown), tl.exp2(peaks - grown)
        mass = mass * shrink + tl.sum(masses * shares)
        sums = sums * shrink + tl.sum(partial * shares[:, None], 0)
        peak = grown
    return peak, mass, sums, top


@triton.jit
def load_word(table, word, stride, columns, width, dtype):
    """A table's row, rounded as the sweeps round it."""
    start = table + word.to(tl.int64) * stride
    return tl.load(start + columns, mask=columns < width, other=0.0).to(dtype).to(tl.float32)


@triton.jit
def store_terms(terms, row, rows, log_mass, factor, word, slope):
    """The last row also fills the padding, with rows whose probabilities are all zero."""
    if tl.program_id(1) == 0:
        stride = tl.cdiv(rows, MAX_TILE).to(tl.int64) * MAX_TILE
        slots = row + tl.arange(0, MAX_TILE)
        own = slots == row
        mask = own | ((row == rows - 1) & (slots < stride))
        bits = word.to(tl.int32).to(tl.float32, bitcast=True)
        tl.store(terms + slots, tl.where(own, log_mass, float("inf")), mask)
        tl.store(terms + stride + slots, tl.where(own, factor, 0.0), mask)
        tl.store(terms + 2 * stride + slots, bits, mask)
        tl.store(terms + 3 * stride + slots, tl.where(own, slope, 0.0), mask)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_expected(
    records, hidden, embedding, stride, expected, offset, top, lse, rows, splits, D: tl.constexpr
):
    row, columns = place()
    peak, mass, sums, word = join_softmax(records, row, rows, splits, columns, D)
    likeliest = load_word(embedding, word, stride, columns, D, hidden.dtype.element_ty)
    # A float32 product drops two bits, but a word with all the mass must give exactly its embedding.
    gap = tl.abs(sums - likeliest) - tl.abs(likeliest) * 2**-21
    mean = tl.where(tl.where(mass == 1, gap, 1.0) <= 0, likeliest, sums / mass)
    tl.store(expected + row * D + columns, mean, mask=columns < D)
    tl.store(offset + row * D + columns, mean - likeliest, mask=columns < D)
    if tl.program_id(1) == 0:
        tl.store(top + row, word.to(tl.int64))
        tl.store(lse + row, (peak + tl.log2(mass)) * LN_2)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_backward(
    records, hidden, weight, stride, top, lse, grad_hidden, terms, rows, splits, scale, H: tl.constexpr
):
    row, columns = place()
    total = tl.zeros((), tl.float32)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, splits, SPLITS):
        live, statistics, partial = load_records(records, row, rows, first, splits, columns, H)
        total += tl.sum(tl.load(statistics, mask=live, other=0.0))
        sums += tl.sum(partial, 0)
    word = tl.load(top + row)
    if grad_hidden is not None:
        sums -= total * load_word(weight, word, stride, columns, H, hidden.dtype.element_ty)
        tl.store(grad_hidden + row * H + columns, sums * scale, mask=columns < H)
    if terms is not None:
        centre = tl.load(records + row * record_size(H) + padded(H) + 1)
        store_terms(terms, row, rows, tl.load(lse + row) * LOG2_E, centre, word, -total)


@triton.jit(do_not_specialize=["rows", "words", "splits"])
def merge_loss(
    records, hidden, weight, stride, biases, target, row_weight, mean_weight, loss, lse, grad_hidden, terms,
    rows, words, splits, smoothing, H: tl.constexpr, SUMMED: tl.constexpr,
):  # fmt: skip
    """The records, SUMMED wide, cover every word but the target, which joins them here."""
    row, columns = place()
    dtype: tl.constexpr = hidden.dtype.element_ty
    word = tl.load(target + row)
    kept = word >= 0
    word = tl.maximum(word, 0)
    units = tl.arange(0, triton.next_power_of_2(H))
    products = load_word(hidden, row, H, units, H, dtype) * load_word(weight, word, stride, units, H, dtype)
    logit = tl.sum(products) * LOG2_E + tl.load(biases + word)

    others_peak, others, sums, _ = join_softmax(records, row, rows, splits, columns, SUMMED)
    peak = tl.maximum(others_peak, logit)
    shrink = tl.exp2(others_peak - peak)
    mass = others * shrink + tl.exp2(logit - peak)
    log_mass = peak + tl.log2(mass)
    if tl.program_id(1) == 0:
        # When the target is on top, most of a small loss is in what 1 + others rounds away.
        lost = tl.where(peak == logit, (others * shrink - (mass - 1)) / mass, 0.0)
        tl.store(loss + row, tl.where(kept, (peak - logit) * LN_2 + tl.log(mass) + lost, 0.0))
        tl.store(lse + row, tl.where(kept, log_mass * LN_2, 0.0))

    factor = tl.where(kept, tl.load(row_weight + row), 0.0)
    slope = smoothing - others * shrink / mass  # p[target] - (1 - smoothing)
    if grad_hidden is not None:
        sums = sums * (shrink / mass) + slope * load_word(weight, word, stride, columns, H, dtype)
        if mean_weight is not None:
            sums -= smoothing * tl.load(mean_weight + columns, mask=columns < H, other=0.0)
        tl.store(grad_hidden + row * H + columns, tl.where(kept, factor * sums, 0.0), mask=columns < H)
    if terms is not None:
        slope = tl.where(kept, factor * (slope - smoothing / words), 0.0)
        store_terms(terms, row, rows, tl.where(kept, log_mass, float("inf")), factor, word, slope)
