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


def beats_cudnn(dtype: torch.dtype, steps: int, rows: int, inputs: int, hidden: int) -> bool:
    """Whether the scan won on an H200, both eagerly and in a CUDA graph. `rows` counts those of all steps.

    Up to 128 units cuDNN too is one launch, and takes less of the host's time. Above that it launches kernels
    for each step. Its float32 is one tf32 product to our three.
    """
    crowded = rows >= max(65_536, 512 * steps)
    if dtype == torch.float32:
        return crowded and max(inputs, hidden) <= 128
    return hidden <= 256 and (crowded or (hidden > 128 and steps >= 16))
