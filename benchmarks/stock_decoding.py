"""Beam search, greedy decoding and sampling in stock PyTorch. Each gives one reply to each query."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.decoding import DecodeConfig
from aelfast.models.seq2seq import Seq2Seq
from aelfast.models.sequences import pack
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END, GO, PAD
from benchmarks import gpu_rivals, stock

Replies = list[list[int]]


class Stock:
    """Only the rows that can still win are stepped and scored."""

    def __init__(
        self, model: Seq2Seq, config: DecodeConfig, dtype: torch.dtype, recurrent: torch.dtype
    ) -> None:
        sizes = model.cell.input_size, model.cell.hidden_size
        self.config, self.encoder, self.cell = config, nn.GRU(*sizes), nn.GRUCell(*sizes)
        for ours, theirs in ((model.encoder, self.encoder), (model.cell, self.cell)):
            theirs.to(model.projection.bias.device, recurrent).load_state_dict(ours.state_dict())
            theirs.requires_grad_(False)
        self.embedding = model.embedding.weight.to(recurrent)
        self.weight, self.bias = model.projection.weight.to(dtype), model.projection.bias.to(dtype)
        # With the words banned that may not come after and before `min_length`.
        self.biases = self.bias.repeat(2, 1)
        self.biases[:, :END] = self.biases[1, END] = -torch.inf

    def encode(self, queries: Tokens) -> Tensor:
        return self.encoder(pack(self.embedding[queries.ids], queries.on_host().lengths))[1][0]

    def choose(self, hidden: Tensor, bias: Tensor) -> Tensor:
        operands = hidden.to(self.weight.dtype), self.weight, bias
        return stock.sample(*operands)[1] if self.config.sample else F.linear(*operands).argmax(1)

    @torch.inference_mode()
    def single(self, queries: Tokens) -> Replies:
        """A sample, or the greedy reply."""
        hidden = self.encode(queries)
        rows = torch.arange(len(hidden), device=hidden.device)
        words, found = torch.full_like(rows, GO), rows.new_full((len(rows), self.config.max_length), PAD)
        for length in range(self.config.max_length):
            hidden = self.cell(self.embedding[words], hidden)
            found[rows, length] = words = self.choose(
                hidden, self.biases[int(length < self.config.min_length)]
            )
            if len(going := (words != END).nonzero()[:, 0]) < len(rows):
                rows, words, hidden = rows[going], words[going], hidden[going]
            if not len(rows):
                break
        return _lists(found)

    @torch.inference_mode()
    def beam(self, queries: Tokens, topk: Callable[..., Tensor] = stock.topk) -> Replies:
        config = self.config
        count, beam, k = len(queries.ids), config.beam, config.beam + END + 1
        hidden = self.encode(queries)
        owners = torch.arange(count, device=hidden.device)
        slots, words = torch.zeros_like(owners), torch.full_like(owners, GO)
        totals, replies = torch.zeros(count, device=hidden.device), owners.new_zeros(count, 0)
        best, found = totals - torch.inf, owners.new_full((count, config.max_length), PAD)
        for length in range(config.max_length):
            hidden = self.cell(self.embedding[words], hidden)
            scores, ids = topk(hidden.to(self.weight.dtype), self.weight, self.bias, k)
            scores = (totals[:, None] + scores).masked_fill_(
                ids < END + (length < config.min_length), -torch.inf
            )
            grid, rows = scores.new_full((count, beam, k), -torch.inf), owners.new_zeros(count, beam)
            grid[owners, slots], rows[owners, slots] = scores, torch.arange(len(ids), device=ids.device)
            scores, places = grid.flatten(1).topk(2 * beam)
            parents = rows.gather(1, places // k)
            words = ids[parents, places % k]
            ended, which = scores.where(words == END, -torch.inf)[:, :beam].max(1)
            better = (ended > best).nonzero()[:, 0]
            best[better], found[better, :length] = ended[better], replies[parents[better, which[better]]]
            ranks = (words != END).cumsum(1) - 1
            going = ((words != END) & (ranks < beam) & (scores > best[:, None])).nonzero(as_tuple=True)
            owners, slots, totals, words, parents = (
                going[0],
                ranks[going],
                scores[going],
                words[going],
                parents[going],
            )
            if not len(owners):
                break
            hidden, replies = hidden[parents], torch.cat([replies[parents], words[:, None]], dim=1)
        return _lists(found)


class Graphed:
    """`Stock` for `count` queries, with a CUDA graph for a step. Every row takes every step."""

    def __init__(self, plain: Stock, count: int) -> None:
        self.plain, self.config = plain, plain.config
        self.beam = 1 if self.config.sample else self.config.beam
        zeros = partial(torch.zeros, device=plain.weight.device)
        rows, longest = count * self.beam, self.config.max_length
        self.hidden = zeros(count, self.beam, plain.cell.hidden_size, dtype=plain.embedding.dtype)
        self.words, self.length, self.replies, self.found = (
            zeros(shape, dtype=torch.int64) for shape in ((rows,), (1,), (rows, longest), (count, longest))
        )
        self.totals, self.best, self.done = (
            zeros(count, self.beam),
            zeros(count),
            zeros(count, dtype=torch.bool),
        )
        self.firsts = self.beam * torch.arange(count, device=plain.weight.device)[:, None]
        self.step = gpu_rivals.graphed(self._single if self.beam == 1 else self._extend)

    @torch.inference_mode()
    def __call__(self, queries: Tokens) -> Replies:
        self.hidden[:] = self.plain.encode(queries)[:, None]
        self.words.fill_(GO)
        self.totals.fill_(-torch.inf)[:, 0].zero_()
        self.best.fill_(-torch.inf)
        for part in (self.length, self.replies, self.found, self.done):
            part.zero_()
        for length in range(self.config.max_length):
            self.step()
            if length >= self.config.min_length and length % 2 and self.done.cpu().all():
                break
        return _lists(self.found)

    def _read(self) -> Tensor:
        return self.plain.cell(self.plain.embedding[self.words], self.hidden.flatten(0, 1))

    def _single(self) -> None:
        self.hidden[:, 0] = hidden = self._read()
        bias = self.plain.biases[(self.length < self.config.min_length).long()][0]
        self.words.copy_(self.plain.choose(hidden, bias))
        self.done |= self.words == END
        self.found.index_copy_(1, self.length, self.words.masked_fill(self.done, PAD)[:, None])
        self.length += 1

    def _extend(self) -> None:
        plain, beam, k, hidden = self.plain, self.beam, self.beam + END + 1, self._read()
        scores, ids = stock.topk(hidden.to(plain.weight.dtype), plain.weight, plain.bias, k)
        banned = ids < END + (self.length < self.config.min_length)
        scores = (self.totals.view(-1, 1) + scores).masked_fill_(banned, -torch.inf)
        scores, places = scores.view(-1, beam * k).topk(2 * beam)
        parents, words = self.firsts + places // k, ids.view(-1, beam * k).gather(1, places)
        ending = words == END
        ended, which = scores.masked_fill(~ending, -torch.inf)[:, :beam].max(1)
        finished = self.replies[parents.gather(1, which[:, None])[:, 0]]
        torch.where((ended > self.best)[:, None], finished, self.found, out=self.found)
        torch.maximum(self.best, ended, out=self.best)
        totals, going = scores.masked_fill_(ending, -torch.inf).topk(beam)
        parents = parents.gather(1, going)
        self.totals[:], self.hidden[:], self.words[:] = (
            totals,
            hidden[parents],
            words.gather(1, going).flatten(),
        )
        self.replies[:] = self.replies[parents.flatten()].index_copy_(1, self.length, self.words[:, None])
        torch.le(totals[:, 0], self.best, out=self.done)
        self.length += 1


def _lists(found: Tensor) -> Replies:
    return [
        reply[:length] for reply, length in zip(found.tolist(), (found > END).sum(1).tolist(), strict=True)
    ]
