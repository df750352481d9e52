# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The tables' gradients. A block owns a tile of words and sees every row, so nothing needs atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu import hopper, tilings
from aelfast.kernels.gpu.launch import floats, launch, streamable
from aelfast.kernels.gpu.matrices import inner, open_tile, store_sums, streamed_width, zero_sums
from aelfast.kernels.gpu.terms import (
    LOSS_WEIGHT,
    SOFT_EMBEDDING,
    SOFT_WEIGHT,
    logit_gradients,
    open_terms,
    term_count,
)
from aelfast.kernels.gpu.tiles import add_gradients, first_unit, share
from aelfast.kernels.gpu.transform import numbers_of, seeds_of, transform
from aelfast.kernels.interface import FEW_ROWS, Gradients, Tables

STRIP = tl.constexpr(64)  # The columns that `table_tile` takes at a time.


def fits(kind: int, hidden: Tensor, tables: Tables, needs: Sequence[bool]) -> bool:
    """Whether `gradients` can make those of (weight, embedding, bias) that are needed."""
    for_weight, for_embedding, for_bias = needs
    return hidden.shape[0] <= FEW_ROWS or (
        (not (for_weight or for_bias) or _plan(kind, hidden, tables) is not None)
        and (not for_embedding or _plan(SOFT_EMBEDDING.value, hidden, tables) is not None)
    )


