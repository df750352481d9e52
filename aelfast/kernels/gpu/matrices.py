# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"
"""Blocks of matrices as the sweeps see them, and the two products that they need.

A block is on chip as a tuple of parts side by side, since Triton's sizes are powers of two: 200 columns
are 64 + 64 + 64 + 16.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

COPIED = tl.constexpr(2048)  # The cells that a program of `copy_matrix` fills.


@triton.constexpr_function
def padded(width):
    """The least multiple of 16 that holds `width` and is a sum of at most three powers of two."""
    total = -(-width // 16) * 16
    while total.bit_count() > 3:
        total += 16
    return total


@triton.constexpr_function
def parts(width):
    """The parts' widths. With narrow ones a thread copies from few rows, so it keeps few addresses."""
    total = padded(width)
    # With tensor memory, each part costs a pipeline stage.
    narrow = 0 if cuda_capability_geq(10) and not cuda_capability_geq(12) else total // 64
    rest = total - 64 * narrow
    return [64] * narrow + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


@triton.constexpr_function
def part_count(width):
    return len(parts(width))


@triton.constexpr_function
def part_start(width, index):
    return sum(parts(width)[:index])


@triton.constexpr_function
def part_width(width, index):
    return parts(width)[index]


@triton.constexpr_function
def streamed_width(width):
    """The columns that `launch.streamable` makes readable: odd rows cannot be copied asynchronously."""
    return -(-width // 8) * 8 if width % 2 else width


@triton.jit
def copy_matrix(copy, source, count, WIDTH: tl.constexpr, SOURCE_WIDTH: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * COPIED
    live = first + tl.arange(0, COPIED) < count.to(tl.int64) * WIDTH
    places = (first % WIDTH).to(tl.int32) + tl.arange(0, COPIED)
    columns = places % WIDTH
    pointers = source + first // WIDTH * SOURCE_WIDTH + (places // WIDTH * SOURCE_WIDTH + columns)
    values = tl.load(pointers, live & (columns < SOURCE_WIDTH), 0.0)
    tl.store(copy + first + tl.arange(0, COPIED), values.to(tl.float32), live)


@triton.jit
def cells(starts, live, WIDTH: tl.constexpr, PART: tl.constexpr):
    """Pointers to one part of the rows at `starts`, and their mask."""
    columns = part_start(WIDTH, PART) + tl.arange(0, part_width(WIDTH, PART))
    return starts[:, None] + columns[None, :], live[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def open_rows(starts, live, dtype, WIDTH: tl.constexpr):
    """The block whose rows begin at `starts`, as `dtype`, with zeros in its padding and where not `live`."""
    block = ()
    for i in tl.static_range(part_count(WIDTH)):
        pointers, mask = cells(starts, live, WIDTH, i)
        block += (tl.load(pointers, mask, 0.0).to(dtype),)
    return block


@triton.jit
def open_tile(table, first, count, dtype, SIZE: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """The block table[first : first + SIZE]. The table has `count` rows and is streamable."""
    ids = tl.arange(0, SIZE)
    starts = table + first.to(tl.int64) * STRIDE + ids.to(tl.int64) * STRIDE
    return open_rows(starts, ids < count - first, dtype, streamed_width(WIDTH))


@triton.jit
def inner(left, right):
    """left @ right.T"""
    total = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    for i in tl.static_range(len(left)):
        total = tl.dot(left[i], tl.trans(right[i]), total)
    return total


@triton.jit
def zero_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    sums = ()
    for i in tl.static_range(part_count(WIDTH)):
        sums += (tl.zeros((ROWS, part_width(WIDTH, i)), tl.float32),)
    return sums


@triton.jit
def add_product(sums, shrink, factors, block):
    """sums * shrink[:, None] + factors @ block"""
    narrow = factors.to(block[0].dtype)
    added = ()
    for i in tl.static_range(len(block)):
        added += (tl.dot(narrow, block[i], sums[i] if shrink is None else sums[i] * shrink[:, None]),)
    return added


@triton.jit
def store_sums(sums, factor, starts, live, WIDTH: tl.constexpr):
    """Leave sums * factor[:, None] at `starts`."""
    for i in tl.static_range(len(sums)):
        pointers, mask = cells(starts, live, WIDTH, i)
        tl.store(pointers, sums[i] * factor[:, None], mask)


@triton.jit
def row_dots(left, right, ids, live, WIDTH: tl.constexpr):
    """(left[ids] * right[ids]).sum(1), a few columns at a time to spare registers."""
    total = tl.zeros((ids.shape[0], 32), tl.float32)
    for start in tl.static_range(0, WIDTH, 32):
        columns = start + tl.arange(0, 32)[None, :]
        places, mask = ids[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH)
        total += tl.load(left + places, mask, 0.0).to(tl.float32) * tl.load(right + places, mask, 0.0).to(
            tl.float32
        )
    return tl.sum(total, 1)
