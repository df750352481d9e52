"""The sweeps of csrc/cuda/hopper: which problems they take, and their launches.

They stand in for Triton's on an H100 or an H200. Their tables are staged as Triton's are, and they leave the
same records.
"""

import struct
from enum import IntEnum
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels.gpu import tilings
from aelfast.kernels.gpu.launch import floats
from aelfast.kernels.gpu.tiles import record_floats
from aelfast.kernels.gpu.tilings import Plan
from aelfast.kernels.interface import Soft, Tables


class Kind(IntEnum):
    """As in csrc/cuda/hopper/sweep.cu."""

    EMBEDDING = 0
    EMBEDDING_BACKWARD = 1
    LOSS = 2
    LOSS_WEIGHT = 3


# The widths that kernels are compiled for: the weight's, and the embedding's. Others are padded with zeros.
WIDTHS = (128,), (208,), (256,), (208, 128), (208, 304), (256, 256)
MOST_PADDING = 1.4  # Beyond this, Triton's kernel for the exact widths is taken. The bound is untuned.
HELD, WARPS = 128, 12


def plan(kind: Kind, hidden: Tensor, staged: Tables) -> Plan | None:
    """How to launch that sweep, or None if it is left to Triton."""
    weight, embedding, _, options = staged
    device, embeds = hidden.get_device(), kind < Kind.LOSS
    if not (
        hidden.dtype == weight.dtype == embedding.dtype == torch.bfloat16
        and options.only_scales
        and tilings.card(device).capability == (9, 0)
        and weight.shape[1] % 8 == 0 == weight.stride(0) % 8  # The TMA reads from multiples of 16 bytes.
        # An embedding's even and odd rows are read apart, and then 8 bytes will do.
        and embedding.shape[1] % 4 == 0
        and (embedding.stride(0) % 8 == 0 or embedding.is_contiguous())
        and kernels.has_hopper_sweeps(device)
    ):
        return None
    widths = (weight.shape[1], embedding.shape[1])[: 1 + embeds]
    return _plan(kind, widths, hidden.shape[0], weight.shape[0], tilings.card(device).processors)


@lru_cache(maxsize=4096)
def _plan(kind: Kind, widths: tuple[int, ...], rows: int, words: int, processors: int) -> Plan | None:
    held, streamed = (words, rows) if kind == Kind.LOSS_WEIGHT else (rows, words)
    tile, ways = (32, 2) if kind < Kind.LOSS else (64, 1)
    blocks, tiles = -(-held // HELD), -(-streamed // (ways * tile))
    if not _compiled_for(widths) or streamed <= (ways - 1) * tile:
        return None
    splits = min(ways * tilings.count_splits(ways * blocks, tiles, processors), -(-streamed // tile))
    return Plan(False, WARPS, splits, (splits * blocks, 1), (HELD, tile, 0))


def _compiled_for(widths: tuple[int, ...]) -> bool:
    for compiled in WIDTHS:
        if len(compiled) == len(widths) and all(map(int.__le__, widths, compiled)):
            return sum(compiled) <= MOST_PADDING * sum(widths)
    return False


def float_bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def _run(kind: Kind, plan: Plan, hidden: Tensor, staged: Tables, **more: Any) -> None:
    from aelfast.kernels.gpu import extension

    weight, embedding, biases, options = staged
    extension.call(
        "hopper_sweep", hidden, kind=kind, rows=hidden, rows_stride=hidden.stride(0), batch=len(hidden),
        words=len(weight), hidden=weight.shape[1], weight=weight, weight_stride=weight.stride(0),
        width=embedding.shape[1], embedding=embedding, embedding_stride=embedding.stride(0), biases=biases,
        scale_bits=float_bits(options.scale), sweep_blocks=plan.grid[0], running=None,
        **more,
    )  # fmt: skip


def _records(kind: Kind, plan: Plan, hidden: Tensor, staged: Tables, width: int, **more: Any) -> Tensor:
    size = record_floats(width)
    records = floats(hidden, plan.splits * len(hidden) * size)
    _run(kind, plan, hidden, staged, records=records, record_size=size, **more)
    return records


def soft(plan: Plan, hidden: Tensor, staged: Tables) -> Tensor:
    """The records of `forward_sweep` for an expected embedding."""
    return _records(Kind.EMBEDDING, plan, hidden, staged, staged.embedding.shape[1])


def soft_backward(plan: Plan, hidden: Tensor, staged: Tables, soft: Soft, grad: Tensor) -> Tensor:
    """The records of `backward_sweep`."""
    return _records(
        Kind.EMBEDDING_BACKWARD, plan, hidden, staged, hidden.shape[1],
        grad_outputs=grad, expected=soft.expected, top=soft.top, lse=soft.lse,
    )  # fmt: skip


def loss(plan: Plan, hidden: Tensor, staged: Tables, target: Tensor) -> Tensor:
    """The records of `forward_sweep` for the loss and its rows' gradient."""
    return _records(Kind.LOSS, plan, hidden, staged, hidden.shape[1], target=target)


def loss_weight(
    plan: Plan,
    hidden: Tensor,
    staged: Tables,
    terms: Tensor,
    spread: float,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """`table_sweep` for the loss. The weight's gradient is in bfloat16 or float32, the bias's in float32."""
    assert grad_weight is not None, "the bias's gradient alone is left to Triton"
    _run(
        Kind.LOSS_WEIGHT, plan, hidden, staged, terms=terms, spread_bits=float_bits(spread),
        grad_weight=grad_weight, narrow=grad_weight.dtype == torch.bfloat16, grad_bias=grad_bias,
    )  # fmt: skip
