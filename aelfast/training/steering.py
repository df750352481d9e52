"""Holding an adversarial stage inside the guard's limits while it trains, by proportional control."""

import math

import torch
from torch import Tensor

from aelfast.runs.config import GuardConfig

# The generator is measured this many steps apart, on this many validation pairs.
EVERY, PAIRS = 20, 256
# The terms that cost perplexity are at full strength until this share of its allowed rise is used.
FREE_RISE = 0.85


class Steering:
    """Two factors from 0 to 1, which follow from the latest measurement and the first.

    They are worked out on the `device`, where a CUDA graph can follow them.
    """

    def __init__(self, guard: GuardConfig, device: torch.device | str = "cpu") -> None:
        self.guard = guard
        # Rows: the first and the latest measurement. Columns: perplexity and length.
        self.measured = torch.ones(2, 2, dtype=torch.float64, device=device)

    def record(self, perplexity: float, length: float, *, first: bool) -> None:
        if length:
            self.measured[0 if first else 1 :] = self.measured.new_tensor([perplexity, length])

    @property
    def pressure(self) -> Tensor:
        """On the terms that cost perplexity. It falls to 0 as perplexity nears its limit."""
        limit = math.log(self.guard.perplexity_ratio)
        return _ramp(self._ratios()[0].log(), FREE_RISE * limit, limit)

    @property
    def shortfall(self) -> Tensor:
        """On the term that lengthens replies. It is 0 at their first length, and 1 at its limit."""
        return _ramp(self._ratios()[1], self.guard.length_ratio, 1)

    @property
    def first_length(self) -> Tensor:
        return self.measured[0, 1]

    def _ratios(self) -> Tensor:
        return self.measured[1] / self.measured[0]


def _ramp(value: Tensor, start: float, end: float) -> Tensor:
    """1 up to `start`, falling evenly to 0 at `end`."""
    return ((end - value) / (end - start)).clamp(max=1).masked_fill(value >= end, 0).float()
