"""The plain formulas, differentiable to any order. Every back end is held to these.

Shapes and letters are those of `aelfast.kernels.interface`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels.interface import PLAIN, Attention, Cell, Options, wide


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options = PLAIN) -> Tensor:
    """(..., V) in the dtype of `hidden`."""
    scores = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    return transform(scores, options)


def transform(scores: Tensor, options: Options) -> Tensor:
    """The logits that `options` make of `scores` (..., V)."""
    scale, softcap, seeds, banned, top_p = options
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if seeds is not None:
        scores = scores + gumbel(seeds, scores.shape[-1], scores.dtype)
    if scale != 1:
        scores = scores * scale
    if banned is not None:
        mask = banned.new_zeros(*scores.shape[:-1], 1 + scores.shape[-1], dtype=torch.bool)
        scores = scores.masked_fill(mask.scatter(-1, banned + 1, 1)[..., 1:], -torch.inf)
    if top_p != 1:
        scores = scores.masked_fill(scores < nucleus_floor(scores.detach(), top_p), -torch.inf)
    return scores


def slope(scores: Tensor, options: Options) -> Tensor | float:
    """The derivative of `transform` at `scores`, for the words that it leaves possible."""
    scale, softcap = options[:2]
    return scale * (1 - torch.tanh(scores / softcap).square()) if softcap else scale


def gumbel(seeds: Tensor, words: int, dtype: torch.dtype) -> Tensor:
    """Standard Gumbel noise (..., V): a hash of each of the int64 `seeds` (...) with each word's id.

    The hash is two rounds of xorshift and multiply on 32 bits, each keyed by one half of the seed. Large
    noise comes from small `uniform`, where floats are dense, so the upper tail has all 31 bits.
    """
    low, high = seeds[..., None] & 0xFFFFFFFF, seeds[..., None] >> 32 & 0xFFFFFFFF
    bits = torch.arange(words, device=seeds.device) * 0x9E3779B9 + low & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & 0xFFFFFFFF
    bits = (bits ^ bits >> 15 ^ high) * 0x735A2D97 & 0xFFFFFFFF
    uniform = ((bits >> 1).float() * 2**-31 + 2**-32).clamp(max=1 - 2**-24)
    exponential = -torch.log1p(-uniform.to(wide(dtype)))
    return -exponential.log().to(dtype)


def nucleus_floor(scores: Tensor, top_p: float) -> Tensor:
    """The least logit (..., 1) among the fewest likeliest words that hold `top_p` of the probability."""
    ordered = scores.sort(descending=True).values
    probabilities = ordered.softmax(-1, dtype=wide(ordered.dtype))
    beyond = probabilities.cumsum(-1) - probabilities >= top_p
    return ordered.masked_fill(beyond, torch.inf).amin(-1, keepdim=True)


def draw(scores: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum of softmax(`scores`) (N, V) passes `uniform` (N,): log p and the place, (N,)."""
    log_probs = scores.log_softmax(1)
    cumulative = log_probs.detach().exp().cumsum(1, dtype=uniform.dtype)
    # A count, since ONNX has no searchsorted.
    places = (cumulative[:, :-1] <= uniform[:, None] * cumulative[:, -1:]).sum(1, keepdim=True)
    return log_probs.gather(1, places)[:, 0], places[:, 0]


def approximate_embedding(
    hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor | None, options: Options = PLAIN
) -> Tensor:
    """Equation 3 of Xu et al. (2017), with the noise already in `hidden`."""
    probabilities = logits(hidden, weight, bias, options).softmax(-1)
    return probabilities @ embedding.to(probabilities.dtype)


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
    options: Options = PLAIN,
) -> Tensor:
    """Each row's loss, (N,). A target of -1 is ignored."""
    scores = logits(hidden, weight, bias, options)
    return F.cross_entropy(scores, target, reduction="none", ignore_index=-1, label_smoothing=smoothing)


def log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options = PLAIN
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log p[target], entropy and log-sum-exp, all (N,)."""
    scores = logits(hidden, weight, bias, options)
    every = scores.log_softmax(1)
    entropy = -(every.exp() * every.masked_fill(every == -torch.inf, 0.0)).sum(1)
    return every.gather(1, target[:, None])[:, 0], entropy, scores.logsumexp(1)


def gru_step(projected: Tensor, recurrent: Tensor, state: Tensor) -> Tensor:
    """The next state (B, H), from the input's and the state's shares (B, 3H) of the gates."""
    width = state.shape[-1]
    reset, update = (projected[:, : 2 * width] + recurrent[:, : 2 * width]).sigmoid().chunk(2, -1)
    candidate = (projected[:, 2 * width :] + reset * recurrent[:, 2 * width :]).tanh()
    return candidate + update * (state - candidate)


def attend(query: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
    """Bahdanau attention for the first len(query) sequences: weights (B, S) and their sum of the values."""
    rows = attention.order[: query.shape[0]]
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
        previous = state[: step.shape[0]]
        recurrent = F.linear(previous, weight, bias)
        attended, context = attend(recurrent[:, gates:], attention) if attention else (step[:, :0], 0.0)
        outputs.append(gru_step(step + context, recurrent[:, :gates], previous))
        weights.append(attended)
        state = torch.cat([outputs[-1], state[step.shape[0] :]])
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