def gradients(
    kind: int,
    hidden: Tensor,
    staged: Tables,
    grad: Tensor | None,
    terms: Tensor,
    dtypes: Sequence[torch.dtype | None],
    spread: float = 0.0,
) -> Gradients:
    """Those of (weight, embedding, bias) in `dtypes`, where None skips one."""
    weight, embedding, biases, options = staged
    hidden, grad = streamable(hidden, hidden.dtype), None if grad is None else streamable(grad, hidden.dtype)
    (rows, hidden_width), (words, width) = hidden.shape, embedding.shape
    operands = hidden, weight, embedding, biases, seeds_of(options), grad, terms
    numbers, shapes = (rows, words, *numbers_of(options), spread), (weight.shape, embedding.shape, (words,))
    strides = weight.stride(0), embedding.stride(0), hidden.stride(0), 0 if grad is None else grad.stride(0)

    def allocate(index: int | None, splits: int = 1) -> Tensor | None:
        """Several splits leave float32 shares, to be summed."""
        if index is None or dtypes[index] is None:
            return None
        shape = shapes[index]
        return hidden.new_empty(shape, dtype=dtypes[index]) if splits == 1 else floats(hidden, splits, *shape)

    def sweep(kind: int, *indices: int | None) -> list[Tensor | None]:
        for_hopper = kind == LOSS_WEIGHT.value and dtypes[0] in (torch.bfloat16, torch.float32)
        faster = hopper.plan(hopper.Kind.LOSS_WEIGHT, hidden, staged) if for_hopper else None
        plan = faster or _plan(kind, hidden, staged)
        assert plan, "`fits` accepts only what stays on chip"
        found = [allocate(index, plan.splits) for index in indices]
        if faster:
            hopper.loss_weight(faster, hidden, staged, terms, spread, *found)
        else:
            constants = kind, hidden_width, width, *strides, *plan.tiles
            launch(table_sweep, plan.grid, (*operands, *found), numbers, constants, plan.warps)
        return [
            each if each is None or index is None or plan.splits == 1 else each.sum(0).to(dtypes[index])
            for each, index in zip(found, indices, strict=True)
        ]

    needs_logits = dtypes[0] or dtypes[2]
    if rows <= FEW_ROWS:
        held, tile, warps, stages, _ = tilings.by_strips(hidden.get_device())
        found = allocate(0), allocate(1), allocate(2)
        constants = kind if needs_logits else SOFT_EMBEDDING.value, hidden_width, width, *strides
        grid = -(-words // held), 1
        launch(table_tile, grid, (*operands, *found), numbers, (*constants, held, tile, stages), warps)
        return found
    grad_weight, grad_bias = sweep(kind, 0, 2) if needs_logits else (None, None)
    return grad_weight, sweep(SOFT_EMBEDDING.value, 1, None)[0] if dtypes[1] else None, grad_bias


def _plan(kind: int, hidden: Tensor, tables: Tables) -> tilings.Plan | None:
    (rows, hidden_width), (words, width) = hidden.shape, tables.embedding.shape
    both = hidden_width, width
    held = both if kind == SOFT_WEIGHT.value else both[:1]
    streamed = both if kind in (SOFT_WEIGHT.value, SOFT_EMBEDDING.value) else both[:1]
    summed = both[kind == SOFT_EMBEDDING.value]
    vectors = max(4, term_count.fn(kind) + (0 if tables.options.seeds is None else 2))
    return tilings.plan(hidden.dtype, hidden.get_device(), held, streamed, summed, words, rows, None, vectors)


@triton.jit
def table_sweep(
    hidden, weight, embedding, biases, seeds, grad, terms, grad_table, grad_bias, rows, words, scale, softcap,
    spread, KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr,
    E_STRIDE: tl.constexpr, H_STRIDE: tl.constexpr, G_STRIDE: tl.constexpr, WORDS: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `grad_table` (splits, V, width) and `grad_bias` (splits, V), either of which may be None."""
    first_word, split, first_tile, tiles = share(words, rows, WORDS, ROWS)
    tl.assume(tiles > 0)
    ids = first_word + tl.arange(0, WORDS)
    dtype: tl.constexpr = hidden.dtype.element_ty
    weights = open_tile(weight, first_word, words, dtype, WORDS, H, W_STRIDE)
    if KIND == SOFT_WEIGHT:
        embeddings = open_tile(embedding, first_word, words, dtype, WORDS, D, E_STRIDE)
    shifts = tl.load(biases + ids)

    width: tl.constexpr = D if KIND == SOFT_EMBEDDING else H
    sums = zero_sums(WORDS, width)
    unit = first_unit(WORDS, dtype)
    total = tl.zeros((WORDS,), tl.float32)
    for step in tl.range(tiles, num_stages=STAGES):
        first = (first_tile + step) * ROWS
        slots = first + tl.arange(0, ROWS)
        values = open_tile(hidden, first, rows, dtype, ROWS, H, H_STRIDE)
        keys = None if seeds is None else tl.load(seeds + slots, slots < rows, 0)[None, :]
        logits, slopes = transform(
            inner(weights, values), shifts[:, None], ids[:, None], words, keys, scale, softcap
        )
        if grad is not None:
            grads = open_tile(grad, first, rows, dtype, ROWS, D, G_STRIDE)
        pulls = inner(embeddings, grads) if KIND == SOFT_WEIGHT else None
        known = open_terms(terms, slots, rows, KIND, 0)
        d_logits = logit_gradients(logits, pulls, ids[:, None], known, spread, KIND)
        if KIND == SOFT_EMBEDDING:
            values = grads
        else:
            d_logits *= slopes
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


@triton.jit
def table_tile(
    hidden, weight, embedding, biases, seeds, grad, terms, grad_weight, grad_embedding, grad_bias, rows,
    words, scale, softcap, spread, KIND: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr, H_STRIDE: tl.constexpr, G_STRIDE: tl.constexpr,
    WORDS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill every gradient that is not None, for up to ROWS rows.

    These leave nothing to stream, so a block goes along the widths instead. It keeps no running sums, so two
    share a processor, and one's reads run behind the other's writes.
    """
    ids, slots = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, ROWS)
    keys = None if seeds is None else tl.load(seeds + slots, slots < rows, 0)[None, :]
    products = inner_by_strips(weight, ids, words, hidden, slots, rows, H, W_STRIDE, H_STRIDE, STAGES)
    shifts = tl.load(biases + ids)[:, None]
    logits, slopes = transform(products, shifts, ids[:, None], words, keys, scale, softcap)
    known = open_terms(terms, slots, rows, KIND, 0)
    if grad_embedding is not None:
        probabilities = logit_gradients(logits, None, ids[:, None], known, spread, SOFT_EMBEDDING)
        store_by_strips(grad_embedding, ids, words, probabilities, 1.0, grad, slots, rows, D, G_STRIDE)
    if KIND != SOFT_EMBEDDING:
        pulls = None
        if KIND == SOFT_WEIGHT:
            pulls = inner_by_strips(embedding, ids, words, grad, slots, rows, D, E_STRIDE, G_STRIDE, STAGES)
        d_logits = logit_gradients(logits, pulls, ids[:, None], known, spread, KIND) * slopes
        if grad_bias is not None:
            tl.store(grad_bias + ids, tl.sum(d_logits, 1) * scale, mask=ids < words)
        if grad_weight is not None:
            store_by_strips(grad_weight, ids, words, d_logits, scale, hidden, slots, rows, H, H_STRIDE)


@triton.jit
def strip(matrix, ids, count, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Pointers to matrix[ids, first : first + STRIP], and their mask."""
    columns = first + tl.arange(0, STRIP)[None, :]
    return matrix + ids[:, None].to(tl.int64) * STRIDE + columns, (ids[:, None] < count) & (columns < WIDTH)


@triton.jit
def open_strip(matrix, ids, count, first, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    pointers, mask = strip(matrix, ids, count, first, streamed_width(WIDTH), STRIDE)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def inner_by_strips(
    table, ids, words, matrix, slots, rows,
    WIDTH: tl.constexpr, T_STRIDE: tl.constexpr, M_STRIDE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """table[ids] @ matrix.T"""
    total = tl.zeros((ids.shape[0], slots.shape[0]), tl.float32)
    for first in tl.range(0, WIDTH, STRIP, num_stages=STAGES):
        right = open_strip(matrix, slots, rows, first, WIDTH, M_STRIDE)
        left = open_strip(table, ids, words, first, WIDTH, T_STRIDE).to(right.dtype)
        total = tl.dot(left, tl.trans(right), total)
    return total


@triton.jit
def store_by_strips(
    table, ids, words, factors, scale, matrix, slots, rows, WIDTH: tl.constexpr, STRIDE: tl.constexpr
):
    """table[ids] = scale * factors @ matrix"""
    dtype: tl.constexpr = matrix.dtype.element_ty
    for first in tl.range(0, WIDTH, STRIP, num_stages=2):
        block = (open_strip(matrix, slots, rows, first, WIDTH, STRIDE),)
        sums, unit = zero_sums(ids.shape[0], STRIP), first_unit(ids.shape[0], dtype)
        sums, unit = add_gradients(sums, unit, factors, block, dtype)
        pointers, mask = strip(table, ids, words, first, WIDTH, WIDTH)
        tl.store(pointers, sums[0] * (unit * scale)[:, None], mask)
