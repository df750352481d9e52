# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""Log-probabilities with entropy: the sweep, its merge, and the sweep for the hidden rows' gradient."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.forward import store_statistics
from aelfast.kernels.gpu.launch import dense, launch
from aelfast.kernels.gpu.matrices import open_rows, padded, store_sums, zero_sums
from aelfast.kernels.gpu.merge import load_records, word_logit
from aelfast.kernels.gpu.terms import (
    LOG_PROBS,
    NO_MASS,
    empty_terms,
    logit_gradients,
    open_terms,
    store_terms,
)
from aelfast.kernels.gpu.tiles import (
    LN_2,
    LOG2_E,
    LOWEST,
    MAX_TILE,
    add_gradients,
    first_unit,
    logit_tile,
    own_records,
    share,
)
from aelfast.kernels.interface import LogProbs


def terms_of(hidden: Tensor, target: Tensor, found: LogProbs, upstream: Sequence[Tensor]) -> Tensor:
    terms = empty_terms(hidden, LOG_PROBS.value)
    grid = terms.shape[1] // MAX_TILE.value, 1
    launch(entropy_terms, grid, (terms, *map(dense, (target, *found, *upstream))), (hidden.shape[0],))
    return terms


@triton.jit
def entropy_sweep(
    hidden, weight, biases, records, rows, words, scale, softcap,
    H: tl.constexpr, W_STRIDE: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `records` (splits, rows): the peak logit, the other words' mass, the top word, and the moment.

    The moment is the sum of mass * (logit - peak). The top word's mass of 1 would round a small rest away.
    """
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    states = open_rows(hidden + row * H, row < rows, hidden.dtype.element_ty, H)
    peak, top = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), -1, tl.int32)
    rest, moment = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in tl.range(tiles, num_stages=STAGES):
        ids, _, logits, _ = logit_tile(
            states, weight, biases, None, first_tile + step, words, scale, softcap, WORDS, H, W_STRIDE
        )
        grown = tl.maximum(peak, tl.max(logits, 1))
        gaps = logits - grown[:, None]
        top = tl.where(grown > peak, tl.min(tl.where(gaps == 0, ids[None, :], words - 1), 1), top)
        rest, moment = lower(rest + (grown > peak), moment, peak - grown)
        masses, moments = lower(1.0, 0.0, gaps)
        rest += tl.sum(tl.where(ids[None, :] == top[:, None], 0.0, masses), 1)
        peak, moment = grown, moment + tl.sum(moments, 1)

    starts, live = own_records(records, rows, first_row, split, ROWS, 0)
    store_entropy(starts, peak, rest, top, moment, live)


@triton.jit
def lower(mass, moment, gap):
    """The mass and moment of some words, measured from a peak that their own lies `gap` beyond."""
    shrink = tl.exp2(gap)
    return shrink * mass, shrink * (moment + mass * tl.maximum(gap, NO_MASS))


@triton.jit
def store_entropy(places, peak, rest, top, moment, live):
    store_statistics(places, peak, rest, top, live)
    tl.store(places + 3, moment, mask=live)


@triton.jit
def log1p(x):
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) / total


@triton.jit
def merge_entropy(
    records, hidden, weight, biases, target, of_target, entropy, lse, top, of_top, rows, splits, scale,
    softcap, STRIDE: tl.constexpr, H: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Fill the fields of `LogProbs`. All the splits are read at once."""
    row = tl.program_id(0).to(tl.int64)
    live, statistics, _ = load_records(records, row, rows, 0, splits, tl.arange(0, 1), 0, SPLITS)
    peaks = tl.load(statistics, live, LOWEST)
    rests, moments = tl.load(statistics + 1, live, 0.0), tl.load(statistics + 3, live, 0.0)
    tops = tl.load(statistics + 2, live, 0.0).to(tl.int32, bitcast=True)
    peak = tl.max(peaks)
    best = tl.min(tl.where(live & (peaks == peak), tops, 0x7FFFFFFF))
    rests, moments = lower(rests + (tops != best), moments, peaks - peak)
    rest = tl.sum(rests)
    log_total = tl.where(peak == LOWEST, float("nan"), log1p(rest))

    word = tl.load(target + row)
    logit = word_logit(hidden, row, weight, biases, word, scale, softcap, H, STRIDE)[0]
    tl.store(of_target + row, tl.where(word == best, 0.0, tl.minimum(logit - peak, 0.0)) * LN_2 - log_total)
    tl.store(entropy + row, log_total - tl.sum(moments) * LN_2 / (1 + rest))
    tl.store(lse + row, peak * LN_2 + log_total)
    tl.store(top + row, tl.maximum(best, 0).to(tl.int64))
    tl.store(of_top + row, -log_total)


@triton.jit
def expm1(x):
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return tl.where(x > -1 / 8, x * series, tl.exp(x) - 1)


@triton.jit
def entropy_terms(terms, target, of_target, entropy, lse, top, of_top, a, b, c, rows):
    """Fill `terms` from the fields of `LogProbs` and the upstream gradients, in `Sweeps`' letters."""
    slots = tl.program_id(0) * MAX_TILE + tl.arange(0, MAX_TILE)
    live = slots < rows
    a, b, c = tl.load(a + slots, live, 0.0), tl.load(b + slots, live, 0.0), tl.load(c + slots, live, 0.0)
    of_target, of_top = tl.load(of_target + slots, live, 0.0), tl.load(of_top + slots, live, 0.0)
    level = c - b * tl.load(entropy + slots, live, 0.0)
    at_target = tl.exp(of_target) * (level - b * tl.maximum(of_target, NO_MASS)) - a * expm1(of_target)
    found = (
        tl.load(lse + slots, live, float("inf")) * LOG2_E,
        level - a,
        tl.load(target + slots, live, 0),
        at_target,
        -b * LN_2,
        tl.load(top + slots, live, 0),
        tl.exp(of_top) * (level - a - b * of_top),
    )
    store_terms(terms, slots, rows, found, None)


@triton.jit
def entropy_backward_sweep(
    hidden, weight, biases, terms, records, rows, words, scale, softcap,
    H: tl.constexpr, W_STRIDE: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `records` (splits, rows) with the H sums of dS * weight."""
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    tl.assume(tiles > 0)
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    dtype: tl.constexpr = hidden.dtype.element_ty
    states = open_rows(hidden + row * H, row < rows, dtype, H)
    known = open_terms(terms, row, rows, LOG_PROBS, 1)
    sums, unit = zero_sums(ROWS, H), first_unit(ROWS, dtype)
    for step in tl.range(tiles, num_stages=STAGES):
        ids, weights, logits, slopes = logit_tile(
            states, weight, biases, None, first_tile + step, words, scale, softcap, WORDS, H, W_STRIDE
        )
        d_logits = logit_gradients(logits, None, ids[None, :], known, 0.0, LOG_PROBS)
        sums, unit = add_gradients(sums, unit, d_logits * slopes, weights, dtype)

    starts, live = own_records(records, rows, first_row, split, ROWS, H)
    store_sums(sums, unit, starts, live, padded(H))
