"""Whole training steps: batching, forward, backward, clipping and the optimiser.

The rival is our own trainer with stock PyTorch in the place of each of our ops. So it packs its sequences,
skips finished rows, and has the same discriminator, sparse embedding gradient and fused optimiser.
"""

import copy
import string
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count, islice, product
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast import models
from aelfast.models.generator import State
from aelfast.models.seq2seq import Seq2Seq
from aelfast.nn import Rollout
from aelfast.text.batches import Tokens
from aelfast.text.corpus import prepare
from aelfast.text.readers import ReadOptions
from aelfast.text.vocabulary import END, GO
from aelfast.training.cluster import Cluster
from aelfast.training.recipe import resolve
from aelfast.training.stages import build_stages
from aelfast.training.steps import Stepper
from aelfast.training.validation import Validation
from benchmarks import inputs, stock
from benchmarks.harness import Contest, Work
from benchmarks.inputs import Shape

SHAPE = Shape(64)


class StockSeq2Seq(Seq2Seq):
    stock_loss: Callable[..., Tensor]
    embed: Callable[..., Tensor]

    @classmethod
    def adopt(cls, model: Seq2Seq, loss: Callable[..., Tensor], embed: Callable[..., Tensor]) -> None:
        model.__class__, model.encoder.__class__ = cls, nn.GRU
        # Kept out of the module's registers: the layer runs the cell's own weights.
        layer = nn.GRU(model.cell.input_size, model.cell.hidden_size)
        for name, parameter in model.cell.named_parameters():
            setattr(layer, f"{name}_l0", parameter)
        vars(model).update(layer=layer, stock_loss=loss, embed=embed, frozen={})

    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        return self.layer(inputs, state.hidden[None].to(inputs.data.dtype))[0].data

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        hidden = self.cell(inputs, state.hidden)
        return hidden, State(hidden)

    def cross_entropy(self, features: Tensor, targets: Tensor, reduction: str) -> Tensor:
        weight, bias = (self._cast(table) for table in self.projection.parameters())
        features = self.dropout(features).to(weight.dtype)
        with torch.autocast(features.device.type, enabled=False):
            return self.stock_loss(features, weight, bias, targets).float() * len(targets)

    def soft_replier(self, **settings: Any) -> Callable[..., Rollout]:
        return partial(self.soft_reply, **settings)

    def soft_reply(
        self, queries: Tokens, steps: int, lengths: Tensor | None = None, **settings: Any
    ) -> Rollout:
        weight, bias, table = (
            self._cast(table) for table in (*self.projection.parameters(), self.embedding.weight)
        )
        lengths = torch.full_like(queries.lengths, steps) if lengths is None else lengths.clamp(max=steps)
        rows, state = torch.arange(len(lengths), device=lengths.device), self.start(queries).hidden
        fed, words, outputs = table[GO].expand(len(rows), -1), lengths.new_zeros(len(rows), steps), []
        for step in range(steps):
            going = lengths[rows] > step
            rows, fed, state = rows[going], fed[going], state[going]
            if not len(rows):
                break
            state = self.cell(fed, state)
            noisy = (state + settings["noise_std"] * torch.randn_like(state)).to(weight.dtype)
            with torch.autocast(noisy.device.type, enabled=False):
                if settings["straight_through"]:
                    fed, top = self.embed(noisy, weight, table, bias, with_top=True)
                    fed, words[rows, step] = table[top] + (fed - fed.detach()), top
                    lengths[rows[top == END]] = step + 1
                else:
                    fed = self.embed(noisy, weight, table, bias)
            outputs.append(fed.new_zeros(len(lengths), fed.shape[1]).index_copy(0, rows, fed))
        return Rollout(torch.stack(outputs, 1), words, lengths)

    def _cast(self, table: Tensor) -> Tensor:
        """In autocast's dtype. A frozen table is cast once."""
        device = table.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
        if not table.requires_grad and table not in self.frozen:
            self.frozen[table] = table.to(dtype)
        return table.to(dtype) if table.requires_grad else self.frozen[table]


