"""The stages that maximise a likelihood under teacher forcing."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from aelfast.models import Generator
from aelfast.models.attention import AttentionSeq2Seq
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Batch, Tokens
from aelfast.text.pairs import PairSet
from aelfast.text.vocabulary import END, PAD, UNK
from aelfast.training.checkpoints import Scores
from aelfast.training.cluster import Losses
from aelfast.training.stages.base import Group, Phase, Stage, Totals


def teacher_forced(
    model: Generator, batch: Batch, totals: Totals, output: FrozenProjection | None = None
) -> Losses:
    """The negative log-likelihood of the real replies, per token."""
    nll = model.loss(batch, output)[0] / totals.reply_tokens
    return {"loss": nll, "nll": nll}


def _as_language_models(generator: Generator, batch: Batch, totals: Totals) -> Tensor:
    """The same for the forward encoder and the decoder alone. A query's first word is not predicted."""
    tokens = totals.query_tokens - totals.pairs + totals.reply_tokens
    return cast(AttentionSeq2Seq, generator).language_model_loss(batch)[0] / tokens


def drop_words(queries: Tokens, share: float) -> Tokens:
    """`queries` less a random `share` of their words. End words, open words and unknown words stay."""
    ids, spellings = queries.ids, queries.spellings
    kept = (ids != PAD) & ((torch.rand(ids.shape, device=ids.device) >= share) | (ids == END) | (ids == UNK))
    if spellings is not None:
        spellings = spellings._replace(columns=kept.cumsum(1)[spellings.rows, spellings.columns] - 1)
    return Tokens(ids.where(kept, PAD).gather(1, (~kept).argsort(dim=1, stable=True)), kept.sum(1), spellings)


class Likelihood(Stage):
    @property
    def model(self) -> Generator:
        return self.generator

    def groups(self) -> dict[str, Group]:
        return {"model": Group(list(self.model.parameters()), self.settings.learning_rate)}

    def phases(self, step: int) -> list[Phase]:
        return [Phase(self.loss, self.pairs)]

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
        return [Phase(self.lm_loss, self.corpus.text, update=False), *super().phases(step)]

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        if share := self.config.mle.query_dropout:
            batch = Batch(drop_words(batch.query, share), batch.reply)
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

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        nll = _as_language_models(self.generator, batch, totals)
        return {"loss": nll, "nll": nll}

    def held_out_loss(self, rows: np.ndarray) -> tuple[Tensor, int]:
        return cast(AttentionSeq2Seq, self.generator).language_model_loss(self.validation.batch(rows))
