"""The shapes that the GPU kernels take. Plain arithmetic, so that torch.compile can trace it."""

import torch

MAX_WIDTH = 512

_ELEMENT_BYTES = {torch.float32: 4, torch.bfloat16: 2, torch.float16: 2}


def takes_sweep(dtype: torch.dtype, hidden: int, embedding_width: int) -> bool:
    """Whether the smallest tiles of both tables fit the least shared memory of any supported card."""
    if dtype not in _ELEMENT_BYTES or not 0 < hidden <= MAX_WIDTH or embedding_width > MAX_WIDTH:
        return False
    return dtype != torch.float32 or hidden + embedding_width <= MAX_WIDTH


def takes_rollout(dtype: torch.dtype, hidden: int, embedding_width: int) -> bool:
    return embedding_width > 0 and takes_sweep(dtype, hidden, embedding_width)


def takes_scan(dtype: torch.dtype, hidden: int, attention_width: int) -> bool:
    """Whether enough of the recurrent weights stay on chip.

    About 350 KB do, and the rest is read from L2 at every step. That pays for longer with attention,
    where the alternative is a Python loop instead of cuDNN.
    """
    if dtype not in _ELEMENT_BYTES or not 0 < hidden <= MAX_WIDTH or attention_width > 2 * MAX_WIDTH:
        return False
    weight_bytes = (3 * hidden + attention_width) * hidden * _ELEMENT_BYTES[dtype]
    return weight_bytes <= (2200_000 if attention_width else 560_000)
