# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The backward sweep of an expected embedding: each block's share of the hidden rows' gradient."""

import triton
import triton.language as tl

from aelfast.kernels.gpu import packed
from aelfast.kernels.gpu.matrices import close_sums, inner, open_rows, open_sums, open_tile, padded, row_dots
from aelfast.kernels.gpu.tiles import (
    LOG2_E,
    add_gradients,
    first_unit,
    logit_tile,
    record_size,
    row_ids,
    share,
)


@triton.jit
def backward_tiles(
    running, rows, tables, pack, limits, first, tiles, stride, descending, dtype, MODE: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    WORDS: tl.constexpr, RESIDENT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Add some tiles to `running`. Also returns how many of them were marked instead."""
    total, sums, unit = running
    states, grads, live, skipped, log_mass, centre = rows
    weight, embedding, biases, words, scale = tables
    marked = tl.zeros((), tl.int32)
    for step in tl.range(tiles, num_stages=STAGES):
        tile = packed.tile_at(pack, step, first, tiles, stride, descending, MODE)
        if MODE == packed.COARSE:
            ids, weights, logits, marked = packed.coarse_logits(
                pack, states, biases, limits, live, tile, marked, words, scale, dtype, True, WORDS, H
            )
            pulls = inner(grads, packed.embedding_tile(pack, tile, words, dtype, WORDS, H, D))
            pulls *= packed.note(pack, packed.EMBEDDING_STEP, ids, words)
        else:
            ids, weights, logits = logit_tile(
                states, weight, biases, tile, words, scale, dtype, WORDS, H, W_STRIDE, RESIDENT
            )
            pulls = inner(
                grads, open_tile(embedding, tile * WORDS, words, dtype, WORDS, D, E_STRIDE, RESIDENT)
            )
        slopes = tl.exp2(logits - log_mass[:, None]) * (pulls - centre[:, None])
        slopes = tl.where(ids[None, :] == skipped[:, None], 0.0, slopes)
        total += tl.sum(slopes, 1)
        if MODE == packed.COARSE:
            slopes *= packed.note(pack, packed.WEIGHT_STEP, ids, words)
        sums, unit = add_gradients(sums, unit, slopes, weights, dtype)
    return (total, sums, unit), marked


@triton.jit(do_not_specialize=["rows", "words", "descending"])
def backward_sweep(
    hidden, weight, embedding, biases, grad, expected, top, lse, order, records, rows, words, scale,
    descending, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, RESIDENT: tl.constexpr, STAGES: tl.constexpr, pack=None,
):  # fmt: skip
    """Fill `records` (splits, rows): the H sums of dS * weight, the sum of dS, and g·expected.

    dS = p * (g·E[word] - g·expected) cancels at the top word of a sharp softmax, so that word is left out.
    A row's dS add up to zero, which gives the merge the missing one exactly.
    """
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    slots = first_row + tl.arange(0, ROWS)
    live = slots < rows
    ids = row_ids(order, slots, live)
    dtype: tl.constexpr = hidden.dtype.element_ty
    centre = row_dots(grad, expected, ids, live, D)
    states = open_rows(hidden + ids * H, live, dtype, H, RESIDENT)
    grads = open_rows(grad + ids * D, live, dtype, D, RESIDENT)
    skipped = tl.load(top + ids, mask=live, other=0).to(tl.int32)
    log_mass = tl.load(lse + ids, mask=live, other=0.0) * LOG2_E

    starts = records + (split.to(tl.int64) * rows + slots) * record_size(H)
    tl.store(starts + padded(H) + 1, centre, mask=live)
    running = (
        tl.zeros((ROWS,), tl.float32),
        open_sums(starts, live, padded(H), RESIDENT),
        first_unit(ROWS, dtype),
    )
    own, tables = (states, grads, live, skipped, log_mass, centre), (weight, embedding, biases, words, scale)
    if pack is not None:
        pack, stride = packed.own_marks(pack, rows, words, first_row, first_tile, ROWS, WORDS)
        limits = packed.row_limits(
            pack, hidden, states, weight, biases, ids, live, skipped, words, scale, WORDS, H, W_STRIDE
        )
        running, tiles = backward_tiles(
            running, own, tables, pack, limits, split, tiles, stride, descending, dtype, packed.COARSE,
            H, D, W_STRIDE, E_STRIDE, WORDS, RESIDENT, STAGES,
        )  # fmt: skip
        tl.debug_barrier()  # One thread wrote the marks.
    running, _ = backward_tiles(
        running, own, tables, pack, None, first_tile, tiles, 1, descending, dtype,
        packed.PLAIN if pack is None else packed.MARKED, H, D, W_STRIDE, E_STRIDE, WORDS, RESIDENT, STAGES,
    )  # fmt: skip

    total, sums, unit = running
    close_sums(sums, unit, starts, live, padded(H))
    tl.store(starts + padded(H), total, mask=live)
