"""The likeliest words, without the rows × V tensor of logits."""

from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels.interface import wide
from aelfast.ops import _checks, _chosen_words
from aelfast.ops._registry import Op


def linear_topk(hidden: Tensor, weight: Tensor, k: int, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """log_softmax(hidden @ weight.T + bias).topk(k), best first.

    Takes hidden (..., H), weight (V, H) and bias (V,). Returns log-probabilities and ids, both (..., k).
    """
    rows, weight, bias = _checks.projection(hidden, weight, bias)
    _checks.expect_k(k, weight)
    log_probs, ids = topk(rows, weight, bias, k)
    return _checks.as_given(log_probs, hidden), _checks.as_given(ids, hidden)


def _topk(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    if len(hidden) == 0 or k == 0:
        return _empty(hidden, weight, bias, k)
    return kernels.sweeps(hidden).topk(hidden, weight, bias, k)


def _empty(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[0], k
    return hidden.new_empty(shape, dtype=wide(hidden.dtype)), hidden.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, ids = ctx.saved_tensors
    if ids.shape[1] == 0:
        return (None,) * 4
    return *_chosen_words.gradients(hidden, weight, bias, 1.0, ids, grad, ctx.needs_input_grad[:3]), None


topk = Op(_topk, _empty)
topk.differentiate(_save, _backward)
