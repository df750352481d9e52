"""The plain formulas, differentiable to any order. Every back end is held to these.

Shapes and letters are those of `aelfast.kernels.interface`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels.interface import Attention, Cell


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
    """(..., V) in the dtype of `hidden`."""
    scores = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    return scores if scale == 1.0 else scores * scale


def approximate_embedding(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None, scale: float = 1.0
) -> Tensor:
    """Equation 3 of Xu et al. (2017), with the noise already in `hidden`."""
    probabilities = logits(hidden, weight, bias, scale).softmax(-1)
    return probabilities @ embedding.to(probabilities.dtype)


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float
) -> Tensor:
    """Each row's loss, (N,). A target of -1 is ignored."""
    scores = logits(hidden, weight, bias)
    return F.cross_entropy(scores, target, reduction="none", ignore_index=-1, label_smoothing=smoothing)


def gru_step(projected: Tensor, recurrent: Tensor, state: Tensor) -> Tensor:
    """The next state (B, H), from the input's and the state's shares (B, 3H) of the gates."""
    width = state.shape[-1]
    reset, update = (projected[:, : 2 * width] + recurrent[:, : 2 * width]).sigmoid().chunk(2, -1)
    candidate = (projected[:, 2 * width :] + reset * recurrent[:, 2 * width :]).tanh()
    return candidate + update * (state - candidate)


def attend(query: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
    """Bahdanau attention for the first len(query) sequences: weights (B, S) and their sum of the values."""
    rows = attention.order[: len(query)]
    energy = (attention.keys[rows] + query[:, None]).tanh() @ attention.score
    padding = torch.arange(energy.shape[1], device=query.device) >= attention.lengths[rows, None].clamp(min=1)
    weights = energy.masked_fill(padding, -torch.inf).softmax(-1)
    return weights, (weights[:, None] @ attention.values[rows])[:, 0]


def scan(
    projected: Tensor,
    sizes: list[int],
    state: Tensor,
    weight: Tensor,
    bias: Tensor,
    reverse: bool,
    attention: Attention | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A teacher-forced GRU over packed rows: outputs (N, H), last states (B, H), attention weights (N, S)."""
    gates = projected.shape[1]
    direction = -1 if reverse else 1
    outputs, weights = [], []
    for step in projected.split(sizes)[::direction]:
        previous = state[: len(step)]
        recurrent = F.linear(previous, weight, bias)
        attended, context = attend(recurrent[:, gates:], attention) if attention else (step[:, :0], 0.0)
        outputs.append(gru_step(step + context, recurrent[:, :gates], previous))
        weights.append(attended)
        state = torch.cat([outputs[-1], state[len(step) :]])
    return torch.cat(outputs[::direction]), state, torch.cat(weights[::direction])


def gru_cell(cell: Cell, input: Tensor, state: Tensor) -> Tensor:
    """The next state (B, H), from input (B, D)."""
    projected = F.linear(input, cell.weight_ih, cell.bias_ih)
    return gru_step(projected, F.linear(state, cell.weight_hh, cell.bias_hh), state)


def rollout(
    first_input: Tensor,
    state: Tensor,
    cell: Callable[[Tensor, Tensor], Tensor],
    embed: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    noise: Tensor,
    lengths: Tensor,
    end_id: int,
    look_every: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Equations 3 and 4 in a loop: embeddings (T, B, D), top words (T, B) and the steps run (B,).

    `cell(input, state)` gives the next state, and `embed(hidden, step)` the next input and the top word.
    After each `look_every` steps, the loop stops if every row has ended.
    """
    outputs, words, fed = [], [], first_input
    for step in range(len(noise)):
        state = cell(fed, state)
        fed, top = embed(state + noise[step], step)
        running = step < lengths
        outputs.append(torch.where(running[:, None], fed, 0.0))
        words.append(top * running)
        lengths = torch.where(running & (top == end_id), step + 1, lengths)
        if look_every and (step + 1) % look_every == 0 and not (lengths > step + 1).any():
            break
    for results in (outputs, words):
        results += [torch.zeros_like(results[0])] * (len(noise) - len(results))
    return torch.stack(outputs), torch.stack(words), lengths


def straight_through(soft: Tensor, embedding: Tensor, top: Tensor) -> Tensor:
    """The top word's embedding, with the gradient of `soft`."""
    return embedding.detach()[top].to(soft.dtype) + (soft - soft.detach())
