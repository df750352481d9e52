# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The sweeps as steps of a rollout. csrc/cuda launches these, with its block of arguments and a step."""

import triton
import triton.language as tl

from aelfast.kernels.gpu.backward import backward_sweep
from aelfast.kernels.gpu.forward import forward_sweep
from aelfast.kernels.gpu.tiles import address


@triton.jit
def rollout_sweep(
    arguments, step, DTYPE: tl.constexpr, BACKWARD: tl.constexpr, GUMBEL: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, W_STRIDE: tl.constexpr, E_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The slots are those of `Sweep` in csrc/cuda/rollout.cuh."""
    first_row = tl.load(arguments) * step
    words = tl.load(arguments + 1).to(tl.int32)
    scale = tl.load(arguments + 2).to(tl.int32).to(tl.float32, bitcast=True)
    weight, embedding = address(arguments + 3, DTYPE), address(arguments + 4, DTYPE)
    biases = address(arguments + 5, tl.float32)
    running = address(arguments + 6, tl.int32)
    records = arguments + 7
    hidden = address(arguments + 8, DTYPE) + first_row * H
    seeds = address(arguments + 13, tl.int64) + first_row if GUMBEL else None
    rows, order = tl.load(running), running + 1
    tl.assume(rows >= 0)
    tl.assume(words > 0)
    # Each sweep runs against the one before, so it starts on the words that are still in L2.
    if BACKWARD:
        expected = address(arguments + 9, tl.float32) + first_row * D
        top = address(arguments + 10, tl.int64) + first_row
        lse = address(arguments + 11, tl.float32) + first_row
        grad = address(arguments + 12, DTYPE) + first_row * D
        backward_sweep(
            hidden, weight, embedding, biases, seeds, grad, expected, top, lse, order, records, rows, words,
            scale, None, 1 - step % 2, H, D, W_STRIDE, E_STRIDE, ROWS, WORDS, STAGES,
        )  # fmt: skip
    else:
        forward_sweep(
            hidden, weight, embedding, biases, seeds, None, order, records, rows, words, scale, None,
            step % 2, H, D, W_STRIDE, E_STRIDE, ROWS, WORDS, STAGES,
        )  # fmt: skip
