"""Holding an adversarial stage inside the guard's limits while it trains, by proportional control."""

import math

import numpy as np
import torch

from aelfast.runs.config import GuardConfig

# The generator is measured this many steps apart, on this many validation pairs.
EVERY, PAIRS = 20, 256
# The terms that cost perplexity are at full strength until this share of its allowed rise is used.
FREE_RISE = 0.85


class Steering:
    """Two factors from 0 to 1, which follow from the latest measurement and the first."""

    def __init__(self, guard: GuardConfig) -> None:
        self.guard = guard
        # Rows: the first and the latest measurement. Columns: perplexity and length.
        self.measured = torch.ones(2, 2, dtype=torch.float64)

    def record(self, perplexity: float, length: float, *, first: bool) -> None:
        if length:
            self.measured[0 if first else 1 :] = torch.tensor([perplexity, length], dtype=torch.float64)

    @property
    def pressure(self) -> float:
        """On the terms that cost perplexity. It falls to 0 as perplexity nears its limit."""
        limit = math.log(self.guard.perplexity_ratio)
        return float(np.interp(math.log(self._ratios()[0]), [FREE_RISE * limit, limit], [1, 0]))

    @property
    def shortfall(self) -> float:
        """On the term that lengthens replies. It is 0 at their first length, and 1 at its limit."""
        return float(np.interp(self._ratios()[1], [self.guard.length_ratio, 1], [1, 0]))

    @property
    def first_length(self) -> float:
        return float(self.measured[0, 1])

    def _ratios(self) -> list[float]:
        return (self.measured[1] / self.measured[0]).tolist()
