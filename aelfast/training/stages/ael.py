"""Xu et al.'s stage 3: the discriminator's gradient reaches the decoder through approximate embeddings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.decoding.rollouts import ended_by, sample_replies
from aelfast.nn import Rollout
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END
from aelfast.training import steering
from aelfast.training.cluster import Losses
from aelfast.training.relevance import Relevance
from aelfast.training.stages.adversarial import Adversarial, discrimination
from aelfast.training.stages.base import Phase, Totals
from aelfast.training.stages.likelihood import teacher_forced
from aelfast.training.usage import Usage


class Ael(Adversarial):
    """One rollout serves both players. Each one's loss reaches only its own weights, so they can be added."""

    name = "ael"

    @property
    def uses_discriminator(self) -> bool:
        return bool(self.config.ael.adversarial_weight)

    def judging(self) -> Phase:
        return Phase(self.discriminator_loss, self.pairs, graph=self._graph("judging"))

    def phases(self, step: int) -> list[Phase]:
        settings = self.config.ael
        if settings.steering and step % steering.EVERY == 0:
            self.steer(first=not step)
        both = (step + 1) % settings.discriminator_every == 0
        loss, search = (
            partial(self.loss, train_discriminator=both),
            self.search if settings.search_weight else None,
        )
        return [Phase(loss, self.pairs, graph=self._graph("both" if both else "generator"), search=search)]

    def _graph(self, name: str) -> str | None:
        """With attention, a rollout drops its finished rows, which makes it wait for the device."""
        return name if self.config.model.architecture == "gru" else None

    def steer(self, first: bool) -> None:
        if math.isfinite(perplexity := self.perplexity(steering.PAIRS)):
            replies = self.validation.replies(self.decoder, self.plain_search, steering.PAIRS)
            self.steering.record(perplexity, sum(map(len, replies)) / len(replies), first=first)

    def loss(self, batch: Batch, totals: Totals, train_discriminator: bool) -> Losses:
        settings = self.config.ael
        logged = self.contest(batch, totals, train_discriminator) if self.uses_discriminator else {}
        loss = settings.adversarial_weight * logged.get("generator_loss", batch.query.ids.new_zeros(()))
        if self.relevance:
            logged["cosine"] = self.cosine(self.relevance, batch, totals)
            loss = loss - settings.matcher_weight * logged["cosine"]
        if settings.search_weight:
            loss = loss + settings.mle_weight * settings.search_weight * self.dullness(batch, totals)
        if settings.steering:
            pressure = self.steering.pressure
            loss, logged["pressure"] = pressure * loss, pressure * (len(batch.query.ids) / totals.pairs)
        if settings.mle_weight:
            logged["nll"] = teacher_forced(self.generator, batch, totals, self.decoder.output)["nll"]
            loss = loss + settings.mle_weight * logged["nll"]
        return logged | {"loss": loss + logged.get("discriminator_loss", 0)}

    def contest(self, batch: Batch, totals: Totals, train_discriminator: bool) -> Losses:
        """The generator's loss through the approximate embeddings and, if it is to step, its judge's."""
        fake = self.rollout(batch, totals)
        with torch.set_grad_enabled(train_discriminator):
            query, real = self.query_features(batch.query), self.reply_features(batch.reply)
        with frozen(self.discriminator):
            generated = self.discriminator.reply_features(fake.embeddings, fake.lengths)
            if self.config.ael.loss == "features":
                per_pair = (real.detach() - generated).float().norm(dim=1)
            else:
                per_pair = F.softplus(-self.discriminator(query.detach(), generated))
        sums = {"generator_loss": per_pair.sum(), "length": (fake.lengths - 1).sum()}
        logged = {name: total / totals.pairs for name, total in sums.items()}
        return logged | (self.judge(query, real, fake, totals) if train_discriminator else {})

    def cosine(self, relevance: Relevance, batch: Batch, totals: Totals) -> Tensor:
        """The matcher's mean cosine for sampled replies."""
        steps, cut = self.longest(self.config.decoding.max_length, batch.reply, totals)
        sampled = sample_replies(self.generator, self.decoder.output, batch.query, steps)
        sampled = sampled if cut is None else ended_by(sampled.ids, cut)
        words = relevance.shortlist(totals.parts)
        return relevance.cosines(Batch(batch.query, sampled), words).sum() / totals.pairs

    def discriminator_loss(self, batch: Batch, totals: Totals) -> Losses:
        query, real = self.query_features(batch.query), self.reply_features(batch.reply)
        return self.judge(query, real, self.rollout(batch, totals), totals)

    def begin(self) -> None:
        super().begin()
        self.usage = Usage(self.validation.cluster)
        self.steering = steering.Steering(self.config.guard, self.validation.cluster.device)
        settings, stages, matcher = self.config.ael, self.config.stages, self.networks.matcher
        self.relevance = None
        if matcher and settings.matcher_weight and "matcher" in stages[: stages.index(self.name)]:
            self.relevance = Relevance(self.generator, matcher)
        with self.validation.cluster.autocast():
            self.replier = self.generator.soft_replier(
                self.decoder.output,
                noise_std=settings.noise_variance**0.5,
                temperature=settings.temperature,
                straight_through=settings.straight_through,
                stop_at_end=settings.stop_at_end,
            )

    def end_step(self) -> None:
        if self.config.ael.search_weight:
            self.usage.end_step()

    def memory(self) -> dict[str, Tensor]:
        return {"usage": self.usage.counts, "steering": self.steering.measured}

    def rollout(self, batch: Batch, totals: Totals) -> Rollout:
        most, cut = self.longest(self.config.model.discriminator_length, batch.reply, totals)
        if self.config.ael.stop_at_end:
            return self.replier(batch.query, min(self.config.decoding.max_length + 1, most), cut)
        lengths = batch.reply.lengths if cut is None else batch.reply.lengths.minimum(cut)
        return self.replier(batch.query, min(batch.reply.ids.shape[1], most), lengths)

    def longest(self, limit: int, real: Tokens, totals: Totals) -> tuple[int, Tensor | None]:
        """A generated reply's most steps. If the `real` ones keep their padding, a bound and a cut (B,)."""
        ratio = self.config.ael.longest_rollout
        if not ratio:
            return limit, None
        room = int(totals.reply_tokens) if real.places is None else len(real.places)
        steps = min(limit, math.ceil(ratio * room / totals.pairs))
        if real.places is None:
            return steps, None
        cut = -(-ratio * real.lengths.sum().double() // totals.pairs)
        return steps, cut.long().clamp(max=steps).repeat(len(real.lengths))

    def judge(self, query: Tensor, real: Tensor, fake: Rollout, totals: Totals) -> Losses:
        generated = self.discriminator.reply_features(fake.embeddings.detach(), fake.lengths)
        return discrimination(self.discriminator(query, real), self.discriminator(query, generated), totals)

    def dullness(self, batch: Batch, totals: Totals) -> Tensor:
        """The log-probability of the beam's words, each as far as the beam keeps using it, per real token.

        The discriminator sees greedy rollouts only. A beam finds the short, safe replies that they pass by.
        """
        found, half = totals.searched or self.search(batch.query), self.config.ael.search_count
        log_probs = self.generator.score(Batch(batch.query, found), self.decoder.output).log_probs
        if not half:
            return log_probs.sum() / totals.reply_tokens
        counts = self.usage.of(found)
        if not totals.spare:
            self.usage.add(found)
        # Training against the end word can draw replies out into loops, so it is only for short ones.
        early = self.steering.shortfall * (found.lengths[:, None] - 1 < self.steering.first_length)
        weights = torch.where(found.ids == END, early, counts / (counts + half))
        return (log_probs * weights).sum() / totals.reply_tokens


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Gradients pass through what is computed inside, but not to `network`'s weights."""
    network.requires_grad_(False)
    try:
        yield
    finally:
        network.requires_grad_(True)
