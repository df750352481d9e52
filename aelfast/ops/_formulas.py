"""Each sweep in plain operators, which torch.onnx.export writes in its place.

A function has the name and the arguments of its `Op`. What only a backward pass would read is None.
"""

from typing import Any

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import Options, wide


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return reference.logits(hidden.to(wide(hidden.dtype)), weight, bias, options)


def checked_ids(ids: Tensor, words: int, ignore_index: int | None, _: str) -> Tensor:
    """ONNX has no assertions, but its Gather and Scatter refuse an index that is too large."""
    checked = ids.masked_fill(ids < 0, words)
    return checked if ignore_index is None else checked.masked_fill(ids == ignore_index, -1)


def soft_embed(
    hidden: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
) -> tuple[Any, ...]:
    logits = _logits(hidden, weight, bias, options)
    return (logits.softmax(1) @ embedding.to(logits.dtype)).to(dtype), None, None, logits.argmax(1), None


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    summed: bool,
    *_: Any,
) -> tuple[Any, ...]:
    # The exporter takes F.cross_entropy's result for a scalar, whatever the reduction.
    every = _logits(hidden, weight, bias, options).log_softmax(1)
    losses = -every.gather(1, target.clamp(min=0)[:, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * every.mean(1)
    losses = losses.masked_fill(target < 0, 0) * row_weight
    return losses.sum() if summed else losses, None, None, None


def log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, target: Tensor, _: bool
) -> tuple[Any, ...]:
    return *reference.log_probs(hidden.to(wide(hidden.dtype)), weight, bias, target, options), *[None] * 3


def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    return _logits(hidden, weight, bias, options).log_softmax(1).topk(k)


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    return reference.draw(_logits(hidden, weight, bias, options), uniform)
