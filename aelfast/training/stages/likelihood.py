"""The stages that maximise a likelihood under teacher forcing."""

from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from aelfast.models import Generator
from aelfast.models.attention import AttentionSeq2Seq
from aelfast.nn.projection import FrozenProjection
from aelfast.nn.sampled_loss import SAMPLES, Candidates, Sampler
from aelfast.text.batches import Batch, Tokens
from aelfast.text.pairs import PairSet
from aelfast.text.vocabulary import END, PAD, UNK
from aelfast.training.checkpoints import Scores
from aelfast.training.cluster import Losses
from aelfast.training.stages.base import Group, Loss, Phase, Stage, Totals

# With fewer words or fewer weights in the output layer, the full softmax is as quick.
FEWEST_SAMPLED_WORDS, FEWEST_SAMPLED_WEIGHTS = 4096, 500_000


def teacher_forced(
    model: Generator, batch: Batch, totals: Totals, output: FrozenProjection | None = None
) -> Losses:
    """The negative log-likelihood of the real replies, per token."""
    return _likelihood(model.loss(batch, output, totals.candidates)[0] / totals.reply_tokens, totals)


def _likelihood(nll: Tensor, totals: Totals) -> Losses:
    """A sampled softmax only estimates the loss, so no perplexity is logged from it."""
    return {"loss": nll} if totals.candidates else {"loss": nll, "nll": nll}


def _as_language_models(generator: Generator, batch: Batch, totals: Totals) -> Tensor:
    """The same for the forward encoder and the decoder alone. A query's first word is not predicted."""
    tokens = totals.query_tokens - totals.pairs + totals.reply_tokens
    return cast(AttentionSeq2Seq, generator).language_model_loss(batch, totals.candidates)[0] / tokens


def drop_words(queries: Tokens, share: float) -> Tokens:
    """`queries` less a random `share` of their words. End words, open words and unknown words stay."""
    ids, spellings = queries.ids, queries.spellings
    kept = (ids != PAD) & ((torch.rand(ids.shape, device=ids.device) >= share) | (ids == END) | (ids == UNK))
    order = (~kept).argsort(dim=1, stable=True)
    if spellings is not None:
        spellings = spellings._replace(columns=order.argsort(dim=1)[spellings.rows, spellings.columns])
    return Tokens(ids.where(kept, PAD).gather(1, order), kept.sum(1), spellings, places=queries.places)


