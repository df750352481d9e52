# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""What every sweep shares: a block's part of the work, and a tile of logits. Logits are kept in base 2."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import dense, floats, launch
from aelfast.kernels.gpu.matrices import add_product, inner, open_tile, padded
from aelfast.kernels.gpu.transform import LOG2_E, transform

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
LN_2 = tl.constexpr(math.log(2))
# Where a running maximum starts. It is finite, so that words banned by -inf never give -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# A row's factors are scaled up to this before they are rounded to float16, or small ones would vanish.
HALF_PEAK = tl.constexpr(16384.0)
# Vectors that are streamed beside the tiles are padded to a multiple of this.
MAX_TILE = tl.constexpr(128)


@triton.constexpr_function
def record_size(width):
    """A block leaves a record of floats for each row: its sums, then a sector of statistics."""
    return padded(width) + 8


record_floats = cache(record_size)  # For the host, where a constexpr function is slow.


def padded_count(count: int) -> int:
    return count + -count % MAX_TILE.value


@triton.jit
def whole_tiles(count):
    """`padded_count` in a kernel."""
    return tl.cdiv(count, MAX_TILE).to(tl.int64) * MAX_TILE


@triton.jit
def share(rows, words, ROWS: tl.constexpr, WORDS: tl.constexpr):
    """This block's first row, its split of the vocabulary, and that split's first tile and tile count.

    The blocks divide the work here, not on the host, so that `rows` may come from device memory. Neighbours
    take the same split, and share its reads in L2. A block that is left over gets no tile.
    """
    row_blocks = tl.maximum(tl.cdiv(rows, ROWS), 1)
    tiles = tl.cdiv(words, WORDS)
    splits = tl.minimum(tl.num_programs(0) // row_blocks, tiles)
    split = tl.program_id(0) // row_blocks
    each, extra = tiles // splits, tiles % splits
    count = tl.where((split < splits) & (rows > 0), each + (split < extra).to(tl.int32), 0)
    return tl.program_id(0) % row_blocks * ROWS, split, split * each + tl.minimum(split, extra), count


@triton.jit
def address(slot, dtype):
    return tl.multiple_of(tl.load(slot).to(tl.pointer_type(dtype)), 16)


@triton.jit
def own_records(records, rows, first_row, split, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Where this block's records start, and which exist.

    To spare registers in the loop before it, this reuses nothing, and a rollout's `records` is read only now.
    """
    if records.dtype.element_ty == tl.int64:
        records = address(records, tl.float32)
    first = records + (split.to(tl.int64) * rows + first_row) * record_size(WIDTH)
    return first + tl.arange(0, ROWS) * record_size(WIDTH), tl.arange(0, ROWS) < rows - first_row


@triton.jit
def tile_at(step, first, tiles, descending):
    return first + step + descending * (tiles - 1 - 2 * step)


@triton.jit
def row_ids(order, slots, live):
    """The rows in `slots`: through the list `order`, if there is one."""
    if order is not None:
        slots = tl.load(order + slots, mask=live, other=0)
    return slots.to(tl.int64)


@triton.jit
def prepare_bias(biases, bias, words, scale):
    """Fill `biases` with scaled biases in base 2, and with -inf from the last word to the end of its tile.

    The sweeps then read them ahead and unmasked, which takes a quarter of the instructions off their loops.
    """
    ids = tl.program_id(0) * MAX_TILE + tl.arange(0, MAX_TILE)
    values = 0.0
    if bias is not None:
        values = tl.load(bias + ids, mask=ids < words).to(tl.float32)
    tl.store(biases + ids, tl.where(ids < words, values * (scale * LOG2_E), float("-inf")))


def stage_bias(bias: Tensor | None, weight: Tensor, scale: float) -> Tensor:
    words = weight.shape[0]
    tiles = -(-words // MAX_TILE.value)
    biases = floats(weight, tiles * MAX_TILE.value)
    launch(prepare_bias, (tiles, 1), (biases, bias if bias is None else dense(bias)), (words, scale))
    return biases


@triton.jit
def logit_tile(
    states, weight, biases, seeds, tile, words, scale, softcap,
    WORDS: tl.constexpr, H: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """One step of a sweep: the words' ids (WORDS,), their block of weights, and `transform` (rows, WORDS)."""
    ids = tile * WORDS + tl.arange(0, WORDS)
    weights = open_tile(weight, tile * WORDS, words, states[0].dtype, WORDS, H, STRIDE)
    logits, slopes = transform(
        inner(states, weights), tl.load(biases + ids)[None, :], ids[None, :], words, seeds, scale, softcap
    )
    return ids, weights, logits, slopes


@triton.jit
def first_unit(SIZE: tl.constexpr, dtype):
    return tl.full((SIZE,), 1e-36 if dtype == tl.float16 else 1.0, tl.float32)


@triton.jit
def add_gradients(sums, unit, factors, block, dtype):
    """sums + factors @ block, for factors of any magnitude. A row of `sums` is in multiples of its `unit`."""
    if dtype == tl.float16:
        grown = tl.maximum(unit, tl.max(tl.abs(factors), 1) * (1 / HALF_PEAK))
        shrink = tl.where(grown == unit, 1.0, unit / grown)
        sums, unit = add_product(sums, shrink, factors * (1 / grown)[:, None], block), grown
    else:
        sums = add_product(sums, None, factors, block)
    return sums, unit
