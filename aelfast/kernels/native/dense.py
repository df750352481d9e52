"""Whole-matrix operations around the recurrences and the loss."""

import torch
from torch import Tensor

from aelfast.kernels.native.binding import Matrix, matrix, row, run


def _either_way(tensor: Tensor) -> tuple[Matrix, bool]:
    flipped = tensor.stride(1) != 1 and tensor.stride(0) == 1
    return matrix(tensor.T if flipped else tensor), flipped


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """input (M, K) @ weight.T (K, N) + bias (N,)."""
    if input.numel() == 0 or weight.numel() == 0:
        return torch.nn.functional.linear(input, weight, bias).to(input.dtype)
    out = input.new_empty(input.shape[0], weight.shape[0])
    run("linear", input.dtype, *_either_way(input), *_either_way(weight), row(bias), matrix(out))
    return out


def scaled(tensor: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    out = tensor.new_empty(tensor.shape, dtype=dtype)
    run("scaled", dtype, row(tensor), factor, row(out))
    return out
