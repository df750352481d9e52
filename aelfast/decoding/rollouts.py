"""Samples of the generator's own policy, for REINFORCE. They follow torch's seed.

`output` is the generator's frozen output layer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aelfast.models.generator import Generator, State
from aelfast.models.sequences import within
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO, PAD


class Completions(NamedTuple):
    """Each of the N `replies` starts with words 0 to `steps[n]` of the batch's reply `rows[n]`."""

    replies: Tokens
    rows: Tensor
    steps: Tensor


@torch.no_grad()
def sample_replies(
    generator: Generator, output: FrozenProjection, queries: Tokens, max_length: int
) -> Tokens:
    """A reply to each query, of at most `max_length` units and the end word."""
    ids = queries.ids.new_full((len(queries.ids), max_length + 1), PAD)
    start = torch.zeros_like(queries.lengths)
    return _finish(generator, output, generator.start(queries), torch.full_like(start, GO), ids, start)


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


def _finish(
    generator: Generator, output: FrozenProjection, state: State, words: Tensor, ids: Tensor, lengths: Tensor
) -> Tokens:
    """Fill `ids` (N, T) from `lengths` (N,) on, in place. `state` has read all but the last `words` (N,)."""
    rows = torch.arange(len(ids), device=ids.device)
    while len(going := (words != END).nonzero()[:, 0]):
        rows = rows[going]
        features, state = generator.step(words[going], state.select(going))
        columns = lengths[rows]
        uniform = torch.rand(len(rows), dtype=torch.float64, device=ids.device)
        # The unknown word stays: real replies have it too, so its absence would give the samples away.
        words = output.sample(features, uniform=uniform, banned=[PAD, GO])[1].where(
            columns < ids.shape[1] - 1, END
        )
        ids[rows, columns], lengths[rows] = words, columns + 1
    return Tokens(ids[:, : int(lengths.max())], lengths, None)
