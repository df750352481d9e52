"""Inputs with the statistics of real ones: long-tailed softmaxes, Zipfian words and uneven lengths."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor


class Shape(NamedTuple):
    rows: int
    words: int = 150_000
    hidden: int = 200
    width: int = 300

    def __str__(self) -> str:
        return f"{self.rows} rows, V={self.words}, H={self.hidden}, D={self.width}"


def cases(*rows: tuple[Shape, float]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(("shape", "target"), [pytest.param(*row, id=str(row[0])) for row in rows])


def tables(shape: Shape, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """hidden (rows, H), weight (V, H), embedding (V, D) and a Zipfian bias (V,)."""
    tensors = (
        torch.randn(shape.rows, shape.hidden),
        torch.randn(shape.words, shape.hidden) * (2 / shape.hidden**0.5),
        torch.randn(shape.words, shape.width),
        -torch.arange(1.0, shape.words + 1).log(),
    )
    return [tensor.to(device, dtype) for tensor in tensors]


def word_ids(words: int, *size: int) -> Tensor:
    return (words ** torch.rand(size)).long() - 1


def lengths(rows: int, most: int) -> Tensor:
    """Log-normal with a median of 11, as the replies of an English chat corpus are."""
    return (11 * (0.6 * torch.randn(rows)).exp()).round().long().clamp(2, most)


def forward_and_backward(
    function: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[Tensor]
) -> Callable[[], Any]:
    """A call of `function` followed by the gradients of `wanted`, under a random upstream gradient."""
    for tensor in wanted:
        tensor.requires_grad_()
    upstream: list[Tensor] = []

    def work() -> Any:
        result = function(*inputs)
        if not upstream:
            upstream.append(torch.randn_like(result))
        return torch.autograd.grad(result, wanted, upstream)

    return work
