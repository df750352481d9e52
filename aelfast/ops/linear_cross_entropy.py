"""The vocabulary loss, without the rows × V tensor of logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import chunked, reference
from aelfast.kernels.interface import FEW_ROWS, Gradients, Options, wide
from aelfast.ops import _checks
from aelfast.ops._options import options_of
from aelfast.ops._registry import Op, asked, is_plain, through_formula
from aelfast.ops._word_ids import checked_ids


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """cross_entropy(input @ linear_weight.T + linear_bias, target), in float32 unless the inputs are float64.

    Takes input (..., H), linear_weight (V, H), word ids `target` (...), linear_bias (V,) and the words'
    weights `weight` (V,). The logits become softcap * tanh(logits / softcap), and then are divided by
    `temperature`.
    """
    names = "input", "linear_weight", "linear_bias"
    hidden, table, bias = _checks.projection(input, linear_weight, linear_bias, names)
    _checks.loss_arguments(target, reduction, "input", input)
    options = options_of(temperature, softcap)
    if not 0 <= label_smoothing <= 1:
        raise _checks.ArgumentError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}")

    if weight is not None:
        _checks.expect("weight", weight, (table.shape[0],), "input", input)
        if label_smoothing:
            raise _checks.ArgumentError("weight and label_smoothing cannot be used together")

    ids, row_weight, void = _weighed_targets(
        target.reshape(-1).long(), hidden, table.shape[0], -100 if ignore_index is None else ignore_index,
        weight, reduction == "mean",
    )  # fmt: skip

    # The upstream gradient of a sum is one number, so its gradients can be made along with the loss.
    summed = reduction != "none"
    early = summed and torch.is_grad_enabled() and not _narrow(hidden, table)
    needs = [early and tensor is not None and tensor.requires_grad for tensor in (hidden, table, bias)]
    # Writing a wide gradient and reading it back would take a GPU a fifth of its time. bfloat16 has float32's
    # range, so it can be rounded before it is scaled.
    narrow = table.is_cuda and table.dtype == torch.bfloat16
    loss = cross_entropy(
        hidden, table, bias, options, ids, row_weight, label_smoothing, summed, needs, narrow
    )[0]
    if reduction == "none":
        return loss.reshape(target.shape)
    return loss + void if reduction == "mean" else loss


def _weighed_targets(
    target: Tensor, hidden: Tensor, words: int, ignore_index: int, weight: Tensor | None, mean: bool
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The checked ids, each row's weight in the loss, and a term to add to it.

    With nothing to average, torch's loss is NaN and its gradients are zero. That term is then NaN, else 0.
    """
    if weight is None and is_plain(target, hidden) and (kernel := kernels.target_weigher(hidden)):
        return kernel(target, words, ignore_index, mean)
    ids = checked_target(target, words, ignore_index)
    row_weight = (ids >= 0).to(wide(hidden.dtype))
    if weight is not None:
        row_weight = row_weight * weight.detach()[ids].to(row_weight.dtype)
    if not mean:
        return ids, row_weight, 0.0
    total = row_weight.sum()
    return ids, row_weight / total.masked_fill(total == 0, 1.0), (total - total) / total


def _narrow(hidden: Tensor, weight: Tensor) -> bool:
    """With few rows, forming the logits again costs less than a pass over a wide gradient of the weight."""
    narrow = weight.requires_grad and weight.dtype.itemsize == 2
    return narrow and is_plain(hidden) and hidden.shape[0] <= FEW_ROWS  # A traced program takes any rows.


def checked_target(target: Tensor, words: int, ignore_index: int) -> Tensor:
    return checked_ids(target, words, ignore_index, "target")


def _cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    summed: bool,
    needs: Sequence[bool],
    narrow: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weighted losses or their sum, and the sum's gradients for (hidden, weight, bias): see `Sweeps`."""
    if len(hidden) == 0:
        empty = _empty_results(
            hidden, weight, bias, options, target, row_weight, smoothing, summed, needs, narrow
        )
        return tuple(part.zero_() for part in empty)  # type: ignore[return-value]
    back_end = chunked if smoothing and options.softcap else kernels.sweeps(hidden)
    losses, lse, gradients = back_end.cross_entropy(
        hidden, weight, bias, options, target, row_weight, smoothing, needs, narrow
    )
    if smoothing:
        mean_logit = chunked.mean_logits(hidden, weight, bias, options)
        losses = torch.where(target >= 0, (1 - smoothing) * losses + smoothing * (lse - mean_logit), 0.0)
    losses = losses * row_weight
    d_hidden, d_weight, d_bias = (losses.new_empty(0) if each is None else each for each in gradients)
    return losses.sum() if summed else losses, d_hidden, d_weight, d_bias


def _empty_results(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *inputs, _, _, row_weight, _, summed, needs, narrow = args
    d_hidden, d_weight, d_bias = (
        row_weight.new_empty(like.shape if need else 0) for like, need in zip(inputs, needs, strict=True)
    )
    d_weight = d_weight.to(inputs[1].dtype) if narrow and needs[1] else d_weight
    return row_weight.new_empty(() if summed else row_weight.shape), d_hidden, d_weight, d_bias


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return kernels.scaled(gradient, factor, dtype)


def _scaled_in_place(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != gradient.dtype:
        return kernels.scaled(gradient, factor, dtype)
    alias = gradient.data  # Writing to it leaves the saved tensor's version as it is.
    return kernels.scale_in_place(alias, factor)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[4:6], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options, (ctx.smoothing, _, ctx.ready) = inputs[3], inputs[6:9]
    ctx.used_up = False


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *inputs, target, row_weight, d_hidden, d_weight, d_bias = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    if grad is None:
        gradients: Gradients = (None,) * 3
    elif torch.is_grad_enabled():
        formula = partial(
            reference.cross_entropy, target=target, smoothing=ctx.smoothing, options=ctx.options
        )
        gradients = through_formula(formula, inputs, needs, row_weight * grad)
    elif all(made or not need for made, need in zip(ctx.ready, needs, strict=True)):
        ready = d_hidden, d_weight, d_bias
        if ctx.used_up:  # By an earlier pass through a retained graph.
            ready = cross_entropy(
                *inputs, ctx.options, target, row_weight, ctx.smoothing, True, needs, False
            )[1:]
        scale: Callable[..., Tensor] = scaled
        if is_plain(grad, d_weight):
            scale, ctx.used_up = _scaled_in_place, True
        parts = zip(ready, inputs, needs, strict=True)
        gradients = tuple(scale(part, grad, like.dtype) if need else None for part, like, need in parts)
    else:
        found = cross_entropy(
            *inputs, ctx.options, target, row_weight * grad, ctx.smoothing, True, needs, _narrow(*inputs[:2])
        )
        gradients = asked(found[1:], needs)
    return *gradients, *(None,) * 7


scaled = Op(_scaled, lambda gradient, _, dtype: gradient.new_empty(gradient.shape, dtype=dtype))
cross_entropy = Op(_cross_entropy, _empty_results)
cross_entropy.differentiate(_save, _backward)
