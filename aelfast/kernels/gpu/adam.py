# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""Dense Adam on one large tensor, in a pass that is bound by memory alone."""

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.adam import Moments
from aelfast.kernels.gpu.launch import dense, launch

BLOCK = 1024


@triton.jit
def adam_pass(weight, mean, square, grad, numbers, fours, rest1, rest2, BLOCK: tl.constexpr):
    """Counted in `fours`, the entries are loaded as vectors. `rest1` and `rest2` are 1 less the betas."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    size, eps, scale, skip = (
        tl.load(numbers),
        tl.load(numbers + 1),
        tl.load(numbers + 2),
        tl.load(numbers + 3),
    )
    used = places < 4 * fours.to(tl.int64)
    gradient = tl.load(grad + places, used, 0.0) / scale
    means, squares = tl.load(mean + places, used, 0.0), tl.load(square + places, used, 0.0)
    weights = tl.load(weight + places, used, 0.0)
    means += rest1 * (gradient - means)
    squares += rest2 * (gradient * gradient - squares)
    if skip == 0:
        tl.store(mean + places, means, used)
        tl.store(square + places, squares, used)
        tl.store(weight + places, weights - size * means / (tl.sqrt(squares) + eps), used)


def adam(table: Moments, grad: Tensor, numbers: Tensor, betas: tuple[float, float]) -> None:
    """In place, on a table that `kernels.takes_adam` has accepted.

    `numbers` (4,) are `AdamStep`'s size and eps, what the gradient is divided by, and 1 to skip the step.
    """
    count, rests = grad.numel(), (1.0 - betas[0], 1.0 - betas[1])
    launch(adam_pass, (-(-count // BLOCK), 1), (*table, dense(grad), numbers), (count // 4, *rests), (BLOCK,))
