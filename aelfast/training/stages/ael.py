"""Xu et al.'s stage 3: the discriminator's gradient reaches the decoder through approximate embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.models.sequences import pad, with_data
from aelfast.nn import Rollout
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END
from aelfast.training.cluster import Losses
from aelfast.training.stages.adversarial import Adversarial, discrimination
from aelfast.training.stages.base import Phase, Totals
from aelfast.training.stages.likelihood import teacher_forced


class Ael(Adversarial):
    """One rollout serves both players. Each one's loss reaches only its own weights, so they can be added."""

    name = "ael"

    def phases(self, step: int) -> list[Phase]:
        both = (step + 1) % self.config.ael.discriminator_every == 0
        return [Phase(partial(self.loss, train_discriminator=both), self.pairs)]

    def loss(self, batch: Batch, totals: Totals, train_discriminator: bool) -> Losses:
        settings, fake = self.config.ael, self.rollout(batch)
        with torch.set_grad_enabled(train_discriminator):
            query, real = self.query_features(batch.query), self.reply_features(batch.reply)
        with frozen(self.discriminator):
            generated = self.discriminator.reply_features(fake.embeddings, fake.lengths)
            if settings.loss == "features":
                per_pair = (real.detach() - generated).float().norm(dim=1)
            else:
                per_pair = F.softplus(-self.discriminator(query.detach(), generated))
        loss = per_pair.sum() / totals.pairs
        logged = {"generator_loss": loss, "length": (fake.lengths - 1).sum() / totals.pairs}
        if settings.mle_weight:
            logged["nll"] = teacher_forced(self.generator, batch, totals)["nll"]
            loss = loss + settings.mle_weight * logged["nll"]
        if settings.length_weight:
            loss = loss + settings.length_weight * self.early_endings(batch, fake).sum() / totals.pairs
        if train_discriminator:
            logged |= self.judge(query, real, fake, totals)
            loss = loss + logged["discriminator_loss"]
        return logged | {"loss": loss}

    def discriminator_loss(self, batch: Batch, totals: Totals) -> Losses:
        query, real = self.query_features(batch.query), self.reply_features(batch.reply)
        return self.judge(query, real, self.rollout(batch), totals)

    def begin(self) -> None:
        settings = self.config.ael
        with self.validation.cluster.autocast():
            self.replier = self.generator.soft_replier(
                noise_std=settings.noise_variance**0.5,
                temperature=settings.temperature,
                straight_through=settings.straight_through,
                stop_at_end=settings.stop_at_end,
            )

    def rollout(self, batch: Batch) -> Rollout:
        most = self.config.model.discriminator_length
        if self.config.ael.stop_at_end:
            return self.replier(batch.query, min(self.config.decoding.max_length + 1, most), None)
        return self.replier(batch.query, min(batch.reply.ids.shape[1], most), batch.reply.lengths)

    def judge(self, query: Tensor, real: Tensor, fake: Rollout, totals: Totals) -> Losses:
        generated = self.discriminator.reply_features(fake.embeddings.detach(), fake.lengths)
        return discrimination(self.discriminator(query, real), self.discriminator(query, generated), totals)

    def early_endings(self, batch: Batch, fake: Rollout) -> Tensor:
        """(B,): the end word's probability where each reply ended, times the share by which it fell short.

        A length is a whole number, so the discriminator can give no gradient for it. This term can.
        """
        generator, words = self.generator, fake.words[:, : int(fake.lengths.max())]
        queries, inputs, _ = generator.look_up(Batch(batch.query, Tokens(words, fake.lengths)))
        features = generator.teacher_force(inputs, generator.encode(queries, batch.query))
        last = pad(with_data(inputs, features))[torch.arange(len(words)), fake.lengths - 1]
        ending = (-generator.cross_entropy(last, torch.full_like(fake.lengths, END), "none")).exp()
        return ending * (1 - fake.lengths / batch.reply.lengths).relu()


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Gradients pass through what is computed inside, but not to `network`'s weights."""
    network.requires_grad_(False)
    try:
        yield
    finally:
        network.requires_grad_(True)
