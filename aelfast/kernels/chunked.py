"""The `Sweeps` in plain PyTorch, a bounded block of rows at a time: for any device, dtype and width."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import Gradients, LogProbs, Options, Soft, Tables, rounded, wide

BLOCK_LOGITS = 1 << 23  # A GPU takes four times as many, to fill it.
_NO_MASS = -1000.0  # Its exp is 0, and unlike -inf it gives 0 when multiplied by that.

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _without_autocast(sweep: Callable[_P, _R]) -> Callable[_P, _R]:
    """The op has settled the dtypes, and a backward pass may run under another caller's autocast."""

    @wraps(sweep)
    def run(*args: Any, **kwargs: Any) -> _R:
        with torch.autocast(args[0].device.type, enabled=False):
            return sweep(*args, **kwargs)

    return run


def _factor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as the right side of `_product`. Only CUDA has a 16-bit matmul with a float32 result."""
    return tensor.to(dtype if tensor.is_cuda else wide(dtype))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, wide, multiplied in the dtype of `right`."""
    if right.dtype == wide(right.dtype):
        return left.to(right.dtype) @ right
    if left.dtype == right.dtype or right.dtype == torch.bfloat16:
        return torch.mm(left.to(right.dtype), right, out_dtype=torch.float32)
    # A tail's probabilities lie below float16's range, so bring each row's largest entry to 2^14.
    unit = (left.abs().amax(1, keepdim=True) / 2**14).clamp(min=1e-30)
    return _product((left / unit).half(), right).mul_(unit)


