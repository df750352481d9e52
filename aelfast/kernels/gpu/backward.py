# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The backward sweep of an expected embedding: each block's share of the hidden rows' gradient."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import inner, open_rows, open_tile, padded, row_dots, store_sums, zero_sums
from aelfast.kernels.gpu.tiles import (
    LOG2_E,
    add_gradients,
    first_unit,
    logit_tile,
    own_records,
    row_ids,
    share,
    tile_at,
)


@triton.jit
def backward_sweep(
    hidden, weight, embedding, biases, seeds, grad, expected, top, lse, order, records, rows, words, scale,
    softcap, descending, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `records` (splits, rows): the H sums of dS * weight, the sum of dS, and g·expected.

    dS = p * (g·E[word] - g·expected) cancels at the top word of a sharp softmax, so that word is left out.
    A row's dS add up to zero, which gives the merge the missing one exactly.
    """
    first_row, split, first_tile, tiles = share(rows, words, ROWS, WORDS)
    if tiles <= 0:
        return
    slots = first_row + tl.arange(0, ROWS)
    live = slots < rows
    row = row_ids(order, slots, live)
    dtype: tl.constexpr = hidden.dtype.element_ty
    centre = row_dots(grad, expected, row, live, D)
    states = open_rows(hidden + row * H, live, dtype, H)
    grads = open_rows(grad + row * D, live, dtype, D)
    keys = None if seeds is None else tl.load(seeds + row, live, 0)[:, None]
    skipped = tl.load(top + row, mask=live, other=0).to(tl.int32)
    log_mass = tl.load(lse + row, mask=live, other=0.0) * LOG2_E

    total = tl.zeros((ROWS,), tl.float32)
    sums, unit = zero_sums(ROWS, H), first_unit(ROWS, dtype)
    for step in tl.range(tiles, num_stages=STAGES):
        tile = tile_at(step, first_tile, tiles, descending)
        ids, weights, logits, slopes = logit_tile(
            states, weight, biases, keys, tile, words, scale, softcap, WORDS, H, W_STRIDE
        )
        pulls = inner(grads, open_tile(embedding, tile * WORDS, words, dtype, WORDS, D, E_STRIDE))
        d_logits = tl.exp2(logits - log_mass[:, None]) * (pulls - centre[:, None])
        d_logits = tl.where(ids[None, :] == skipped[:, None], 0.0, d_logits)
        total += tl.sum(d_logits, 1)
        sums, unit = add_gradients(sums, unit, d_logits * slopes, weights, dtype)

    starts, live = own_records(records, rows, first_row, split, ROWS, H)
    store_sums(sums, unit, starts, live, padded(H))
    tl.store(starts + padded(H), total, mask=live)
    tl.store(starts + padded(H) + 1, centre, mask=live)