class Likelihood(Stage):
    @property
    def model(self) -> Generator:
        return self.generator

    def groups(self) -> dict[str, Group]:
        return {"model": Group(list(self.model.parameters()), self.settings.learning_rate)}

    def prefers_sampling(self, device: torch.device) -> bool:
        if self.config.training.softmax != "auto":
            return self.config.training.softmax == "sampled"
        weight = self.model.projection.weight
        large = len(weight) >= FEWEST_SAMPLED_WORDS and weight.numel() >= FEWEST_SAMPLED_WEIGHTS
        return large and device.type == "cpu"

    def sparse_tables(self) -> list[Tensor]:
        return self.model.tables() if self.sampled else []

    def begin(self) -> None:
        if self.sampled:
            # The bias knows the words that earlier data made likely, which this data may lack.
            counts = torch.as_tensor(self.pairs.reply_counts())
            self.frequencies = counts / counts.sum() + self.model.projection.bias.detach().cpu().softmax(0)

    def memory(self) -> dict[str, Tensor]:
        return {"frequencies": self.frequencies} if self.sampled else {}

    @cached_property
    def sampler(self) -> Sampler:
        """Made at the first step, after a checkpoint has restored the frequencies."""
        return Sampler(self.frequencies)

    def phase(self, loss: Loss, pairs: PairSet, *, update: bool = True, queries: bool = False) -> Phase:
        """With `queries`, the loss predicts their words too."""
        if self.sampled:
            return Phase(loss, pairs, update, partial(self._draw, queries))
        return Phase(loss, pairs, update, graph=loss.__name__)

    def _draw(self, queries: bool, parts: list[Batch], generator: torch.Generator) -> Candidates:
        sides = [part.reply for part in parts] + [part.query for part in parts if queries]
        return self.sampler.draw(torch.cat([side.ids.flatten() for side in sides]), generator)

    def phases(self, step: int) -> list[Phase]:
        return [self.phase(self.loss, self.pairs)]

    def validates_at(self, step: int, total: int) -> bool:
        """An exact validation can cost as much as hundreds of sampled steps. It gets 5% of the work."""
        if not self.sampled or self.settings.validate_every:
            return super().validates_at(step, total)
        gap, epoch = 20 * self._validation_steps, self.pairs.steps_per_epoch(self.settings.batch_size)
        if (
            step > epoch
        ):  # Once the pairs repeat, the model may overfit, and its best point must not be missed.
            gap = min(gap, epoch // 4)
        gap = max(gap, total // 20, 50)
        return step % gap == 0 and total - step >= gap // 2

    @cached_property
    def _validation_steps(self) -> int:
        """A validation's multiplications, in training steps. A backward pass has twice the forward one's."""
        words, width = self.model.projection.weight.shape
        others = sum(p.numel() for p in self.model.parameters()) - sum(p.numel() for p in self.model.tables())
        step = 3 * self.settings.batch_size * (others + min(SAMPLES, words) * width)
        return len(self.validation.rows) * (others + words * width) // step

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        return teacher_forced(self.model, batch, totals)

    def validate(self, step: int) -> Scores:
        return {"perplexity": self.validation.perplexity(self.held_out_loss)}

    def held_out_loss(self, rows: np.ndarray) -> tuple[Tensor, int]:
        return self.model.loss(self.validation.batch(rows))


class Mle(Likelihood):
    """Replies from queries: Xu et al.'s stage 1 and Kim et al.'s step 2."""

    name = "mle"

    def phases(self, step: int) -> list[Phase]:
        if not self.config.mle.lm_weight:
            return super().phases(step)
        assert self.corpus.text is not None
        return [self.phase(self.lm_loss, self.corpus.text, update=False, queries=True), *super().phases(step)]

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        if share := self.config.mle.query_dropout:
            query = batch.query.on_host() if batch.query.places is None else batch.query
            batch = Batch(drop_words(query, share).to(batch.query.ids.device), batch.reply)
        return super().loss(batch, totals)

    def lm_loss(self, batch: Batch, totals: Totals) -> Losses:
        nll = _as_language_models(self.generator, batch, totals)
        return {"loss": self.config.mle.lm_weight * nll, "lm_nll": nll}


class ReplyLanguageModel(Likelihood):
    """The model of replies alone that MMI subtracts."""

    name = "language_model"

    @property
    def model(self) -> Generator:
        assert self.networks.language_model is not None
        return self.networks.language_model


class OnText(Likelihood):
    @property
    def pairs(self) -> PairSet:
        assert self.corpus.text is not None
        return self.corpus.text


class Mimic(OnText):
    """Kim et al.'s step 1: each sentence of --text is both input and target."""

    name = "mimic"

    def held_out_loss(self, rows: np.ndarray) -> tuple[Tensor, int]:
        sentences = [reply for _, reply in self.validation.pairs.texts(rows)]
        codec = self.corpus.codec
        batch = Batch(codec.encode_queries(sentences), codec.encode_replies(sentences))
        return self.model.loss(batch.to(self.validation.cluster.device))


class LanguageModelPretraining(OnText):
    """Ramachandran et al. 2016. The language models are the generator's own parts, so nothing is copied."""

    name = "lm_pretraining"

    def phases(self, step: int) -> list[Phase]:
        return [self.phase(self.loss, self.pairs, queries=True)]

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        return _likelihood(_as_language_models(self.generator, batch, totals), totals)

    def held_out_loss(self, rows: np.ndarray) -> tuple[Tensor, int]:
        return cast(AttentionSeq2Seq, self.generator).language_model_loss(self.validation.batch(rows))
