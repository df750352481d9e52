"""The `Sweeps` in plain PyTorch, a bounded block of rows at a time: for any device, dtype and width."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from aelfast.kernels.interface import Gradients, Soft, Tables, wide

BLOCK_LOGITS = 1 << 23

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
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """Rows and their wide logits. Wide tables get more rows, lest reading them outweigh the matmul."""
    weight = _factor(weight, hidden.dtype)
    size = max(BLOCK_LOGITS // len(weight), hidden.shape[1] // 4, 1)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        scores = _product(hidden[rows], weight.T)
        if bias is not None:
            scores += bias
        yield rows, scores if scale == 1.0 else scores.mul_(scale)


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
    for _, mass in _blocks(hidden, tables.weight, tables.bias, tables.scale):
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
    for rows, scores in _blocks(hidden, tables.weight, tables.bias, tables.scale):
        probabilities = scores.sub_(soft.lse[rows, None]).exp_()
        if d_embedding is not None:
            d_embedding += _product(probabilities.T, _factor(grad[rows], grad.dtype))
        if needs[0] or needs[1] or needs[3]:
            gains = _product(grad[rows], embedding.T).sub_(
                (grad[rows] * soft.expected[rows]).sum(1, keepdim=True)
            )
            gains.scatter_(1, soft.top[rows, None], -(grad[rows] * soft.offset[rows]).sum(1, keepdim=True))
            linear.add(rows, gains.mul_(probabilities).mul_(tables.scale))
    d_hidden, d_weight, d_bias = linear.sums
    pairs = zip((d_hidden, d_weight, d_embedding, d_bias), (hidden, *tables[:3]), strict=True)
    return tuple(None if total is None or like is None else total.to(like.dtype) for total, like in pairs)


@_without_autocast
def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    smoothing: float,
    needs: Sequence[bool],
    narrow: bool = False,
) -> tuple[Tensor, Tensor, Gradients]:
    linear = _LinearGradients(hidden, weight, needs)
    losses, lse = row_weight.new_empty(len(hidden)), row_weight.new_empty(len(hidden))
    for rows, mass in _blocks(hidden, weight, bias, 1.0):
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
            mass.sub_(smoothing / len(weight)).mul_(row_weight[rows, None])
            linear.add(rows, mass.masked_fill_(ignored, 0.0))
    d_hidden, d_weight, d_bias = linear.sums
    return (
        losses,
        lse,
        (d_hidden, d_weight.to(weight.dtype) if narrow and d_weight is not None else d_weight, d_bias),
    )


@_without_autocast
def topk(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    parts = [scores.log_softmax(1).topk(k) for _, scores in _blocks(hidden, weight, bias, 1.0)]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


@_without_autocast
def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    chosen, ids = [], []
    for rows, scores in _blocks(hidden, weight, bias, scale):
        log_probs = scores.log_softmax(1)
        cumulative = log_probs.exp().cumsum(1, dtype=uniform.dtype)
        word = torch.searchsorted(cumulative, uniform[rows, None] * cumulative[:, -1:], right=True)
        ids.append(word.clamp_(max=len(weight) - 1)[:, 0])
        chosen.append(log_probs.gather(1, word)[:, 0])
    return torch.cat(chosen), torch.cat(ids)
