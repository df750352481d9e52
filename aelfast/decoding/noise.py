"""Xu et al.'s z, which is added to the generator's features but not to its states."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.scorer import Tables

_STEPS = 4  # Drawn at a time.


def noises(
    tables: Tables, config: DecodeConfig, streams: Sequence[np.random.Generator], count: int = 1
) -> Iterator[Tensor]:
    """Each step's noise (B `count`, F), on the host. It reads ahead in the B `streams`."""
    std, shape = config.noise_variance**0.5, (_STEPS, count, tables.outputs[0].weight.shape[1])
    while True:
        drawn = [stream.normal(0, std, shape) for stream in streams]
        yield from torch.from_numpy(np.concatenate(drawn, axis=1, dtype=np.float32))
