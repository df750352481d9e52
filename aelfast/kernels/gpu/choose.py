# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""Top-k and sampling: a sweep keeps each tile's peak and mass, then a row revisits its winning tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import together
from aelfast.kernels.gpu.matrices import open_rows, open_tile
from aelfast.kernels.gpu.tiles import LN_2, LOWEST, logit_tile, share, whole_tiles
from aelfast.kernels.gpu.transform import transform

SCAN = tl.constexpr(1024)  # Tiles' summaries read at a time.
NO_KEY = tl.constexpr(-(2**63))
WARPS = 8


class Summaries(NamedTuple):
    """A batch of rows that has been swept, with the first tensors and constants of a `pick` kernel."""

    batch: slice
    operands: tuple[Tensor, Tensor, Tensor | None, Tensor]
    constants: tuple[int, int, int]


@triton.jit
def summary_sweep(
    hidden, weight, biases, summaries, rows, words, scale, softcap,
    H: tl.constexpr, W_STRIDE: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `summaries` (rows, tiles, 2) with each tile's peak logit and its mass relative to that."""
    first_row, _, first_tile, tiles = share(rows, words, ROWS, WORDS)
    ids = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    states = open_rows(hidden + ids * H, ids < rows, hidden.dtype.element_ty, H)
    starts = summaries + ids * tl.cdiv(words, WORDS) * 2
    for step in tl.range(tiles, num_stages=STAGES):
        tile = first_tile + step
        logits = logit_tile(states, weight, biases, None, tile, words, scale, softcap, WORDS, H, W_STRIDE)[2]
        store_summaries(starts + 2 * tile, ids < rows, logits)


@triton.jit
def store_summaries(places, live, logits):
    """One for each row of `logits`."""
    peak = tl.maximum(tl.max(logits, 1), LOWEST)
    mass = tl.sum(tl.exp2(logits - peak[:, None]), 1)
    tl.store(places[:, None] + tl.arange(0, 2)[None, :], tl.join(peak, mass), live[:, None])


@triton.jit
def load_summaries(summaries, first, tiles):
    ids = first + tl.arange(0, SCAN)
    peaks = tl.load(summaries + 2 * ids, mask=ids < tiles, other=LOWEST)
    return ids, peaks, tl.load(summaries + 2 * ids + 1, mask=ids < tiles, other=0.0)


@triton.jit
def relative_masses(peaks, masses, peak):
    """In float64, so that a cumulative sum resolves the rarest word."""
    return (tl.exp2(peaks - peak) * masses).to(tl.float64)


@triton.jit
def join_summaries(summaries, tiles):
    """A row's peak logit, and its mass relative to that."""
    highest = tl.full((SCAN,), LOWEST, tl.float32)
    for first in range(0, tiles, SCAN):
        highest = tl.maximum(highest, load_summaries(summaries, first, tiles)[1])
    peak = tl.max(highest)
    total = tl.zeros((SCAN,), tl.float64)
    for first in range(0, tiles, SCAN):
        _, peaks, masses = load_summaries(summaries, first, tiles)
        total += relative_masses(peaks, masses, peak)
    return peak, tl.sum(total)


@triton.jit
def revisit(
    state, source, biases, tile, words, scale, softcap,
    WORDS: tl.constexpr, H: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """A tile's ids, and its logits less their own peak.

    They round differently from the sweep's. Measuring them from the sweep's peak for the tile keeps the top
    word's log-probability exact even when it is nearly zero.
    """
    ids = tile * WORDS + tl.arange(0, WORDS)
    if H == 0:
        dots = tl.load(source + ids, ids < words, float("-inf"))
    else:
        weights = open_tile(source, tile * WORDS, words, state[0].dtype, WORDS, H, STRIDE)
        dots = tl.zeros((WORDS,), tl.float32)
        for i in tl.static_range(len(state)):
            dots += tl.sum(weights[i].to(tl.float32) * state[i].to(tl.float32), 1)
    logits = dots
    if biases is not None:
        logits = transform(dots, tl.load(biases + ids), ids, words, None, scale, softcap)[0]
    return ids, logits - tl.maximum(tl.max(logits), LOWEST)


@triton.jit
def open_row(hidden, source, summaries, words, WORDS: tl.constexpr, H: tl.constexpr):
    """`source` is the weight or, if H is 0, the rows' products with it (their logits, without `biases`)."""
    row = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(words, WORDS)
    only = tl.zeros((1,), tl.int32)
    state = open_rows(hidden + row * H + only, only == 0, hidden.dtype.element_ty, H)
    if H == 0:
        source += row * whole_tiles(words)
    return row, state, source, summaries + row * tiles * 2, tiles


@triton.jit
def flip(bits):
    """Between a float's bits and an integer that sorts as the float does."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def to_keys(values, ids, live):
    """Distinct integers that sort by value and then by falling id. NaN sorts too, so ids stay distinct."""
    keys = (flip(values.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (0x7FFFFFFF - ids).to(tl.int64)
    return tl.where(live, keys, NO_KEY)


@triton.jit
def from_key(key):
    return flip((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True), 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def best_below(keys, bound):
    return tl.max(tl.where(keys < bound, keys, NO_KEY))


@together(3)
@triton.jit
def pick_top(
    hidden, source, biases, summaries, log_probs, chosen, words, scale, softcap, k,
    H: tl.constexpr, W_STRIDE: tl.constexpr, WORDS: tl.constexpr, MAX_K: tl.constexpr,
):  # fmt: skip
    """The k best words lie in the k tiles with the highest peaks."""
    row, state, source, summaries, tiles = open_row(hidden, source, summaries, words, WORDS, H)
    peak, mass = join_summaries(summaries, tiles)
    candidates = tl.full((MAX_K, WORDS), NO_KEY, tl.int64)
    bound = tl.full((), 2**63 - 1, tl.int64)
    for rank in range(tl.minimum(k, tiles)):
        found = tl.full((SCAN,), NO_KEY, tl.int64)
        for first in range(0, tiles, SCAN):
            tile_ids, peaks, _ = load_summaries(summaries, first, tiles)
            keys = to_keys(peaks, tile_ids, tile_ids < tiles)
            found = tl.where((keys < bound) & (keys > found), keys, found)
        bound = tl.max(found)
        tile_peak, tile = from_key(bound)
        ids, logits = revisit(state, source, biases, tile, words, scale, softcap, WORDS, H, W_STRIDE)
        word_keys = to_keys(logits + (tile_peak - peak), ids, ids < words)
        candidates = tl.where(tl.arange(0, MAX_K)[:, None] == rank, word_keys[None, :], candidates)

    log_mass = tl.log(mass).to(tl.float32)
    bound = tl.full((), 2**63 - 1, tl.int64)
    for rank in range(k):
        bound = best_below(candidates, bound)
        logit, word = from_key(bound)
        tl.store(log_probs + row * k + rank, logit * LN_2 - log_mass)
        tl.store(chosen + row * k + rank, word.to(tl.int64))


@triton.jit
def locate(masses, point):
    """The entry in whose mass `point` falls, and the mass before it.

    That is the last entry with any mass to start at or before the point, so rounding can never select a
    banned word. The entry is -1 if there is none.
    """
    ids = tl.arange(0, masses.shape[0])
    possible = masses > 0
    starts = tl.cumsum(masses, 0) - masses
    entry = tl.max(tl.where(possible & (starts <= point), ids, -1))
    return entry, tl.sum(tl.where(ids == entry, starts, 0.0))


@together(3)
@triton.jit
def pick_sample(
    hidden, source, biases, summaries, uniform, log_probs, chosen, words, scale, softcap,
    H: tl.constexpr, W_STRIDE: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    row, state, source, summaries, tiles = open_row(hidden, source, summaries, words, WORDS, H)
    peak, mass = join_summaries(summaries, tiles)
    point = tl.load(uniform + row) * mass
    tile = tl.zeros((), tl.int32)
    within = tl.zeros((), tl.float64)
    for first in range(0, tiles, SCAN):
        _, peaks, masses = load_summaries(summaries, first, tiles)
        shares = relative_masses(peaks, masses, peak)
        entry, before = locate(shares, point)
        tile = tl.where(entry >= 0, first + entry, tile)
        within = tl.where(entry >= 0, point - before, within)
        point -= tl.sum(shares)

    tile_peak = tl.load(summaries + 2 * tile)
    fraction = within / relative_masses(tile_peak, tl.load(summaries + 2 * tile + 1), peak)
    ids, logits = revisit(state, source, biases, tile, words, scale, softcap, WORDS, H, W_STRIDE)
    word_masses = tl.where(ids < words, tl.exp2(logits), 0.0).to(tl.float64)
    word = tile * WORDS + tl.maximum(locate(word_masses, fraction * tl.sum(word_masses))[0], 0)
    logit = tl.sum(tl.where(ids == word, logits, 0.0)) + (tile_peak - peak)
    tl.store(log_probs + row, logit * LN_2 - tl.log(mass).to(tl.float32))
    tl.store(chosen + row, word.to(tl.int64))
