# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The small work before and after the loss's sweeps. As torch ops it takes a fifth of their time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import dense, floats, launch

BLOCK, MOST_PROGRAMS = 4096, 1024


def weigh_targets(target: Tensor, words: int, ignore_index: int, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`_weighed_targets` of ops/linear_cross_entropy.py, for words without weights."""
    rows = len(target)
    ids, row_weight, void = target.new_empty(rows), floats(target, rows), floats(target)
    inside = target.new_empty((), dtype=torch.bool)
    launch(
        weigh_rows, (1, 1), (dense(target), ids, row_weight, void, inside), (rows, words),
        (ignore_index, mean, BLOCK), 16,
    )  # fmt: skip
    torch._assert_async(inside, "a target lies outside the vocabulary")
    return ids, row_weight, void


@triton.jit
def weigh_rows(
    target, ids, row_weight, void, inside, rows, words,
    IGNORED: tl.constexpr, MEAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    counted, outside = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, rows, BLOCK):
        places = first + tl.arange(0, BLOCK)
        word = tl.load(target + places, places < rows, IGNORED)
        kept, clamped = word != IGNORED, tl.minimum(tl.maximum(word, 0), words - 1)
        counted += kept.to(tl.int32)
        outside += (kept & (clamped != word)).to(tl.int32)
        tl.store(ids + places, tl.where(kept, clamped, -1), places < rows)
    total = tl.sum(counted) if MEAN else tl.full((), 1, tl.int32)
    each = tl.div_rn(1.0, tl.maximum(total, 1).to(tl.float32))
    for first in range(0, rows, BLOCK):
        places = first + tl.arange(0, BLOCK)
        kept = tl.load(target + places, places < rows, IGNORED) != IGNORED
        tl.store(row_weight + places, tl.where(kept, each, 0.0), places < rows)
    tl.store(void, tl.where(total == 0, float("nan"), 0.0))
    tl.store(inside, tl.sum(outside) == 0)


def scale(tensor: Tensor, factor: Tensor, out: Tensor | None = None) -> Tensor:
    """A contiguous, aligned `tensor` times `factor`, into `out` or else in place."""
    blocks, rest = divmod(tensor.numel(), BLOCK)
    launch(
        scale_values,
        (min(blocks + 1, MOST_PROGRAMS), 1),
        (tensor, dense(factor), out),
        (blocks, rest),
        (BLOCK,),
    )
    return tensor if out is None else out


@triton.jit
def scale_values(values, factor, out, blocks, rest, BLOCK: tl.constexpr):
    """There are `blocks` whole blocks of values, and `rest` more. In place, a factor of 1 takes no pass."""
    by, places = tl.load(factor).to(tl.float32), tl.arange(0, BLOCK)
    if out is None:
        target, works = values, by != 1
    else:
        target, works = out, True
    if works:
        for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
            own = tl.cast(block, tl.int64) * BLOCK + places
            tl.store(target + own, tl.load(values + own).to(tl.float32) * by)
        if tl.program_id(0) == 0:
            last = tl.cast(blocks, tl.int64) * BLOCK + places
            tl.store(target + last, tl.load(values + last, places < rest).to(tl.float32) * by, places < rest)
