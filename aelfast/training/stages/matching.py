"""Training the matcher to pick each query's reply among those of its batch (InfoNCE)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.models.matcher import Matcher
from aelfast.text.batches import Batch
from aelfast.text.vocabulary import END, PAD
from aelfast.training.checkpoints import Progress, Scores
from aelfast.training.cluster import Losses
from aelfast.training.stages.base import Group, Phase, Stage, Totals


class Matching(Stage):
    name = "matcher"

    @property
    def matcher(self) -> Matcher:
        assert self.networks.matcher is not None
        return self.networks.matcher

    def groups(self) -> dict[str, Group]:
        return {"matcher": Group(list(self.matcher.parameters()), self.settings.learning_rate)}

    def sparse_tables(self) -> list[Tensor]:
        return [table for table in self.matcher.parameters() if table.is_cpu]

    def phases(self, step: int) -> list[Phase]:
        return [Phase(self.loss, self.pairs, graph="loss")]

    def loss(self, batch: Batch, totals: Totals) -> Losses:
        """Every part of a batch meets the replies of all the parts."""
        device = batch.query.ids.device
        queries = self.matcher.encode_queries(self._drop_words(batch.query.ids))
        sides = (self._drop_words(part.reply.to(device).ids) for part in totals.parts)
        replies = torch.cat([self.matcher.encode_replies(ids) for ids in sides])
        logits = self.config.matcher.scale * queries @ replies.T
        own = torch.arange(totals.offset, totals.offset + len(queries), device=device)
        loss = F.cross_entropy(logits, own, reduction="sum") / totals.pairs
        return {"loss": loss, "accuracy": (logits.argmax(1) == own).sum() / totals.pairs}

    def _drop_words(self, ids: Tensor) -> Tensor:
        if not self.matcher.training:
            return ids
        kept = torch.rand(ids.shape, device=ids.device) >= self.config.matcher.word_dropout
        return ids.where(kept | (ids == END), PAD)

    def validate(self, step: int) -> Scores:
        validation = self.validation

        def losses(rows: np.ndarray) -> Losses:
            batch = validation.pairs.batch(rows)
            return self.loss(batch.to(validation.cluster.device), Totals.of([batch]))

        return validation.means(losses, validation.rows)

    def improves(self, scores: Scores, progress: Progress) -> bool:
        return scores["loss"] < progress.best.get("loss", math.inf)
