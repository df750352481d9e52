"""`adam_rows` on the C++ kernel, for contiguous float32 tables."""

import torch
from torch import Tensor

from aelfast.kernels.adam import AdamStep, Moments
from aelfast.kernels.native.binding import matrix, run


def adam_rows(table: Moments, ids: Tensor, missed: Tensor, grad: Tensor | None, step: AdamStep) -> None:
    constants = step.size, 1 - step.beta1, 1 - step.beta2, step.eps, step.grad_factor
    run("adam_rows", torch.float32, *map(matrix, (*table, ids, missed, grad)), *constants)
    torch.autograd.graph.increment_version(table.weight)
