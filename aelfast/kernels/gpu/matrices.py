# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"
"""Blocks of matrices as the sweeps see them, and the two products that they need.

A block takes one of two forms. *Resident*, it is on chip, as a tuple of up to three parts side by side,
since Triton's sizes are powers of two: 200 columns are 128 + 64 + 16. Blocks too large for that, as in
float32, are *remote*: (rows' pointers, rows' mask, width, a zero of the compute dtype). Products then loop
over the columns, and running sums stay in L2.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def line(dtype):
    """The columns of a remote block that are read at a time: a cache line."""
    return 1024 // dtype.primitive_bitwidth


@triton.constexpr_function
def padded(width):
    """The least multiple of 16 that holds `width` and is a sum of at most three powers of two."""
    total = -(-width // 16) * 16
    while total.bit_count() > 3:
        total += 16
    return total


@triton.constexpr_function
def part_count(width):
    return padded(width).bit_count()


@triton.constexpr_function
def part_start(width, index):
    total = padded(width)
    return sum([1 << bit for bit in reversed(range(total.bit_length())) if total >> bit & 1][:index])


@triton.constexpr_function
def part_width(width, index):
    return part_start(width, index + 1) - part_start(width, index)


@triton.constexpr_function
def streamed_width(width):
    """The columns that `launch.streamable` makes readable: odd rows cannot be copied asynchronously."""
    return -(-width // 8) * 8 if width % 2 else width


@triton.jit
def cells(starts, live, columns, width):
    """Pointers to some columns of the rows at `starts`, and their mask."""
    return starts[:, None] + columns[None, :], live[:, None] & (columns < width)[None, :]


@triton.jit
def open_rows(starts, live, dtype, WIDTH: tl.constexpr, RESIDENT: tl.constexpr):
    """The block whose rows begin at `starts`, as `dtype`, with zeros in its padding and where not `live`."""
    if RESIDENT:
        block = ()
        for i in tl.static_range(part_count(WIDTH)):
            pointers, mask = cells(
                starts, live, part_start(WIDTH, i) + tl.arange(0, part_width(WIDTH, i)), WIDTH
            )
            block += (tl.load(pointers, mask, 0.0).to(dtype),)
    else:
        block = (starts, live, tl.full((), WIDTH, tl.int32), tl.zeros((), dtype))
    return block


@triton.jit
def open_tile(
    table,
    first,
    count,
    dtype,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    RESIDENT: tl.constexpr,
):
    """The block table[first : first + SIZE]. The table has `count` rows and is streamable."""
    ids = tl.arange(0, SIZE)
    starts = table + first.to(tl.int64) * STRIDE + ids.to(tl.int64) * STRIDE
    return open_rows(starts, ids < count - first, dtype, streamed_width(WIDTH), RESIDENT)


@triton.jit
def read(remote, first, STEP: tl.constexpr):
    pointers, mask = cells(remote[0], remote[1], first + tl.arange(0, STEP), remote[2])
    return tl.load(pointers, mask, 0.0).to(remote[3].dtype)


@triton.jit
def write(remote, first, values):
    pointers, mask = cells(remote[0], remote[1], first + tl.arange(0, values.shape[1]), remote[2])
    tl.store(pointers, values, mask)


@triton.jit
def multiply_add(left, right, total):
    if left.dtype == tl.float32:
        # Tensor cores truncate as they add, so a long sum is kept outside them.
        total += tl.dot(left, right, input_precision="tf32x3")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def inner(left, right):
    """left @ right.T"""
    total = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    if len(left) < 4:
        for i in tl.static_range(len(left)):
            total = multiply_add(left[i], tl.trans(right[i]), total)
    else:
        step: tl.constexpr = line(left[3].dtype)
        for first in range(0, left[2], step):
            total = multiply_add(read(left, first, step), tl.trans(read(right, first, step)), total)
    return total


@triton.jit
def open_sums(starts, live, WIDTH: tl.constexpr, RESIDENT: tl.constexpr):
    """A block of zeros, which `close_sums` will leave at `starts`. If remote, those must point to float32."""
    if RESIDENT:
        sums = ()
        for i in tl.static_range(part_count(WIDTH)):
            sums += (tl.zeros((live.shape[0], part_width(WIDTH, i)), tl.float32),)
    else:
        sums = open_rows(starts, live, tl.float32, WIDTH, False)
        for first in range(0, WIDTH, 32):
            write(sums, first, tl.zeros((live.shape[0], 32), tl.float32))
    return sums


@triton.jit
def add_product(sums, shrink, factors, block):
    """sums * shrink[:, None] + factors @ block"""
    if len(block) < 4:
        narrow = factors.to(block[0].dtype)
        added = ()
        for i in tl.static_range(len(block)):
            added += (
                multiply_add(narrow, block[i], sums[i] if shrink is None else sums[i] * shrink[:, None]),
            )
        sums = added
    else:
        narrow = factors.to(block[3].dtype)
        tl.debug_barrier()  # Another thread may have written what this one reads.
        step: tl.constexpr = line(block[3].dtype)
        for first in range(0, block[2], step):
            before = read(sums, first, step)
            before = before if shrink is None else before * shrink[:, None]
            write(sums, first, multiply_add(narrow, read(block, first, step), before))
    return sums


@triton.jit
def close_sums(sums, factor, starts, live, WIDTH: tl.constexpr):
    """Leave sums * factor[:, None] at `starts`."""
    if len(sums) < 4:
        for i in tl.static_range(len(sums)):
            pointers, mask = cells(
                starts, live, part_start(WIDTH, i) + tl.arange(0, part_width(WIDTH, i)), WIDTH
            )
            tl.store(pointers, sums[i] * factor[:, None], mask)
    else:
        tl.debug_barrier()
        for first in range(0, WIDTH, 32):
            write(sums, first, read(sums, first, 32) * factor[:, None])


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
