"""A teacher-forced GRU over packed rows, with optional attention, as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Attention, Scan, ScanGradients
from aelfast.ops import _checks
from aelfast.ops._registry import Op, through_formula
from aelfast.ops.linear import linear

_Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def scan(
    projected: Tensor,
    sizes: Tensor | int,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    reverse: bool = False,
    attention: Attention | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs (N, H), last states (B, H) and attention weights (N, S): see `Recurrences.scan`.

    The caller has checked shapes and dtypes. `sizes` may be a number of steps that all sequences run.
    """
    batch, width = state.shape
    if bias is None:
        bias = weight.new_zeros(weight.shape[0])
    if batch == 0 or not kernels.takes_scan(state.device, state.dtype, width, weight.shape[0] - 3 * width):
        steps = sizes.tolist() if isinstance(sizes, Tensor) else [batch] * sizes
        with _checks.without_autocast(state):  # On a GPU it would widen the softmax.
            return reference.scan(projected, steps, state, weight, bias, reverse, attention)
    if not isinstance(sizes, Tensor):
        sizes = torch.full((sizes,), batch, device="cpu")
    keys, values, score, lengths, order = attention or (None,) * 5
    outputs, last, weights, *_ = fused_scan(
        projected, state, weight, bias, keys, values, score, lengths, order, sizes, reverse
    )
    return outputs, last, weights.to(outputs.dtype)


def _attention(parts: Sequence[Any]) -> Attention | None:
    return None if parts[0] is None else Attention(*parts)


def _fused_scan(
    projected: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    score: Tensor | None,
    lengths: Tensor | None,
    order: Tensor | None,
    sizes: Tensor,
    reverse: bool,
) -> _Five:
    steps = sizes.tolist()
    falling = steps == sorted(steps, reverse=True) and steps[0] == len(state) and steps[-1] > 0
    if not falling or sum(steps) != len(projected) or sizes.dtype != torch.int64:
        raise _checks.ArgumentError(
            f"batch_sizes does not describe {len(state)} sequences of {len(projected)} steps in all"
        )
    attention = _attention((keys, values, score, lengths, order))
    return kernels.recurrences(state.device).scan(projected, sizes, state, weight, bias, reverse, attention)


def _empty_scan(
    projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor, keys: Tensor | None, *_: Any
) -> _Five:
    return Scan.empty(projected, state, weight, keys)


def _fused_scan_backward(
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor],
    weight: Tensor,
    attention: Sequence[Tensor],
    sizes: Tensor,
    reverse: bool,
) -> _Five:
    back_end = kernels.recurrences(weight.device)
    record = Scan(upstream[0], upstream[1], *saved)  # The first two only lend their shapes.
    return back_end.scan_backward(
        record, sizes, weight, reverse, Attention(*attention) if attention else None, *upstream
    )


def _empty_gradients(saved: Any, upstream: Any, weight: Tensor, attention: Any, *_: Any) -> _Five:
    return ScanGradients.empty(upstream[0], upstream[1], weight, attention[0] if attention else None)


def _values_gradient(weights: Tensor, d_projected: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """Each sequence's attention weights (T, S) against its gates' gradient (T, 3H), by the memory's rows."""
    steps, batch = sizes.shape[0], order.shape[0]
    if weights.shape[0] == steps * batch:  # No padding was dropped, as in AttentionGRU on a GPU.
        weights, d_projected = (part.unflatten(0, (steps, batch)) for part in (weights, d_projected))
        return (weights.permute(1, 2, 0).to(d_projected.dtype) @ d_projected.transpose(0, 1))[order.argsort()]
    sequence, sizes = order.argsort()[:, None], sizes.to(order.device, non_blocking=True)
    running = sequence < sizes
    # Past its end a sequence reads its own first row, so that a NaN stays in that sequence.
    rows = (sizes.cumsum(0) - sizes) * running + sequence
    padded = torch.where(running[..., None], weights[rows], 0.0).to(d_projected.dtype)
    return padded.mT @ d_projected.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Five) -> None:
    ctx.save_for_backward(*inputs[:-1], *output[2:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.reverse = inputs[-1]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:7]
    state, weight, (lengths, order, sizes, weights, previous, _) = saved[1], saved[2], saved[7:]
    pairs = zip(grads, (previous, state, weights), strict=False)
    upstream = [torch.zeros_like(like) if grad is None else grad for grad, like in pairs]
    if torch.is_grad_enabled():

        def formula(projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor, *memory: Tensor) -> Any:
            attention = _attention((*memory, lengths, order))
            results = reference.scan(projected, sizes.tolist(), state, weight, bias, ctx.reverse, attention)
            return sum((result * grad).sum() for result, grad in zip(results, upstream, strict=True))

        return *through_formula(formula, saved[:7], needs, None), None, None, None, None

    attention = [] if order is None else saved[4:9]
    found = fused_scan_backward(saved[10:], upstream, weight, attention, sizes, ctx.reverse)
    d_projected, d_recurrent, d_state, d_keys, d_score = found
    return (
        d_projected,
        d_state,
        linear(d_recurrent.T, previous.T) if needs[2] else None,
        d_recurrent.sum(0) if needs[3] else None,
        d_keys if needs[4] else None,
        _values_gradient(weights, d_projected, sizes, order) if needs[5] else None,
        d_score.sum(0) if needs[6] else None,
        *(None,) * 4,
    )


fused_scan = Op(_fused_scan, _empty_scan)
fused_scan_backward = Op(_fused_scan_backward, _empty_gradients)
fused_scan.differentiate(_save, _backward)
