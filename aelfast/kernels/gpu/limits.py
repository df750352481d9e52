"""The shapes that the CUDA scan and Adam take. Plain arithmetic, so that torch.compile can trace it."""

import torch

MAX_WIDTH = 512
# torch's fused Adam gives one block up to 65,536 entries, so it is slow on any but the smallest tensors.
FEWEST_ADAM_ENTRIES = 1 << 13


def takes_scan(dtype: torch.dtype, hidden: int, attention_width: int) -> bool:
    """Whether enough of the recurrent weights stay on chip.

    About 350 KB do, and the rest is read from L2 at every step. That pays for longer with attention,
    where the alternative is a Python loop instead of cuDNN.
    """
    if not 0 < hidden <= MAX_WIDTH or attention_width > 2 * MAX_WIDTH:
        return False
    weight_bytes = (3 * hidden + attention_width) * hidden * dtype.itemsize
    return weight_bytes <= (2200_000 if attention_width else 560_000)


def cudnn_is_faster(capability: tuple[int, int], dtype: torch.dtype, hidden: int) -> bool:
    """A float32 product is three of tf32, which only data-centre cards multiply faster than float32."""
    data_centre = capability == (8, 0) or capability[0] in (9, 10)
    return dtype == torch.float32 and hidden > 128 and not data_centre