def _blocks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """Rows, their wide logits, and the logits' `reference.slope`.

    Wide tables get more rows, lest reading them outweigh the matmul.
    """
    weight = _factor(weight, hidden.dtype)
    size = max(BLOCK_LOGITS * (4 if hidden.is_cuda else 1) // len(weight), hidden.shape[1] // 4, 1)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        scores = _product(hidden[rows], weight.T)
        if bias is not None:
            scores += bias
        yield rows, reference.transform(scores, options.of_rows(rows)), reference.slope(scores, options)


def _exponentiate(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Turn `scores` into exp(scores - peak) in place. Returns each row's peak and its place, (n, 1)."""
    peak, top = scores.max(1, keepdim=True)
    scores.sub_(peak).exp_()
    return peak, top


class _LinearGradients:
    """Sums the gradients of (hidden, weight, bias) over blocks of the logits' gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, needs: Sequence[bool]) -> None:
        self.hidden, self.weight = hidden, _factor(weight, hidden.dtype) if needs[0] else weight
        shapes = hidden.shape, weight.shape, weight.shape[:1]
        self.sums = tuple(
            hidden.new_zeros(shape, dtype=wide(hidden.dtype)) if need else None
            for shape, need in zip(shapes, needs, strict=True)
        )

    def add(self, rows: slice, d_logits: Tensor) -> None:
        d_hidden, d_weight, d_bias = self.sums
        if d_hidden is not None:
            d_hidden[rows] = _product(d_logits, self.weight)
        if d_weight is not None:
            d_weight += _product(d_logits.T, _factor(self.hidden[rows], self.hidden.dtype))
        if d_bias is not None:
            d_bias += d_logits.sum(0)


@_without_autocast
def soft_embed(hidden: Tensor, tables: Tables) -> Soft:
    embedding = _factor(tables.embedding, hidden.dtype)
    parts = []
    for _, mass, _ in _blocks(hidden, tables.weight, tables.bias, tables.options):
        peak, top = _exponentiate(mass)
        rest = mass.scatter_(1, top, 0.0).sum(1, keepdim=True) + peak * 0  # A row of NaN or -inf gives NaN.
        others, best = _product(mass, embedding), embedding[top[:, 0]]
        expected, offset = (others + best) / (1 + rest), (others - rest * best) / (1 + rest)
        parts.append((expected, offset, top[:, 0], (peak + rest.log1p())[:, 0]))
    return Soft(*(torch.cat(part) for part in zip(*parts, strict=True)))


@_without_autocast
def soft_embed_backward(
    hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    embedding = _factor(tables.embedding, hidden.dtype)
    linear = _LinearGradients(hidden, tables.weight, (needs[0], needs[1], needs[3]))
    d_embedding = soft.expected.new_zeros(embedding.shape) if needs[2] else None
    for rows, scores, slope in _blocks(hidden, tables.weight, tables.bias, tables.options):
        probabilities = scores.sub_(soft.lse[rows, None]).exp_()
        if d_embedding is not None:
            d_embedding += _product(probabilities.T, _factor(grad[rows], grad.dtype))
        if needs[0] or needs[1] or needs[3]:
            gains = _product(grad[rows], embedding.T).sub_(
                (grad[rows] * soft.expected[rows]).sum(1, keepdim=True)
            )
            gains.scatter_(1, soft.top[rows, None], -(grad[rows] * soft.offset[rows]).sum(1, keepdim=True))
            linear.add(rows, gains.mul_(probabilities).mul_(slope))
    d_hidden, d_weight, d_bias = linear.sums
    return rounded((d_hidden, d_weight, d_embedding, d_bias), (hidden, *tables[:3]))


@_without_autocast
def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    narrow: bool = False,
) -> tuple[Tensor, Tensor, Gradients]:
    linear = _LinearGradients(hidden, weight, needs)
    losses, lse = row_weight.new_empty(len(hidden)), row_weight.new_empty(len(hidden))
    for rows, mass, slope in _blocks(hidden, weight, bias, options):
        wanted, ignored = target[rows, None].clamp(min=0), target[rows, None] < 0
        score = mass.gather(1, wanted)
        peak, top = _exponentiate(mass)
        # Without the top word's 1 the sum keeps its digits when the model is nearly certain.
        log_total = mass.scatter_(1, top, 0.0).sum(1, keepdim=True).log1p()
        loss = peak - score + log_total
        losses[rows] = loss.masked_fill(ignored, 0.0)[:, 0]
        lse[rows] = (peak + log_total).masked_fill(ignored, 0.0)[:, 0]
        if any(needs):
            mass.scatter_(1, top, 1.0).mul_((-log_total).exp()).scatter_(
                1, wanted, (-loss).expm1() + smoothing
            )
            mass.sub_(smoothing / len(weight)).mul_(row_weight[rows, None] * slope)
            linear.add(rows, mass.masked_fill_(ignored, 0.0))
    d_hidden, d_weight, d_bias = linear.sums
    return (
        losses,
        lse,
        (d_hidden, d_weight.to(weight.dtype) if narrow and d_weight is not None else d_weight, d_bias),
    )


@_without_autocast
def mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """(N,) wide, for label smoothing."""
    if options.softcap:
        return torch.cat([scores.mean(1) for _, scores, _ in _blocks(hidden, weight, bias, options)])
    means = (hidden * weight.mean(0, dtype=wide(hidden.dtype))).sum(1)
    return reference.transform(means if bias is None else means + bias.mean(dtype=means.dtype), options)


@_without_autocast
def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    saved: Tensor | None = None,
) -> LogProbs:
    parts = []
    for rows, gaps, _ in _blocks(hidden, weight, bias, options):
        peak, top = gaps.max(1, keepdim=True)
        wanted, mass = gaps.sub_(peak).gather(1, target[rows, None]), gaps.exp()
        log_total = mass.scatter_(1, top, 0.0).sum(1, keepdim=True).log1p() + peak * 0
        moment = mass.mul_(gaps.clamp_(min=_NO_MASS)).sum(1, keepdim=True)
        entropy = log_total - moment * (-log_total).exp()
        parts.append((wanted - log_total, entropy, peak + log_total, top, -log_total))
    return LogProbs(*(torch.cat([block[:, 0] for block in part]) for part in zip(*parts, strict=True)))


@_without_autocast
def log_probs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    target: Tensor,
    found: LogProbs,
    upstream: Sequence[Tensor],
    needs: Sequence[bool],
    saved: Tensor | None = None,
) -> Gradients:
    linear = _LinearGradients(hidden, weight, needs)
    for rows, scores, slope in _blocks(hidden, weight, bias, options):
        wanted, of_target, entropy, lse, top, of_top, a, b, c = (
            each[rows, None] for each in (target, *found, *upstream)
        )
        every = scores.sub_(lse).scatter_(1, top, of_top).clamp_(min=_NO_MASS)
        at_target = of_target.exp() * (c - b * (of_target.clamp(min=_NO_MASS) + entropy))
        d_logits = every.exp().mul_(every.add_(entropy).mul_(-b).add_(c - a))
        linear.add(rows, d_logits.scatter_(1, wanted, at_target - a * of_target.expm1()).mul_(slope))
    return rounded(linear.sums, (hidden, weight, bias))


@_without_autocast
def topk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
) -> tuple[Tensor, Tensor]:
    parts = [scores.log_softmax(1).topk(k) for _, scores, _ in _blocks(hidden, weight, bias, options)]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


@_without_autocast
def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    blocks = _blocks(hidden, weight, bias, options)
    parts = [reference.draw(scores, uniform[rows]) for rows, scores, _ in blocks]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
