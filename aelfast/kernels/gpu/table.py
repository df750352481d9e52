# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The tables' gradients. A block owns a tile of words and streams the rows, so nothing needs atomics."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import close_sums, inner, open_sums, open_tile
from aelfast.kernels.gpu.tiles import LOG2_E, MAX_TILE, add_gradients, first_unit, share

LOSS_WEIGHT, SOFT_WEIGHT, SOFT_EMBEDDING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit(do_not_specialize=["rows", "words"])
def table_sweep(
    hidden, weight, embedding, biases, grad, terms, grad_table, grad_bias, rows, words, scale, spread,
    KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    H_STRIDE: tl.constexpr, G_STRIDE: tl.constexpr, WORDS: tl.constexpr, ROWS: tl.constexpr,
    RESIDENT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `grad_table` (splits, V, width) and `grad_bias` (splits, V), either of which may be None.

    `terms` (4, padded rows) has each row's log-sum-exp in base 2; its weight in the loss, or g·expected;
    the word whose logit's gradient would cancel; and that gradient. SOFT_EMBEDDING reads only the first.
    `spread` is the loss's smoothing / V.
    """
    first_word, split, first_tile, tiles = share(words, rows, WORDS, ROWS)
    ids = first_word + tl.arange(0, WORDS)
    dtype: tl.constexpr = hidden.dtype.element_ty
    weights = open_tile(weight, first_word, words, dtype, WORDS, H, W_STRIDE, RESIDENT)
    if KIND == SOFT_WEIGHT:
        embeddings = open_tile(embedding, first_word, words, dtype, WORDS, D, E_STRIDE, RESIDENT)
    shifts = tl.load(biases + ids)

    width: tl.constexpr = D if KIND == SOFT_EMBEDDING else H
    stride = tl.cdiv(rows, MAX_TILE).to(tl.int64) * MAX_TILE
    places = split.to(tl.int64) * words + ids
    if grad_table is not None:
        sums = open_sums(grad_table + places * width, ids < words, width, RESIDENT)
    unit = first_unit(WORDS, dtype)
    total = tl.zeros((WORDS,), tl.float32)
    for step in tl.range(tiles, num_stages=STAGES):
        first = (first_tile + step) * ROWS
        slots = first + tl.arange(0, ROWS)
        values = open_tile(hidden, first, rows, dtype, ROWS, H, H_STRIDE, RESIDENT)
        logits = inner(weights, values) * (scale * LOG2_E) + shifts[:, None]
        slopes = tl.exp2(logits - tl.load(terms + slots)[None, :])
        if KIND == SOFT_EMBEDDING:
            values = open_tile(grad, first, rows, dtype, ROWS, D, G_STRIDE, RESIDENT)
        else:
            factor = tl.load(terms + stride + slots)[None, :]
            word = tl.load(terms + 2 * stride + slots).to(tl.int32, bitcast=True)
            exact = tl.load(terms + 3 * stride + slots)
            if KIND == SOFT_WEIGHT:
                grads = open_tile(grad, first, rows, dtype, ROWS, D, G_STRIDE, RESIDENT)
                slopes *= inner(embeddings, grads) - factor
            else:
                slopes = slopes * factor - spread * factor
            slopes = tl.where(ids[:, None] == word[None, :], exact[None, :], slopes)
        if grad_bias is not None:
            total += tl.sum(slopes, 1)
        if grad_table is not None:
            sums, unit = add_gradients(sums, unit, slopes, values, dtype)

    if grad_table is not None:
        unit *= 1.0 if KIND == SOFT_EMBEDDING else scale
        close_sums(sums, unit, grad_table + places * width, ids < words, width)
    if grad_bias is not None:
        tl.store(grad_bias + places, total * scale, mask=ids < words)
