"""Log-probabilities, entropy and log-sum-exp, without the rows × V tensor of logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Gradients, LogProbs, Options
from aelfast.ops import _checks
from aelfast.ops._options import options_of
from aelfast.ops._registry import Op, asked, through_formula, zero_gradients
from aelfast.ops._word_ids import checked_ids

_Three = tuple[Tensor, Tensor, Tensor]
_Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> _Three:
    """log p[target], the entropy of p, and the logits' log-sum-exp, for p = softmax(logits).

    Takes hidden (..., H), weight (V, H), word ids `target` (...) and bias (V,). The logits are hidden @
    weight.T + bias, then softcap * tanh(logits / softcap), then divided by `temperature`. Each result is
    (...) and differentiable, in float32 unless the inputs are float64.
    """
    rows, weight, bias = _checks.projection(hidden, weight, bias)
    _checks.expect("target", target, tuple(hidden.shape[:-1]), "hidden", hidden)
    _checks.word_ids("target", target)
    ids = checked_ids(target.reshape(-1).long(), weight.shape[0], None, "target")
    recorded = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (rows, weight, bias)
    )
    of_target, entropy, lse = log_probs(rows, weight, bias, options_of(temperature, softcap), ids, recorded)[
        :3
    ]
    return (
        _checks.as_given(of_target, hidden),
        _checks.as_given(entropy, hidden),
        _checks.as_given(lse, hidden),
    )


def _log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, target: Tensor, recorded: bool
) -> _Six:
    """The fields of `LogProbs`, and the logits that are saved if a backward pass is `recorded`."""
    if hidden.shape[0] == 0:
        return _empty(hidden, weight, recorded)
    saved = _room(hidden, weight, recorded)
    return *kernels.sweeps(hidden).log_probs(hidden, weight, bias, options, target, saved), saved


def _room(hidden: Tensor, weight: Tensor, recorded: bool) -> Tensor:
    words = weight.shape[0]
    return hidden.new_empty(kernels.saved_rows(hidden, words) if recorded else 0, words)


def _empty(hidden: Tensor, weight: Tensor, *rest: Any) -> _Six:
    return *LogProbs.empty(hidden), _room(hidden, weight, rest[-1])


def _log_probs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    found: Sequence[Tensor],
    upstream: Sequence[Tensor],
    needs: Sequence[bool],
) -> _Three:
    if hidden.shape[0] == 0:
        return zero_gradients((hidden, weight, bias), needs)  # type: ignore[return-value]
    return kernels.sweeps(
        hidden
    ).log_probs_backward(  # type: ignore[return-value]
        hidden, weight, bias, options, target, LogProbs(*found[:5]), upstream, needs, found[5]
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Six) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[4], *output)
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[3]


def _backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
    inputs, target, found = saved[:3], saved[3], saved[4:]
    upstream = [torch.zeros_like(found[0]) if grad is None else grad for grad in grads[:3]]
    if torch.is_grad_enabled():
        formula = partial(reference.log_probs, target=target, options=ctx.options)
        return *through_formula(formula, inputs, needs, upstream), None, None, None
    gradients = log_probs_backward(*inputs, ctx.options, target, found, upstream, needs)
    return *asked(gradients, needs), None, None, None


log_probs = Op(_log_probs, _empty)
log_probs_backward = Op(_log_probs_backward, lambda *args: zero_gradients(args[:3], args[-1]))
log_probs.differentiate(_save, _backward)
