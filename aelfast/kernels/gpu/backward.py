# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The backward sweep of an expected embedding: each block's share of the hidden rows' gradient."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import close_sums, inner, open_rows, open_sums, open_tile, padded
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
def row_dots(left, right, ids, live, WIDTH: tl.constexpr):
    """(left[ids] * right[ids]).sum(1), a few columns at a time to spare registers."""
    total = tl.zeros((ids.shape[0], 32), tl.float32)
    for start in tl.static_range(0, WIDTH, 32):
        columns = start + tl.arange(0, 32)[None, :]
        places, mask = ids[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH)
        total += tl.load(left + places, mask, 0.0).to(tl.float32) * tl.load(right + places, mask, 0.0)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["rows", "words", "descending"])
def backward_sweep(
    hidden, weight, embedding, biases, grad, expected, top, lse, order, records, rows, words, scale,
    descending, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, RESIDENT: tl.constexpr, STAGES: tl.constexpr,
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

    total = tl.zeros((ROWS,), tl.float32)
    starts = records + (split.to(tl.int64) * rows + slots) * record_size(H)
    tl.store(starts + padded(H) + 1, centre, mask=live)
    sums = open_sums(starts, live, padded(H), RESIDENT)
    unit = first_unit(ROWS, dtype)
    for step in tl.range(tiles, num_stages=STAGES):
        tile = first_tile + step + descending * (tiles - 1 - 2 * step)
        word_ids, weights, logits = logit_tile(
            states, weight, biases, tile, words, scale, dtype, WORDS, H, W_STRIDE, RESIDENT
        )
        pulls = inner(grads, open_tile(embedding, tile * WORDS, words, dtype, WORDS, D, E_STRIDE, RESIDENT))
        slopes = tl.exp2(logits - log_mass[:, None]) * (pulls - centre[:, None])
        slopes = tl.where(word_ids[None, :] == skipped[:, None], 0.0, slopes)
        total += tl.sum(slopes, 1)
        sums, unit = add_gradients(sums, unit, slopes, weights, dtype)

    close_sums(sums, unit, starts, live, padded(H))
    tl.store(starts + padded(H), total, mask=live)
