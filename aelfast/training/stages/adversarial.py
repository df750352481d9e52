"""What the two adversarial stages share: the discriminator's loss, validation, and the guard."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import cast

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from aelfast.decoding import DecodeConfig, Decoder
from aelfast.decoding.rules import to_tokens
from aelfast.models.discriminator import Discriminator
from aelfast.runs.config import AdversarialConfig
from aelfast.text.batches import Batch, Tokens
from aelfast.training import guard
from aelfast.training.checkpoints import Progress, Scores
from aelfast.training.cluster import Losses
from aelfast.training.stages.base import Group, Phase, Stage, Totals, describe


def discrimination(
    real: Tensor, fake: Tensor, totals: Totals, weights: tuple[Tensor, Tensor] | None = None
) -> Losses:
    """-log D(real) - log(1 - D(fake)) from both sides' logits, each counted once or by its `weights`."""
    on_real, on_fake = weights or (1.0, 1.0)
    loss = ((F.softplus(-real) * on_real).sum() + (F.softplus(fake) * on_fake).sum()) / totals.pairs
    right = ((real > 0) * on_real).sum() + ((fake <= 0) * on_fake).sum()
    return {"loss": loss, "discriminator_loss": loss, "discriminator_accuracy": right / (2 * totals.pairs)}


class Adversarial(Stage):
    # The discriminator is to see, and the policy to follow, the replies that users would get.
    dropout = False
    judges_start = True

    @property
    def settings(self) -> AdversarialConfig:
        return cast(AdversarialConfig, super().settings)

    @property
    def discriminator(self) -> Discriminator:
        assert self.networks.discriminator is not None
        return self.networks.discriminator

    @property
    def plain_search(self) -> DecodeConfig:
        """The best reply of the run's own beam. Chance, or MMI, would add diversity that was not learned."""
        return replace(
            self.config.decoding, sample=False, best_of=0, n_best=1, mmi_weight=0.0, noise_variance=0.0
        )

    @abstractmethod
    def judging(self) -> Phase:
        """An update of the discriminator alone, by `discriminator_loss`."""

    @abstractmethod
    def discriminator_loss(self, batch: Batch, totals: Totals) -> Losses:
        """`discrimination` of the real replies from newly generated ones."""

    def begin(self) -> None:
        cluster = self.validation.cluster
        self.decoder = Decoder(self.generator, dtype=cluster.dtype, tolerance=cluster.tolerance)
        self.margins: Scores = {}  # of the latest validation

    def groups(self) -> dict[str, Group]:
        return {
            "generator": Group(list(self.generator.decoder_parameters()), self.settings.learning_rate),
            "discriminator": Group(list(self.discriminator.parameters()), self.settings.discriminator_rate),
        }

    def query_features(self, queries: Tokens) -> Tensor:
        return self.discriminator.query_features(self.generator.embed_queries(queries), queries.lengths)

    def reply_features(self, replies: Tokens) -> Tensor:
        return self.discriminator.reply_features(self.generator.embedding(replies.ids), replies.lengths)

    def search(self, queries: Tokens) -> Tokens:
        found = self.decoder.reply(queries, self.plain_search, np.random.default_rng(0))
        return to_tokens(found).to(queries.ids.device)

    def discriminator_scores(self) -> Scores:
        """Its loss and its accuracy on validation pairs."""

        def judge(rows: np.ndarray) -> Losses:
            batch = self.validation.pairs.batch(rows)
            losses = self.discriminator_loss(batch.to(self.validation.cluster.device), Totals.of([batch]))
            return {name: value for name, value in losses.items() if name != "loss"}

        return self.validation.means(judge, self.validation.reply_rows)

    def chance_note(self, scores: Scores) -> str:
        """A sentence to append if the discriminator's `scores` are within the 95% interval of a coin's."""
        accuracy, verdicts = scores["discriminator_accuracy"], 2 * len(self.validation.reply_rows)
        if accuracy > 0.5 + 0.98 / math.sqrt(verdicts):
            return ""
        return (
            f". The discriminator ended at chance, with an accuracy of {accuracy:.3f}, "
            "so it has nothing to teach the generator"
        )

    def perplexity(self, limit: int | None = None) -> float:
        validation = self.validation
        return validation.perplexity(lambda rows: self.generator.loss(validation.batch(rows)), limit)

    def validate(self, step: int) -> Scores:
        if not math.isfinite(perplexity := self.perplexity()):
            return {"perplexity": perplexity}
        replies = self.validation.reply_scores(self.decoder, self.plain_search)
        self.margins = {name: score.margin for name, score in replies.items()}
        return {"perplexity": perplexity} | {name: score.value for name, score in replies.items()}

    def improves(self, scores: Scores, progress: Progress) -> bool:
        if not math.isfinite(scores["perplexity"]):
            return False
        if not (self.settings.guard and progress.best):
            return True
        return scores["dist_2"] > progress.best["dist_2"] and not self.objection(scores, progress)

    def objection(self, scores: Scores, progress: Progress) -> str:
        if not (self.settings.guard and progress.start and math.isfinite(scores["perplexity"])):
            return ""
        breaches = guard.breaches(scores, progress.start, self.config.guard, self.margins)
        if breaches and scores["dist_2"] > progress.start["dist_2"]:
            progress.refusal = guard.advice(breaches)
        return f"{' and '.join(breach.score for breach in breaches)} did not hold" if breaches else ""

    def collapsed(self, scores: Scores, progress: Progress) -> bool:
        if not math.isfinite(scores["perplexity"]):
            return True
        return self.settings.guard and guard.collapsed(scores, progress.start, self.config.guard)

    @property
    def uses_discriminator(self) -> bool:
        return True

    def conclude(self, progress: Progress) -> str:
        note = self.chance_note(self.discriminator_scores()) if self.uses_discriminator else ""
        return self._kept(progress) + note

    def _kept(self, progress: Progress) -> str:
        if not progress.best_step:
            reason = progress.refusal or (
                f"None was more diverse; try a higher {self.name}.min_steps or {self.name}.learning_rate"
            )
            return (
                "no checkpoint beat the MLE model, so the run keeps the weights that it had: "
                f"{describe(progress.start)}. {reason}"
            )
        changes = (
            f"{name} {progress.start[name]:.4g} -> {value:.4g}" for name, value in progress.best.items()
        )
        return f"kept step {progress.best_step}, with validation {', '.join(changes)}"


class DiscriminatorPretraining(Stage):
    """Xu et al.'s stage 2, on the kind of replies that the adversarial stage after it generates."""

    name = "discriminator"
    dropout = False
    opponent: Adversarial

    def groups(self) -> dict[str, Group]:
        return {
            "discriminator": Group(
                list(self.opponent.discriminator.parameters()), self.settings.learning_rate
            )
        }

    def begin(self) -> None:
        self.opponent.begin()

    def phases(self, step: int) -> list[Phase]:
        return [self.opponent.judging()]

    def validate(self, step: int) -> Scores:
        return self.opponent.discriminator_scores()

    def improves(self, scores: Scores, progress: Progress) -> bool:
        return scores["discriminator_loss"] < progress.best.get("discriminator_loss", math.inf)

    def conclude(self, progress: Progress) -> str:
        return super().conclude(progress) + self.opponent.chance_note(progress.best)
