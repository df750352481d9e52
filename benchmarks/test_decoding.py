"""Beam search against a batched beam in stock PyTorch that skips the same rows."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from aelfast.decoding import DecodeConfig, Decoder
from aelfast.models import ModelConfig
from aelfast.models.seq2seq import Seq2Seq
from aelfast.models.sequences import pack, within
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO, PAD
from benchmarks import stock
from benchmarks.harness import Contest, Tally
from benchmarks.inputs import Shape, lengths, tables, word_ids

# Random weights would end every reply at once. With this floor they run to the length of real ones.
CONFIG = DecodeConfig(beam=5, min_length=8)


def generator(shape: Shape, device: torch.device) -> Seq2Seq:
    model = Seq2Seq(ModelConfig(embedding_size=shape.width, hidden_size=shape.hidden), shape.words)
    _, weight, embedding, bias = tables(shape, torch.device("cpu"), torch.float32)
    # The states have a third of the spread that the tables are made for. The special ids come last in rank.
    model.projection.weight.data, model.projection.bias.data = 3 * weight, bias.roll(END)
    model.embedding.weight.data = embedding
    model.projection.weight.data[END], model.projection.bias.data[END] = 0, 7
    # Half of the state changes slowly, so that a reply depends on its whole query.
    slow = slice(shape.hidden, 3 * shape.hidden // 2)
    model.encoder.get_parameter("weight_ih_l0").data *= 4
    model.encoder.get_parameter("bias_ih_l0").data[slow], model.cell.bias_ih.data[slow] = 2, 5
    model.embedding.weight.data[END] = 0
    return model.to(device).eval().requires_grad_(False)


def random_queries(shape: Shape, device: torch.device) -> Tokens:
    sizes = lengths(shape.rows, 50)
    ids = word_ids(shape.words - END - 1, shape.rows, int(sizes.max())) + END + 1
    ids[torch.arange(shape.rows), sizes - 1] = END
    return Tokens(ids * within(sizes, ids.shape[1]), sizes).to(device)


class StockBeam:
    """The best reply to each query. Only the rows that can still win are stepped and scored."""

    def __init__(self, model: Seq2Seq, dtype: torch.dtype, recurrent_dtype: torch.dtype) -> None:
        sizes = model.cell.input_size, model.cell.hidden_size
        self.encoder, self.cell = nn.GRU(*sizes), nn.GRUCell(*sizes)
        for ours, theirs in ((model.encoder, self.encoder), (model.cell, self.cell)):
            theirs.to(model.projection.bias.device, recurrent_dtype).load_state_dict(ours.state_dict())
        self.embedding = model.embedding.weight.to(recurrent_dtype)
        self.weight, self.bias = model.projection.weight.to(dtype), model.projection.bias.to(dtype)

    @torch.inference_mode()
    def __call__(self, queries: Tokens, topk: Callable[..., Tensor]) -> list[list[int]]:
        count, beam, k = len(queries.ids), CONFIG.beam, CONFIG.beam + END + 1
        hidden = self.encoder(pack(self.embedding[queries.ids], queries.on_host().lengths))[1][0]
        owners = torch.arange(count, device=hidden.device)
        slots, words = torch.zeros_like(owners), torch.full_like(owners, GO)
        totals, replies = torch.zeros(count, device=hidden.device), owners.new_zeros(count, 0)
        best, found = totals - torch.inf, owners.new_full((count, CONFIG.max_length), PAD)
        for length in range(CONFIG.max_length):
            hidden = self.cell(self.embedding[words], hidden)
            scores, ids = topk(hidden.to(self.weight.dtype), self.weight, self.bias, k)
            scores = (totals[:, None] + scores).masked_fill_(
                ids < END + (length < CONFIG.min_length), -torch.inf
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
        return [[word for word in reply if word != PAD] for reply in found.tolist()]


def log_likelihoods(model: Seq2Seq, queries: Tokens, replies: list[list[int]]) -> Tensor:
    rows = [torch.tensor([*reply, END]) for reply in replies]
    tokens = Tokens(
        nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
    )
    return model.score(Batch(queries, tokens.to(queries.ids.device))).log_probs.sum(1)


def search(decoder: Decoder, queries: Tokens) -> list[list[int]]:
    return [reply.ids for reply in decoder.reply(queries, CONFIG, np.random.default_rng(0))]


def test_beams_agree(device: torch.device, dtype: torch.dtype) -> None:
    """In float32 the replies are the same. In 16 bits, near-ties cost ours no more than they cost stock."""
    torch.manual_seed(0)
    model, queries = generator(Shape(32), device), random_queries(Shape(32), device)
    exact = StockBeam(model, torch.float32, torch.float32)(queries, stock.topk)

    def agreement(replies: list[list[int]]) -> int:
        return sum(reply == expected for reply, expected in zip(replies, exact, strict=True))

    assert len(set(map(tuple, exact))) > 24
    assert agreement(search(Decoder(model), queries)) >= 31
    ours = search(Decoder(model, dtype=dtype), queries)
    theirs = StockBeam(model, dtype, torch.float32)(queries, stock.topk)
    assert agreement(ours) >= agreement(theirs) - 1
    shortfall = log_likelihoods(model, queries, exact) - log_likelihoods(model, queries, ours)
    assert shortfall.mean() < 0.05


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        pytest.param(*row, id=str(row[0]))
        for row in (
            (Shape(64), 2.5),
            (Shape(1), 2),
            (Shape(13, 20_011, 131, 77), 0.95),
            (Shape(1, 3001), 0.95),
        )
    ],
)
def test_beam_5(contest: Contest, shape: Shape, target: float) -> None:
    """A row is a query; one row is a turn in `chat`."""
    model, queries = generator(shape, contest.device), random_queries(shape, contest.device)
    beams = {dtype: StockBeam(model, contest.dtype, dtype) for dtype in {torch.float32, contest.dtype}}
    # The number of rows changes from step to step.
    topks = stock.topks(shape.words) | {"compiled": torch.compile(stock.topk, dynamic=True)}
    tally = Tally()
    beams[torch.float32](queries, tally.counting(stock.topk))
    contest(
        partial(search, Decoder(model, dtype=contest.dtype), queries),
        {
            f"{name}, {str(dtype).removeprefix('torch.')} GRU": partial(beam, queries, topk)
            for dtype, beam in beams.items()
            for name, topk in topks.items()
        },
        plain=partial(StockBeam(model, torch.float32, torch.float32), queries, stock.topk),
        target=target,
        gpu_target=3 if target == 2.5 else None,
        **vars(tally),
    )
