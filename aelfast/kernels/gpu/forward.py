# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The forward sweep: each block's share of a softmax's mass, and of its weighted sum of a table."""

import triton
import triton.language as tl

from aelfast.kernels.gpu import packed
from aelfast.kernels.gpu.matrices import add_product, close_sums, open_rows, open_sums, open_tile, padded
from aelfast.kernels.gpu.tiles import HALF_PEAK, LOWEST, logit_tile, record_size, row_ids, share


@triton.jit
def forward_tiles(
    running, states, live, skipped, tables, embedding, pack, limits, first, tiles, stride, descending, dtype,
    MODE: tl.constexpr, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    WORDS: tl.constexpr, RESIDENT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Add some tiles to `running`. Also returns how many of them were marked instead."""
    peak, mass, top, sums = running
    weight, biases, words, scale = tables
    marked = tl.zeros((), tl.int32)
    for step in tl.range(tiles, num_stages=STAGES):
        tile = packed.tile_at(pack, step, first, tiles, stride, descending, MODE)
        boost = HALF_PEAK if dtype == tl.float16 else 1.0
        if MODE == packed.COARSE:
            ids, _, logits, marked = packed.coarse_logits(
                pack, states, biases, limits, live, tile, marked, words, scale, dtype, False, WORDS, H
            )
            values = packed.embedding_tile(pack, tile, words, dtype, WORDS, H, D)
            boost = packed.note(pack, packed.EMBEDDING_STEP, ids, words)
        else:
            ids, values, logits = logit_tile(
                states, weight, biases, tile, words, scale, dtype, WORDS, H, W_STRIDE, RESIDENT
            )
            if embedding is not None:
                values = open_tile(embedding, tile * WORDS, words, dtype, WORDS, D, E_STRIDE, RESIDENT)
        if skipped is not None:
            logits = tl.where(ids[None, :] == skipped[:, None], float("-inf"), logits)
        tile_peak = tl.max(logits, 1)
        if embedding is not None:
            best = tl.min(tl.where(logits == tile_peak[:, None], ids[None, :], words - 1), 1)
            top = tl.where((tile_peak > peak) | ((tile_peak == peak) & (best < top)), best, top)
        grown = tl.maximum(peak, tile_peak)
        shrink = tl.exp2(peak - grown)
        peak = grown
        masses = tl.exp2(logits - peak[:, None])
        mass = mass * shrink + tl.sum(masses, 1)
        if D > 0:
            sums = add_product(sums, shrink, masses * boost, values)
    return (peak, mass, top, sums), marked


@triton.jit(do_not_specialize=["rows", "words", "descending"])
def forward_sweep(
    hidden, weight, embedding, biases, target, order, records, rows, words, scale, descending,
    H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, RESIDENT: tl.constexpr, STAGES: tl.constexpr, pack=None,
):  # fmt: skip
    """Fill `records` (splits, rows): D sums, then the peak logit, the mass, and the top word's bits.

    Mass and sums are relative to the peak. The loss passes `target` instead of `embedding`, and sums the
    weights (or nothing, if D is 0). Its target word is left out, because 1 - p would cancel.
    """
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    slots = first_row + tl.arange(0, ROWS)
    live = slots < rows
    ids = row_ids(order, slots, live)
    dtype: tl.constexpr = hidden.dtype.element_ty
    states = open_rows(hidden + ids * H, live, dtype, H, RESIDENT)
    skipped = None if target is None else tl.load(target + ids, mask=live, other=-1).to(tl.int32)

    starts = records + (split.to(tl.int64) * rows + slots) * record_size(D)
    sums = open_sums(starts, live, padded(D), RESIDENT)
    running = (
        tl.full((ROWS,), LOWEST, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS,), tl.int32),
        sums,
    )
    tables = weight, biases, words, scale
    if pack is not None:
        pack, stride = packed.own_marks(pack, rows, words, first_row, first_tile, ROWS, WORDS)
        limits = packed.row_limits(
            pack, hidden, states, weight, biases, ids, live, None, words, scale, WORDS, H, W_STRIDE
        )
        running, tiles = forward_tiles(
            running, states, live, None, tables, embedding, pack, limits, split, tiles, stride, descending,
            dtype, packed.COARSE, H, D, W_STRIDE, E_STRIDE, WORDS, RESIDENT, STAGES,
        )  # fmt: skip
        tl.debug_barrier()  # One thread wrote the marks.
    running, _ = forward_tiles(
        running, states, live, skipped, tables, embedding, pack, None, first_tile, tiles, 1, descending,
        dtype, packed.PLAIN if pack is None else packed.MARKED,
        H, D, W_STRIDE, E_STRIDE, WORDS, RESIDENT, STAGES,
    )  # fmt: skip

    peak, mass, top, sums = running
    boost: tl.constexpr = HALF_PEAK if dtype == tl.float16 else 1.0
    close_sums(sums, tl.full((ROWS,), 1 / boost, tl.float32), starts, live, padded(D))
    tl.store(starts + padded(D), peak, mask=live)
    tl.store(starts + padded(D) + 1, mass, mask=live)
    tl.store(starts + padded(D) + 2, top.to(tl.float32, bitcast=True), mask=live)
