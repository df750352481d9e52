"""Samples of the generator's own policy, for REINFORCE. They follow torch's seed.

`output` is the generator's frozen output layer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aelfast.decoding.gpu import loop, rollouts
from aelfast.decoding.scorer import Tables
from aelfast.models.generator import Generator, State
from aelfast.models.sequences import within
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO, PAD

# The unknown word stays: real replies have it too, so its absence would give the samples away.
_BANNED = PAD, GO


class Completions(NamedTuple):
    """Each of the N `replies` starts with words 0 to `steps[n]` of the batch's reply `rows[n]`."""

    replies: Tokens
    rows: Tensor
    steps: Tensor


@torch.no_grad()
def sample_replies(
    generator: Generator, output: FrozenProjection, queries: Tokens, max_length: int
) -> Tokens:
    """A reply to each query, of at most `max_length` units and the end word.

    If the queries keep their padding, so do the replies: every row takes every step, and nothing waits.
    """
    if queries.places is not None:
        return _sample_every_row(generator, output, queries, max_length)
    ids = queries.ids.new_full((len(queries.ids), max_length + 1), PAD)
    start = torch.zeros_like(queries.lengths)
    return _finish(generator, output, generator.start(queries), torch.full_like(start, GO), ids, start)


def ended_by(ids: Tensor, longest: Tensor | int) -> Tokens:
    """Each row of `ids` (B, T) up to its end word, or with one after `longest` (B,) units; padding kept."""
    columns = torch.arange(ids.shape[1], device=ids.device)
    ending = (ids == END) | (columns >= (longest[:, None] if isinstance(longest, Tensor) else longest))
    last = (ending.cumsum(1) == 0).sum(1, keepdim=True)
    ids = ids.masked_fill(columns == last, END).masked_fill(columns > last, PAD)
    return Tokens(ids, last[:, 0] + 1, places=torch.arange(ids.numel(), device=ids.device))


@torch.no_grad()
def complete_prefixes(
    generator: Generator, output: FrozenProjection, batch: Batch, count: int, max_length: int
) -> Completions:
    """`count` sampled completions of every prefix of every reply. A whole reply completes as itself."""
    replies = batch.reply.ids
    state, previous, hiddens = generator.start(batch.query), torch.full_like(batch.reply.lengths, GO), []
    for words in replies.unbind(1):
        _, state = generator.step(previous, state)
        hiddens.append(state.hidden)
        previous = words
    places = within(batch.reply.lengths, replies.shape[1]).nonzero().repeat_interleave(count, dim=0)
    rows, steps = places.unbind(1)
    ids = replies.new_full((len(rows), max(max_length + 1, replies.shape[1])), PAD)
    ids[:, : replies.shape[1]] = replies[rows].where(within(steps + 1, replies.shape[1]), PAD)
    state = state.select(rows)._replace(hidden=torch.stack(hiddens)[steps, rows])
    return Completions(_finish(generator, output, state, replies[rows, steps], ids, steps + 1), rows, steps)


def _sample_every_row(
    generator: Generator, output: FrozenProjection, queries: Tokens, max_length: int
) -> Tokens:
    state, words = generator.start(queries), [torch.full_like(queries.lengths, GO)]
    output = output.without(*_BANNED)
    for uniform in torch.rand(max_length, len(queries.ids), dtype=torch.float64, device=queries.ids.device):
        features, state = generator.step(words[-1], state)
        words.append(output.sample(features, uniform=uniform)[1])
    return ended_by(torch.stack(words, 1).roll(-1, 1), max_length)


def _finish(
    generator: Generator, output: FrozenProjection, state: State, words: Tensor, ids: Tensor, lengths: Tensor
) -> Tokens:
    """Fill `ids` (N, T) from `lengths` (N,) on, in place. `state` has read all but the last `words` (N,)."""
    if loop.takes(tables := Tables([generator], [output])):
        longest = rollouts.finish(tables, state, words, ids, lengths, _BANNED)
        return Tokens(ids[:, :longest], lengths, None)
    rows, output = torch.arange(len(ids), device=ids.device), output.without(*_BANNED)
    while len(going := (words != END).nonzero()[:, 0]):
        rows = rows[going]
        features, state = generator.step(words[going], state.select(going))
        columns = lengths[rows]
        uniform = torch.rand(len(rows), dtype=torch.float64, device=ids.device)
        words = output.sample(features, uniform=uniform)[1].where(columns < ids.shape[1] - 1, END)
        ids[rows, columns], lengths[rows] = words, columns + 1
    return Tokens(ids[:, : int(lengths.max())], lengths, None)
