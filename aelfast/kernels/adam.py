"""Adam on some rows of a table, in plain PyTorch: for any device and dtype."""

from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    """A table (V, W), and Adam's running mean of its gradient and of that gradient's square."""

    weight: Tensor
    mean: Tensor
    square: Tensor


class AdamStep(NamedTuple):
    """One step's constants. `size` and `eps` include the bias correction."""

    size: float
    beta1: float
    beta2: float
    eps: float
    grad_factor: float


def adam_rows(table: Moments, ids: Tensor, missed: Tensor, grad: Tensor | None, step: AdamStep) -> None:
    """In place, catch up on the steps that distinct rows `ids` (N,) missed, then apply `grad` (N, W), if any.

    `missed` (N, 3) is, for each row: the summed step sizes with which its momentum would have moved it, and
    the factors by which its two moments have decayed.
    """
    weight, mean, square = (part[ids].to(table.mean.dtype) for part in table)
    drift, decay1, decay2 = missed.to(mean.dtype).split(1, dim=1)
    weight -= drift * mean / (square.sqrt() + step.eps)
    mean, square = mean * decay1, square * decay2
    if grad is not None:
        grad = grad.to(mean.dtype) * step.grad_factor
        mean, square = mean.lerp(grad, 1 - step.beta1), square.lerp(grad * grad, 1 - step.beta2)
        weight -= step.size * mean / (square.sqrt() + step.eps)
    for part, rows in zip(table, (weight, mean, square), strict=True):
        part[ids] = rows.to(part.dtype)
