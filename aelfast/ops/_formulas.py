"""Each sweep in plain operators, which torch.onnx.export writes in its place.

A function has the name and the arguments of its `Op`. What only a backward pass would read is None.
"""

from typing import Any

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import wide


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
    return reference.logits(hidden.to(wide(hidden.dtype)), weight, bias, scale)


def soft_embed(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None, scale: float, dtype: torch.dtype
) -> tuple[Any, ...]:
    logits = _logits(hidden, weight, bias, scale)
    return (logits.softmax(1) @ embedding.to(logits.dtype)).to(dtype), None, None, logits.argmax(1), None


def checked_target(target: Tensor, words: int, ignore_index: int) -> Tensor:
    """ONNX has no assertions, but its Gather refuses an index of `words` or more."""
    return target.masked_fill(target < 0, words).masked_fill(target == ignore_index, -1)


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    summed: bool,
    *_: Any,
) -> tuple[Any, ...]:
    # The exporter takes F.cross_entropy's result for a scalar, whatever the reduction.
    log_probs = _logits(hidden, weight, bias).log_softmax(1)
    losses = -log_probs.gather(1, target.clamp(min=0)[:, None])[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs.mean(1)
    losses = losses.masked_fill(target < 0, 0) * row_weight
    return losses.sum() if summed else losses, None, None, None


def topk(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    return _logits(hidden, weight, bias).log_softmax(1).topk(k)


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    log_probs = _logits(hidden, weight, bias, scale).log_softmax(1)
    mass = log_probs.exp().to(uniform.dtype).cumsum(1)
    ids = (mass[:, :-1] <= uniform[:, None] * mass[:, -1:]).sum(1)
    return log_probs.gather(1, ids[:, None])[:, 0], ids
