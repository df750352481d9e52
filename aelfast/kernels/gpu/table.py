# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The tables' gradients. A block owns a tile of words and streams the rows, so nothing needs atomics."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.matrices import inner, open_tile, store_sums, zero_sums
from aelfast.kernels.gpu.tiles import LOG2_E, add_gradients, first_unit, share, whole_tiles

LOSS_WEIGHT, SOFT_WEIGHT, SOFT_EMBEDDING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def table_sweep(
    hidden, weight, embedding, biases, grad, terms, grad_table, grad_bias, rows, words, scale, spread,
    KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    H_STRIDE: tl.constexpr, G_STRIDE: tl.constexpr, WORDS: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `grad_table` (splits, V, width) and `grad_bias` (splits, V), either of which may be None.

    `terms` (4, padded rows) has each row's log-sum-exp in base 2; its weight in the loss, or g·expected;
    the word whose logit's gradient would cancel; and that gradient. SOFT_EMBEDDING reads only the first.
    `spread` is the loss's smoothing / V.
    """
    first_word, split, first_tile, tiles = share(words, rows, WORDS, ROWS)
    tl.assume(tiles > 0)
    ids = first_word + tl.arange(0, WORDS)
    dtype: tl.constexpr = hidden.dtype.element_ty
    weights = open_tile(weight, first_word, words, dtype, WORDS, H, W_STRIDE)
    if KIND == SOFT_WEIGHT:
        embeddings = open_tile(embedding, first_word, words, dtype, WORDS, D, E_STRIDE)
    shifts = tl.load(biases + ids)

    width: tl.constexpr = D if KIND == SOFT_EMBEDDING else H
    stride = whole_tiles(rows)
    sums = zero_sums(WORDS, width)
    unit = first_unit(WORDS, dtype)
    total = tl.zeros((WORDS,), tl.float32)
    for step in tl.range(tiles, num_stages=STAGES):
        first = (first_tile + step) * ROWS
        slots = first + tl.arange(0, ROWS)
        values = open_tile(hidden, first, rows, dtype, ROWS, H, H_STRIDE)
        logits = inner(weights, values) * (scale * LOG2_E) + shifts[:, None]
        d_logits = tl.exp2(logits - tl.load(terms + slots)[None, :])
        if KIND == SOFT_EMBEDDING:
            values = open_tile(grad, first, rows, dtype, ROWS, D, G_STRIDE)
        else:
            factor = tl.load(terms + stride + slots)[None, :]
            word = tl.load(terms + 2 * stride + slots).to(tl.int32, bitcast=True)
            exact = tl.load(terms + 3 * stride + slots)
            if KIND == SOFT_WEIGHT:
                grads = open_tile(grad, first, rows, dtype, ROWS, D, G_STRIDE)
                d_logits *= inner(embeddings, grads) - factor
            else:
                d_logits = d_logits * factor - spread * factor
            d_logits = tl.where(ids[:, None] == word[None, :], exact[None, :], d_logits)
        if grad_bias is not None:
            total += tl.sum(d_logits, 1)
        if grad_table is not None:
            sums, unit = add_gradients(sums, unit, d_logits, values, dtype)

    places = split.to(tl.int64) * words + ids
    if grad_table is not None:
        unit *= 1.0 if KIND == SOFT_EMBEDDING else scale
        store_sums(sums, unit, grad_table + places * width, ids < words, width)
    if grad_bias is not None:
        tl.store(grad_bias + places, total * scale, mask=ids < words)
