"""Exact sampling from a softmax, without the rows × V tensor of logits."""

from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels.interface import wide
from aelfast.ops import _checks, _chosen_words
from aelfast.ops._registry import Op


def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
    uniform: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One word a row from softmax((hidden @ weight.T + bias) / temperature).

    Takes hidden (..., H), weight (V, H) and bias (V,). Returns the words' log-probabilities under that
    distribution and their ids, both (...). The word is the one at which the cumulative probability passes a
    random number. Pass those numbers, in [0, 1), as `uniform` (...) to give each row a stream of its own.
    """
    rows, weight, bias = _checks.projection(hidden, weight, bias)
    uniform = random_numbers(hidden, generator, uniform)
    log_probs, ids = sample(rows, weight, bias, _checks.inverse(temperature), uniform)
    return _checks.as_given(log_probs, hidden), _checks.as_given(ids, hidden)


def random_numbers(hidden: Tensor, generator: torch.Generator | None, uniform: Tensor | None) -> Tensor:
    """One (N,) for each row of `hidden` (..., H): those of `uniform`, or new ones."""
    shape = hidden.shape[:-1]
    # 24 random bits could not reach a word rarer than 6e-8.
    dtype = torch.float32 if hidden.device.type == "mps" else torch.float64
    if uniform is not None:
        _checks.expect("uniform", uniform, tuple(shape), "hidden", hidden)
    elif generator is not None:
        uniform = torch.rand(shape, dtype=dtype, device=generator.device, generator=generator).to(
            hidden.device
        )
    else:
        uniform = torch.rand(shape, dtype=dtype, device=hidden.device)
    return uniform.reshape(-1).to(dtype)


def _sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    if len(hidden) == 0:
        return _empty(hidden)
    return kernels.sweeps(hidden).sample(hidden, weight, bias, scale, uniform)


def _empty(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=wide(hidden.dtype)), hidden.new_empty(rows, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.scale = inputs[3]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, ids = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    return (
        *_chosen_words.gradients(hidden, weight, bias, ctx.scale, ids[:, None], grad[:, None], needs),
        None,
        None,
    )


sample = Op(_sample, _empty)
sample.differentiate(_save, _backward)
