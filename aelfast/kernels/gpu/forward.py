# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The forward sweep: each block's share of a softmax's mass, and of its weighted sum of a table."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import add_product, open_rows, open_tile, padded, store_sums, zero_sums
from aelfast.kernels.gpu.tiles import HALF_PEAK, LOWEST, logit_tile, own_records, row_ids, share, tile_at


@triton.jit
def forward_sweep(
    hidden, weight, embedding, biases, seeds, target, order, records, rows, words, scale, softcap, descending,
    H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `records` (splits, rows): D sums, then the peak logit, the mass, and the top word's bits.

    Mass and sums are relative to the peak. The loss passes `target` instead of `embedding`, and sums the
    weights (or nothing, if D is 0). Its target word is left out, because 1 - p would cancel.
    """
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    if tiles <= 0:
        return
    slots = first_row + tl.arange(0, ROWS)
    live = slots < rows
    row = row_ids(order, slots, live)
    dtype: tl.constexpr = hidden.dtype.element_ty
    boost: tl.constexpr = HALF_PEAK if dtype == tl.float16 else 1.0
    states = open_rows(hidden + row * H, live, dtype, H)
    keys = None if seeds is None else tl.load(seeds + row, live, 0)[:, None]
    if target is not None:
        skipped = tl.load(target + row, mask=live, other=-1).to(tl.int32)

    peak = tl.full((ROWS,), LOWEST, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    top = tl.zeros((ROWS,), tl.int32)
    sums = zero_sums(ROWS, D)
    for step in tl.range(tiles, num_stages=STAGES):
        tile = tile_at(step, first_tile, tiles, descending)
        ids, values, logits, slopes = logit_tile(
            states, weight, biases, keys, tile, words, scale, softcap, WORDS, H, W_STRIDE
        )
        if target is not None:
            logits = tl.where(ids[None, :] == skipped[:, None], float("-inf"), logits)
        tile_peak = tl.max(logits, 1)
        if embedding is not None:
            values = open_tile(embedding, tile * WORDS, words, dtype, WORDS, D, E_STRIDE)
            best = tl.min(tl.where(logits == tile_peak[:, None], ids[None, :], words - 1), 1)
            top = tl.where((tile_peak > peak) | ((tile_peak == peak) & (best < top)), best, top)
        grown = tl.maximum(peak, tile_peak)
        shrink = tl.exp2(peak - grown)
        peak = grown
        masses = tl.exp2(logits - peak[:, None])
        mass = mass * shrink + tl.sum(masses, 1)
        if embedding is None:
            masses *= slopes
        if D > 0:
            sums = add_product(sums, shrink, masses * boost, values)

    starts, live = own_records(records, rows, first_row, split, ROWS, D)
    store_sums(sums, tl.full((ROWS,), 1 / boost, tl.float32), starts, live, padded(D))
    store_statistics(starts + padded(D), peak, mass, top, live)


@triton.jit
def store_statistics(places, peak, mass, top, live):
    tl.store(places, peak, mask=live)
    tl.store(places + 1, mass, mask=live)
    tl.store(places + 2, top.to(tl.float32, bitcast=True), mask=live)
