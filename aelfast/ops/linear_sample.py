"""Exact sampling from a softmax, without the rows × V tensor of logits."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Options, wide
from aelfast.ops import _checks, _chosen_words
from aelfast.ops._options import checked_bans, options_of, random
from aelfast.ops._registry import Op
from aelfast.ops.linear_topk import topk


def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    banned: Tensor | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
    uniform: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One word a row from softmax((hidden @ weight.T + bias) / temperature).

    Takes hidden (..., H), weight (V, H) and bias (V,). Returns the words' log-probabilities under that
    distribution and their ids, both (...). The word is the one at which the cumulative probability passes a
    random number. Pass those numbers, in [0, 1), as `uniform` (...) to give each row a stream of its own.

    `softcap` and `banned` are as in `linear_topk`. Of the remaining words, `top_k` keeps the k likeliest, and
    then `top_p` the fewest likeliest that hold that share of the probability. The log-probabilities are those
    among the words kept.
    """
    rows, weight, bias = _checks.projection(hidden, weight, bias)
    bans = checked_bans(banned, hidden, weight.shape[0])
    options = options_of(temperature, softcap, banned=bans, top_p=top_p)
    operands, uniform = (rows, weight, bias), random_numbers(hidden, generator, uniform)
    log_probs, ids = draw(
        partial(sample, *operands), partial(topk, *operands), options, top_k, weight.shape[0], uniform
    )
    return _checks.as_given(log_probs, hidden), _checks.as_given(ids, hidden)


def draw(
    sample: Callable[[Options, Tensor], tuple[Tensor, Tensor]],
    topk: Callable[[Options, int], tuple[Tensor, Tensor]],
    options: Options,
    top_k: int,
    words: int,
    uniform: Tensor,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and ids, both (N,): from `sample`, or with a `top_k`, from among those of `topk`."""
    if not isinstance(top_k, (int, Integral)) or top_k < 0:
        raise _checks.ArgumentError(f"top_k must be an integer that is not negative, not {top_k!r}")
    if not 0 < top_k < words:
        return sample(options, uniform)
    # The temperature does not change which words are best.
    scores, ids = topk(Options(softcap=options.softcap, banned=options.banned), int(top_k))
    scores = reference.transform(scores, Options(options.scale, top_p=options.top_p))
    log_probs, places = reference.draw(scores, uniform)
    return log_probs, ids.gather(1, places[:, None])[:, 0]


def random_numbers(hidden: Tensor, generator: torch.Generator | None, uniform: Tensor | None) -> Tensor:
    """One (N,) for each row of `hidden` (..., H): those of `uniform`, or new ones."""
    shape = hidden.shape[:-1]
    # 24 random bits could not reach a word rarer than 6e-8.
    dtype = torch.float32 if hidden.device.type == "mps" else torch.float64
    if uniform is not None:
        _checks.expect("uniform", uniform, tuple(shape), "hidden", hidden)
    else:
        uniform = random(partial(torch.rand, dtype=dtype), shape, hidden.device, generator)
    return uniform.reshape(-1).to(dtype)


def _sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    if len(hidden) == 0:
        return _empty(hidden)
    return kernels.sweeps(hidden).sample(hidden, weight, bias, options, uniform)


def _empty(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=wide(hidden.dtype)), hidden.new_empty(rows, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, ids = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    return (
        *_chosen_words.gradients(hidden, weight, bias, ctx.options, ids[:, None], grad[:, None], needs),
        None,
        None,
    )


sample = Op(_sample, _empty)
sample.differentiate(_save, _backward)