def _stock_topk(hidden: Tensor, weight: Tensor, k: int, bias: Tensor) -> Any:
    with torch.autocast(hidden.device.type, enabled=False):
        return stock.topk_in_chunks(8192, hidden.to(weight.dtype), weight, bias.to(weight.dtype), k)


@pytest.fixture(scope="module")
def corpus_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Zipfian words in sentences of real lengths. Each word of the vocabulary also occurs once more."""
    torch.manual_seed(0)
    words = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), SHAPE.words)]
    sizes = inputs.lengths(160_000, 30)
    ids = torch.cat([torch.arange(SHAPE.words), inputs.word_ids(SHAPE.words, int(sizes.sum()) - SHAPE.words)])
    sentences = [
        " ".join(words[i] for i in some.tolist())
        for some in ids[torch.randperm(len(ids))].split(sizes.tolist())
    ]
    path = tmp_path_factory.mktemp("steps") / "pairs.tsv"
    path.write_text(
        "".join(f"{query}\t{reply}\n" for query, reply in zip(sentences[::2], sentences[1::2], strict=True))
    )
    return path


@pytest.mark.parametrize(
    ("recipe", "stage", "target", "gpu_target"),
    [
        pytest.param("seq2seq", "mle", 2, 2, id="MLE, 128 pairs"),
        pytest.param("gan-ael-paper", "ael", 4, 3, id="gan-ael-paper, 64 pairs"),
        pytest.param("gan-ael", "ael", 3, 2.5, id="gan-ael, 64 pairs"),
    ],
)
def test_step(
    contest: Contest, corpus_file: Path, recipe: str, stage: str, target: float, gpu_target: float
) -> None:
    settings = {"text.min_count": 1, "machine.device": "cpu" if contest.device.type == "cpu" else "auto"}
    config, data = resolve(recipe, settings), [str(corpus_file)]
    corpus = prepare(data, data, [], config.text, ReadOptions(), 0)
    start = models.build(config.model, corpus.codec)
    start.initialise(torch.as_tensor(corpus.train.reply_counts()), corpus.codec)
    # As trained weights do, these spread the logits, and end a greedy reply after some ten words.
    start.generator.projection.weight.data.normal_(0, 3 / SHAPE.hidden**0.5)
    start.generator.projection.weight.data[END] = 0
    start.generator.projection.bias.data[END] = -3.3

    # Every side repeats one batch and its noise, at a rate too small to change the work.
    rows = corpus.train.indices(0, getattr(config, stage).batch_size, 0)
    corpus.train.indices = lambda *_: rows

    def work(dtype: torch.dtype, *stock_ops: Callable[..., Tensor]) -> Work:
        networks, cluster, steps = copy.deepcopy(start).to(contest.device), Cluster(config.machine), count()
        cluster.dtype = dtype
        if stock_ops:
            StockSeq2Seq.adopt(networks.generator, *stock_ops)
        stages = build_stages(config, networks, corpus, Validation(corpus.valid, config.training, cluster))
        stepper = Stepper(stages[config.stages.index(stage)], cluster)
        cluster.seed = lambda *_: torch.manual_seed(0)

        def step() -> None:
            with (
                mock.patch("aelfast.decoding.scorer.linear_topk", _stock_topk) if stock_ops else nullcontext()
            ):
                assert stepper.step(next(steps), 1e-6).finite

        return step

    losses, embedders = stock.losses(1024, SHAPE.words), stock.embedders(SHAPE.words)
    names = (
        ["compiled", "8192-word chunks"]
        if stage == "mle"
        else ["eager", "8192-word chunks", "32768-word chunks"]
    )
    contest(
        work(contest.dtype),
        {
            name: work(contest.dtype, losses["compiled" if name == "eager" else name], embedders[name])
            for name in names
        },
        plain=work(torch.float32, stock.loss, stock.embed),
        target=target,
        gpu_target=gpu_target,
    )
