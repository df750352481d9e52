# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""Join the records that a sweep's blocks left. A program takes one row and COLUMNS of its columns.

The backward merges also fill the `terms` that the tables' gradients need.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import floats, launch
from aelfast.kernels.gpu.matrices import padded
from aelfast.kernels.gpu.terms import store_terms
from aelfast.kernels.gpu.tiles import LN_2, LOG2_E, LOWEST, MAX_TILE, record_size, whole_tiles
from aelfast.kernels.gpu.transform import transform
from aelfast.kernels.interface import Soft

# Up to a number of splits: the splits and columns that a program reads at once, and its warps.
SHAPES = (1, (1, 512, 4)), (72, (16, 256, 4)), (math.inf, (256, 32, 8))


def run(
    kernel: Any,
    rows: int,
    splits: int,
    width: int,
    tensors: tuple[Tensor | None, ...],
    numbers: tuple[float | None, ...],
    constants: tuple[int, ...],
) -> None:
    """Launch a merge of sums that are `width` wide. It waits on memory, so it reads many splits at once."""
    at_once, columns, warps = next(shape for most, shape in SHAPES if splits <= most)
    grid = rows, -(-width // columns) or 1
    launch(kernel, grid, tensors, (rows, splits, *numbers), (width, *constants, at_once, columns), warps)


def soft(records: Tensor, splits: int, hidden: Tensor, embedding: Tensor) -> Soft:
    rows, width = hidden.shape[0], embedding.shape[1]
    expected, top = floats(hidden, rows, width), hidden.new_empty(rows, dtype=torch.int64)
    result = Soft(expected, torch.empty_like(expected), top, floats(hidden, rows))
    run(
        merge_expected, rows, splits, width, (records, hidden, embedding, *result), (), (embedding.stride(0),)
    )
    return result


@triton.jit
def place(COLUMNS: tl.constexpr):
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def load_records(records, row, rows, first, splits, columns, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """For SPLITS splits: whether each exists, a pointer to its statistics, and its sums in `columns`."""
    ids = first + tl.arange(0, SPLITS)
    live = ids < splits
    starts = records + (ids.to(tl.int64) * rows + row) * record_size(WIDTH)
    mask = live[:, None] & (columns < padded(WIDTH))[None, :]
    return live, starts + padded(WIDTH), tl.load(starts[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def join_softmax(records, row, rows, splits, columns, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """The peak logit, the mass and sums relative to it, and the first word that reaches it."""
    peak = tl.full((), LOWEST, tl.float32)
    mass = tl.zeros((), tl.float32)
    top = tl.zeros((), tl.int32)
    sums = tl.zeros(columns.shape, tl.float32)
    for first in range(0, splits, SPLITS):
        live, statistics, partial = load_records(records, row, rows, first, splits, columns, WIDTH, SPLITS)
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
def word_logit(hidden, row, weight, biases, word, scale, softcap, H: tl.constexpr, STRIDE: tl.constexpr):
    """`transform` of one word in one row, without noise."""
    dtype: tl.constexpr = hidden.dtype.element_ty
    units = tl.arange(0, triton.next_power_of_2(H))
    products = load_word(hidden, row, H, units, H, dtype) * load_word(weight, word, STRIDE, units, H, dtype)
    return transform(tl.sum(products), tl.load(biases + word), word, word + 1, None, scale, softcap)


@triton.jit
def store_own_terms(terms, row, rows, log_mass, factor, word, exact):
    """The last row also fills the padding."""
    if tl.program_id(1) == 0:
        slots = row + tl.arange(0, MAX_TILE)
        own = slots == row
        found = (
            tl.where(own, log_mass, float("inf")),
            tl.where(own, factor, 0.0),
            word,
            tl.where(own, exact, 0.0),
        )
        store_terms(terms, slots, rows, found, own | ((row == rows - 1) & (slots < whole_tiles(rows))))


@triton.jit
def merge_expected(
    records, hidden, embedding, expected, offset, top, lse, rows, splits,
    D: tl.constexpr, STRIDE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, columns = place(COLUMNS)
    peak, mass, sums, word = join_softmax(records, row, rows, splits, columns, D, SPLITS)
    likeliest = load_word(embedding, word, STRIDE, columns, D, hidden.dtype.element_ty)
    mean = sums / mass
    tl.store(expected + row * D + columns, mean, mask=columns < D)
    tl.store(offset + row * D + columns, mean - likeliest, mask=columns < D)
    if tl.program_id(1) == 0:
        tl.store(top + row, word.to(tl.int64))
        tl.store(lse + row, (peak + tl.log2(mass)) * LN_2)


@triton.jit
def merge_backward(
    records, hidden, weight, biases, top, lse, grad_hidden, terms, rows, splits, scale, softcap,
    H: tl.constexpr, STRIDE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The records cover every word but the `top` one, if that is given."""
    row, columns = place(COLUMNS)
    totals = tl.zeros((SPLITS,), tl.float32)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, splits, SPLITS):
        live, statistics, partial = load_records(records, row, rows, first, splits, columns, H, SPLITS)
        if top is not None:
            totals += tl.load(statistics, mask=live, other=0.0)
        sums += tl.sum(partial, 0)
    if top is not None:
        word, total = tl.load(top + row), tl.sum(totals)
        slope = word_logit(hidden, row, weight, biases, word, scale, softcap, H, STRIDE)[1]
        sums -= total * slope * load_word(weight, word, STRIDE, columns, H, hidden.dtype.element_ty)
    if grad_hidden is not None:
        tl.store(grad_hidden + row * H + columns, sums * scale, mask=columns < H)
    if terms is not None:
        centre = tl.load(records + row * record_size(H) + padded(H) + 1)
        store_own_terms(terms, row, rows, tl.load(lse + row) * LOG2_E, centre, word, -total)


@triton.jit
def add_target(others_peak, others, logit):
    """From the other words' peak and mass: the row's peak, what that shrinks them by, its mass, its loss."""
    peak = tl.maximum(others_peak, logit)
    shrink = tl.exp2(others_peak - peak)
    mass = others * shrink + tl.exp2(logit - peak)
    # When the target is on top, most of a small loss is in what 1 + others rounds away.
    lost = tl.where(peak == logit, (others * shrink - (mass - 1)) / mass, 0.0)
    return peak, shrink, mass, (peak - logit) * LN_2 + tl.log(mass) + lost


@triton.jit
def merge_loss(
    records, hidden, weight, biases, target, row_weight, mean_weight, loss, lse, grad_hidden, terms,
    rows, splits, words, scale, softcap, smoothing,
    SUMMED: tl.constexpr, STRIDE: tl.constexpr, H: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The records, SUMMED wide, cover every word but the target, which joins them here."""
    row, columns = place(COLUMNS)
    dtype: tl.constexpr = hidden.dtype.element_ty
    word = tl.load(target + row)
    kept = word >= 0
    word = tl.maximum(word, 0)
    logit, slope = word_logit(hidden, row, weight, biases, word, scale, softcap, H, STRIDE)

    others_peak, others, sums, _ = join_softmax(records, row, rows, splits, columns, SUMMED, SPLITS)
    peak, shrink, mass, own_loss = add_target(others_peak, others, logit)
    log_mass = peak + tl.log2(mass)
    if tl.program_id(1) == 0:
        tl.store(loss + row, tl.where(kept, own_loss, 0.0))
        tl.store(lse + row, tl.where(kept, log_mass * LN_2, 0.0))

    factor = tl.where(kept, tl.load(row_weight + row), 0.0)
    at_target = smoothing - others * shrink / mass  # p[target] - (1 - smoothing)
    if grad_hidden is not None:
        sums = sums * (shrink / mass) + at_target * slope * load_word(weight, word, STRIDE, columns, H, dtype)
        if mean_weight is not None:
            sums -= smoothing * tl.load(mean_weight + columns, mask=columns < H, other=0.0)
        tl.store(grad_hidden + row * H + columns, tl.where(kept, factor * scale * sums, 0.0), columns < H)
    if terms is not None:
        exact = tl.where(kept, factor * (at_target - smoothing / words), 0.0)
        store_own_terms(terms, row, rows, tl.where(kept, log_mass, float("inf")), factor, word, exact)
