"""The likeliest words, without the rows × V tensor of logits."""

from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels.interface import Options, wide
from aelfast.ops import _checks, _chosen_words
from aelfast.ops._options import checked_bans, options_of
from aelfast.ops._registry import Op


def linear_topk(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    banned: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """log_softmax((hidden @ weight.T + bias) / temperature).topk(k), best first.

    Takes hidden (..., H), weight (V, H) and bias (V,). Returns log-probabilities and ids, both (..., k).

    Before the temperature, the logits become softcap * tanh(logits / softcap). Each row's `banned` words
    (..., K), padded with -1, get a logit of -inf.
    """
    rows, weight, bias = _checks.projection(hidden, weight, bias)
    _checks.expect_k(k, weight)
    options = options_of(temperature, softcap, banned=checked_bans(banned, hidden, weight.shape[0]))
    log_probs, ids = topk(rows, weight, bias, options, k)
    return _checks.as_given(log_probs, hidden), _checks.as_given(ids, hidden)


def _topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    if len(hidden) == 0 or k == 0:
        return _empty(hidden, weight, bias, options, k)
    return kernels.sweeps(hidden).topk(hidden, weight, bias, options, k)


def _empty(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[0], k
    return hidden.new_empty(shape, dtype=wide(hidden.dtype)), hidden.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, ids = ctx.saved_tensors
    if ids.shape[1] == 0:
        return (None,) * 5
    needs = ctx.needs_input_grad[:3]
    return *_chosen_words.gradients(hidden, weight, bias, ctx.options, ids, grad, needs), None, None


topk = Op(_topk, _empty)
topk.differentiate(_save, _backward)
