"""The sweeps in stock PyTorch: each op's rivals, by name, with the op's own arguments."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Rivals = dict[str, Callable[..., Tensor]]

CHUNKS = (2048, 8192, 32768)


def _chunked(function: Callable[..., Tensor], words: int) -> Rivals:
    return {f"{size}-word chunks": partial(function, size) for size in CHUNKS if size < words}


def _logits(size: int, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Tensor]:
    biases = repeat(None) if bias is None else bias.split(size)
    return (F.linear(hidden, *part) for part in zip(weight.split(size), biases, strict=False))


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Quicker than Tensor.logsumexp, which makes more passes. Overwrites `scores`."""
    peak = scores.amax(1, keepdim=True)
    return scores.sub_(peak).exp_().sum(1).float().log() + peak[:, 0]


def embed(hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor, with_top: bool = False) -> Any:
    """`with_top` adds the likeliest words, for a straight-through rollout."""
    scores = F.linear(hidden, weight, bias)
    expected = scores.softmax(-1) @ embedding
    return (expected, scores.argmax(1)) if with_top else expected


def _embed_in_chunks(
    size: int, hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor, with_top: bool = False
) -> Any:
    peaks, sums, parts, masses = [], [], [], []
    for scores, rows in zip(_logits(size, hidden, weight, bias), embedding.split(size), strict=True):
        peaks.append(scores.detach().amax(1, keepdim=True))
        masses.append(scores.sub_(peaks[-1]).exp_())
        sums.append(masses[-1].sum(1, keepdim=True))
        parts.append(masses[-1] @ rows)
    factors = torch.stack(peaks).float().softmax(0)
    expected = ((torch.stack(parts) * factors).sum(0) / (torch.stack(sums) * factors).sum(0)).to(hidden.dtype)
    if not with_top:
        return expected
    chunks = factors.argmax(0)[:, 0]
    top = chunks * size
    for chunk in chunks.unique().tolist():
        top[chunks == chunk] += masses[chunk].detach()[chunks == chunk].argmax(1)
    return expected, top


def embedders(words: int) -> Rivals:
    return {"eager": embed, "compiled": torch.compile(embed), **_chunked(_embed_in_chunks, words)}


def loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias), target, reduction=reduction)


def _loss_in_chunks(
    size: int, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, reduction: str = "mean"
) -> Tensor:
    totals = torch.stack([scores.logsumexp(1) for scores in _logits(size, hidden, weight, bias)])
    losses = totals.float().logsumexp(0) - (hidden * weight[target]).sum(1) - bias[target]
    return losses.mean() if reduction == "mean" else losses


def _loss_by_rows(size: int, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, target, linear_bias=bias, options=options)


def losses(rows: int, words: int) -> Rivals:
    rivals: Rivals = {"compiled": torch.compile(loss)}
    if rows * words < 1 << 30:  # Beyond that, these hold more logits than most machines have room for.
        rivals |= {"eager": loss, **_chunked(_loss_in_chunks, words)}
    if hasattr(F, "linear_cross_entropy"):
        sizes = [size for size in (64, 256, 1024) if size <= max(rows, 64)]
        rivals |= {f"linear_cross_entropy, {size} rows": partial(_loss_by_rows, size) for size in sizes}
    return rivals


def topk(hidden: Tensor, weight: Tensor, bias: Tensor, k: int) -> Tensor:
    return F.linear(hidden, weight, bias).log_softmax(1).topk(k)


def topk_in_chunks(size: int, hidden: Tensor, weight: Tensor, bias: Tensor, k: int) -> Tensor:
    values, ids, totals = [], [], []
    for index, scores in enumerate(_logits(size, hidden, weight, bias)):
        best = scores.topk(min(k, scores.shape[1]), sorted=False)
        values.append(best.values)
        ids.append(best.indices + index * size)
        totals.append(_log_sum_exp(scores))
    best = torch.cat(values, 1).topk(k)
    return best.values - torch.stack(totals).logsumexp(0)[:, None], torch.cat(ids, 1).gather(1, best.indices)


def topks(words: int) -> Rivals:
    return {"eager": topk, "compiled": torch.compile(topk), **_chunked(topk_in_chunks, words)}


def _draw(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """By the cumulative sum, which is several times quicker than torch.multinomial."""
    cumulative = log_probs.float().exp().cumsum(1)
    ids = torch.searchsorted(cumulative, torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:])
    ids = ids.clamp(max=log_probs.shape[1] - 1)
    return log_probs.gather(1, ids)[:, 0], ids[:, 0]


def sample(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _draw(F.linear(hidden, weight, bias).log_softmax(1))


def _sample_in_chunks(size: int, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Draw a chunk by its mass, then a word from that chunk alone."""
    totals = torch.stack([_log_sum_exp(scores) for scores in _logits(size, hidden, weight, bias)], 1)
    log_probs, chunks = _draw(totals.log_softmax(1))
    ids = chunks * size
    for chunk in chunks.unique().tolist():
        rows, words = (chunks == chunk).nonzero()[:, 0], slice(chunk * size, (chunk + 1) * size)
        within, word = sample(hidden[rows], weight[words], bias if bias is None else bias[words])
        log_probs[rows] += within
        ids[rows] += word
    return log_probs, ids


def samplers(words: int) -> Rivals:
    return {"eager": sample, "compiled": torch.compile(sample), **_chunked(_sample_in_chunks, words)}


def attention_step(
    module: torch.nn.Module, fed: Tensor, state: Tensor, keys: Tensor, encoded: Tensor, padding: Tensor
) -> tuple[Tensor, Tensor]:
    energy = module.score((keys + module.query(state)[:, None]).tanh())[..., 0]
    context = (energy.masked_fill(padding, -torch.inf).softmax(1)[:, None] @ encoded)[:, 0]
    return module.cell(torch.cat([fed, context], 1), state), context
