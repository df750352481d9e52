"""Scores with 95% confidence intervals, by the jackknife: leave each reply out in turn.

The bootstrap is no use here. It repeats replies, so every resample has fewer distinct n-grams than the
sample, and its interval for dist-n misses the score itself. For a mean, the jackknife gives 1.96 s / √n.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_Z_95 = 1.959964
_MAX_GROUPS = 1000


class Score(NamedTuple):
    """A value and the half-width of its 95% interval. Each is NaN where it is undefined."""

    value: float
    margin: float = math.nan


UNDEFINED = Score(math.nan)


def jackknife(value: float, left_out: np.ndarray) -> Score:
    """`value` with its margin, given what it becomes without each observation: `left_out` is (N,)."""
    if len(left_out) < 2 or not np.isfinite(left_out).all():
        return Score(float(value))
    return Score(float(value), _Z_95 * math.sqrt((len(left_out) - 1) * left_out.var()))


def ratio(numerators: ArrayLike, denominators: ArrayLike, total: float | None = None) -> Score:
    """Σ numerators / Σ denominators, both (N,).

    `total` replaces the upper sum where that is no sum; `numerators` is then what each row takes from it.
    """
    above, below = np.asarray(numerators, dtype=np.float64), np.asarray(denominators, dtype=np.float64)
    if not below.any():
        return UNDEFINED
    total = above.sum() if total is None else total
    with np.errstate(divide="ignore", invalid="ignore"):
        return jackknife(total / below.sum(), (total - above) / (below.sum() - below))


def mean(values: ArrayLike) -> Score:
    """The mean of `values` (N,)."""
    return ratio(values, np.ones(np.shape(values)))


def of_sums(formula: Callable[[list[int]], float], counts: np.ndarray) -> Score:
    """`formula` of the column sums of `counts` (N, K). Many rows are left out in groups, to save calls."""
    groups = [counts[start::_MAX_GROUPS].sum(axis=0) for start in range(min(len(counts), _MAX_GROUPS))]
    sums = counts.sum(axis=0)
    return jackknife(formula(sums.tolist()), np.array([formula((sums - group).tolist()) for group in groups]))
