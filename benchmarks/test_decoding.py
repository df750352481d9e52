"""Decoding against batched searches in stock PyTorch."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from aelfast.decoding import DecodeConfig, Decoder
from aelfast.doctor.timing import Work
from aelfast.models import ModelConfig
from aelfast.models.seq2seq import Seq2Seq
from aelfast.models.sequences import within
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END
from benchmarks import stock
from benchmarks.harness import Contest, Tally
from benchmarks.inputs import Shape, lengths, tables, word_ids
from benchmarks.stock_decoding import Graphed, Replies, Stock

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


def log_likelihoods(model: Seq2Seq, queries: Tokens, replies: list[list[int]]) -> Tensor:
    rows = [torch.tensor([*reply, END]) for reply in replies]
    tokens = Tokens(
        nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
    )
    return model.score(Batch(queries, tokens.to(queries.ids.device))).log_probs.sum(1)


def search(decoder: Decoder, queries: Tokens, config: DecodeConfig = CONFIG) -> Replies:
    return [reply.ids for reply in decoder.reply(queries, config, np.random.default_rng(0))]


def race(contest: Contest, shape: Shape, config: DecodeConfig, **targets: Any) -> None:
    """A row is a query; one row is a turn in `chat`."""
    model, queries = generator(shape, contest.device), random_queries(shape, contest.device)
    on_gpu, single = contest.device.type == "cuda", config.sample or config.beam == 1
    # The number of rows changes from step to step. On a GPU the other forms only add to the host's work.
    topks = {"eager": stock.topk}
    if not (on_gpu or single):
        topks = stock.topks(shape.words) | {"compiled": torch.compile(stock.topk, dynamic=True)}
    rivals: dict[str, Work] = {}
    for dtype in {torch.float32, contest.dtype}:
        rival, gru = Stock(model, config, contest.dtype, dtype), f"{str(dtype).removeprefix('torch.')} GRU"
        for name, topk in topks.items():
            rivals[f"{name}, {gru}"] = (
                partial(rival.single, queries) if single else partial(rival.beam, queries, topk)
            )
        if on_gpu:
            rivals[f"steps as CUDA graphs, {gru}"] = partial(Graphed(rival, shape.rows), queries)
    plain, tally = Stock(model, config, torch.float32, torch.float32), Tally()
    if not single:
        Stock(model, config, contest.dtype, torch.float32).beam(queries, tally.counting(stock.topk))
    contest(
        partial(search, Decoder(model, dtype=contest.dtype), queries, config),
        rivals,
        plain=partial(plain.single if single else plain.beam, queries),
        budget=0.5 if on_gpu else 4.0,
        **targets,
        **vars(tally),
    )


def test_beams_agree(device: torch.device, dtype: torch.dtype) -> None:
    """In float32 the replies are the same. In 16 bits, near-ties cost ours no more than they cost stock."""
    torch.manual_seed(0)
    model, queries = generator(Shape(32), device), random_queries(Shape(32), device)
    exact = Stock(model, CONFIG, torch.float32, torch.float32).beam(queries)

    def agreement(replies: list[list[int]]) -> int:
        return sum(reply == expected for reply, expected in zip(replies, exact, strict=True))

    assert len(set(map(tuple, exact))) > 24
    assert agreement(search(Decoder(model), queries)) >= 31
    if device.type == "cuda":
        assert agreement(Graphed(Stock(model, CONFIG, torch.float32, torch.float32), 32)(queries)) >= 31
    ours = search(Decoder(model, dtype=dtype), queries)
    theirs = Stock(model, CONFIG, dtype, torch.float32).beam(queries)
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
    race(contest, shape, CONFIG, target=target, gpu_target=3 if target == 2.5 else 0.95)


@pytest.mark.parametrize("shape", [Shape(64), Shape(1)], ids=str)
def test_greedy_replies(contest: Contest, shape: Shape) -> None:
    race(contest, shape, replace(CONFIG, beam=1), target=0.95)


@pytest.mark.parametrize("shape", [Shape(64), Shape(1)], ids=str)
def test_sampled_replies(contest: Contest, shape: Shape) -> None:
    """All are 16 words long, since the two sides' draws differ."""
    race(contest, shape, replace(CONFIG, sample=True, min_length=16, max_length=16), target=0.95)
