# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""A rollout's sweeps over packed tables, which read half the bytes.

A block first takes its tiles in 8 bits. It leaves out, and marks, each tile whose rounding would use more
than its share of the error budget, and then takes the marked ones exactly. The rounding was random, so errors
add in quadrature whatever the tables. They are held against the largest term among the commonest words.

In a kernel, `pack` is (both tables' bytes, the words' notes, room for the marks).
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels import packing
from aelfast.kernels.gpu.matrices import inner, open_tile, padded, row_dots
from aelfast.kernels.gpu.tiles import LOG2_E, LOWEST, MAX_TILE, logit_tile

# Which tiles a loop takes, and how.
PLAIN, COARSE, MARKED = map(tl.constexpr, range(3))
# The rows of the notes. The backward sweep's last two follow the forward one's.
WEIGHT_STEP, EMBEDDING_STEP, SIZE, RISK = map(tl.constexpr, range(4))
COMMONEST = tl.constexpr(256)
USUAL_LENGTH = tl.constexpr(64.0)  # The squared length of a scaled hidden row that the risks assume.
BUDGETS = 0.003, 0.007  # As in csrc/cpu/shortcut.h.


def pack(weight: Tensor, embedding: Tensor) -> list[Tensor]:
    """The bytes and the notes of bfloat16 tables that are already in order."""
    tables, steps, sizes = [], [], []
    for table in (weight.float(), embedding.float()):
        whole, step = packing.to_bytes(table, 1, packing.dither(*table.shape, device=table.device))
        tables.append(F.pad(whole.to(torch.int8), (0, padded(table.shape[1]) - table.shape[1])).flatten())
        steps.append(step[:, 0])
        sizes.append(table.square().sum(1))

    # A word's mass times these is its term's size, or that term's error. All are squared.
    of_weight, of_embedding = (step.square() / 6 for step in steps)
    to_weight, to_embedding = (size + size[: COMMONEST.value].mean() for size in sizes)
    forward = embedding.shape[1] * of_embedding + USUAL_LENGTH.value * of_weight * to_embedding
    backward = forward * to_weight + weight.shape[1] * of_weight * to_embedding
    risks = [
        error * len(weight) / budget**2 for error, budget in zip((forward, backward), BUDGETS, strict=True)
    ]
    squared = sizes[1], risks[0], sizes[0] * sizes[1], risks[1]
    notes = torch.stack([*steps, *(each.log2() / 2 for each in squared)])
    return [torch.cat(tables), F.pad(notes, (0, -len(weight) % MAX_TILE.value)).view(torch.int32)]


@triton.jit
def note(pack, index, ids, words):
    """(1, WORDS)"""
    return tl.load(pack[1] + index * tl.cdiv(words, MAX_TILE).to(tl.int64) * MAX_TILE + ids)[None, :]


@triton.jit
def row_limits(
    pack, hidden, states, weight, biases, ids, live, skipped, words, scale,
    WORDS: tl.constexpr, H: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """The logit at which a word of risk 0 uses its share of the budget. The backward sweep has `skipped`."""
    largest = tl.full((live.shape[0],), LOWEST, tl.float32)
    for tile in range(COMMONEST // WORDS):
        word_ids, _, logits = logit_tile(
            states, weight, biases, tl.cast(tile, tl.int32), words, scale, hidden.dtype.element_ty,
            WORDS, H, STRIDE, True,
        )  # fmt: skip
        if skipped is not None:
            logits = tl.where(word_ids[None, :] == skipped[:, None], float("-inf"), logits)
        logits += note(pack, SIZE if skipped is None else SIZE + 2, word_ids, words)
        largest = tl.maximum(largest, tl.max(logits, 1))
    length = row_dots(hidden, hidden, ids, live, H) * (scale * scale / USUAL_LENGTH)
    return tl.where(live, largest - tl.log2(tl.maximum(length, 1.0)) / 2, float("inf"))


@triton.jit
def embedding_tile(pack, tile, words, dtype, WORDS: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    table = pack[0] + words.to(tl.int64) * padded(H)
    return open_tile(table, tile * WORDS, words, dtype, WORDS, padded(D), padded(D), True)


@triton.jit
def coarse_logits(
    pack, states, biases, limits, live, tile, marked, words, scale, dtype,
    BACKWARD: tl.constexpr, WORDS: tl.constexpr, H: tl.constexpr,
):  # fmt: skip
    """`logit_tile` in 8 bits, and the new number of `marked` tiles. A marked tile's logits are -inf."""
    ids = tile * WORDS + tl.arange(0, WORDS)
    weights = open_tile(pack[0], tile * WORDS, words, dtype, WORDS, padded(H), padded(H), True)
    factors = note(pack, WEIGHT_STEP, ids, words) * (scale * LOG2_E)
    logits = inner(states, weights) * factors + tl.load(biases + ids)[None, :]
    used = tl.sum(tl.exp2(2 * (logits + note(pack, RISK + 2 * BACKWARD, ids, words) - limits[:, None])), 1)
    spoilt = tl.sum(tl.where(live, used - WORDS, 0.0)) > 0
    spoilt |= tl.sum((used != used).to(tl.int32)) > 0
    tl.store(pack[2] + marked, tile, mask=spoilt)
    return ids, weights, tl.where(spoilt, float("-inf"), logits), marked + spoilt.to(tl.int32)


@triton.jit
def own_marks(pack, rows, words, first_row, first_tile, ROWS: tl.constexpr, WORDS: tl.constexpr):
    """`pack` with this block's own marks, and the distance between its tiles.

    The marked tiles are mostly the first, so packed tiles are dealt to the splits in turn.
    """
    marks = pack[2] + first_row // ROWS * tl.cdiv(words, WORDS) + first_tile
    return (pack[0], pack[1], marks), tl.num_programs(0) // tl.maximum(tl.cdiv(rows, ROWS), 1)


@triton.jit
def tile_at(pack, step, first, tiles, stride, descending, MODE: tl.constexpr):
    if MODE == MARKED:
        tile = tl.load(pack[2] + step)
    else:
        tile = first + (step + descending * (tiles - 1 - 2 * step)) * stride
    return tile
