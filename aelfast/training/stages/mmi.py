"""Choosing MMI's settings by BLEU on validation pairs, as Li et al. 2016 do."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from aelfast.decoding import Decoder
from aelfast.evaluation import metrics
from aelfast.runs.config import StageConfig
from aelfast.text.scoring import tokenize
from aelfast.training.checkpoints import Progress, Scores
from aelfast.training.stages.base import Group, Phase, Stage

TUNED = ("mmi_weight", "mmi_words", "length_bonus")


class TuneMmi(Stage):
    """Nothing is trained: each step validates one point of the grid."""

    name = "tune_mmi"

    @property
    def settings(self) -> StageConfig:
        return StageConfig(validate_every=1, patience=0)

    @property
    def grid(self) -> list[dict[str, Any]]:
        axes = self.config.tune_mmi
        return [
            dict(zip(TUNED, point, strict=True))
            for point in product(axes.weights, axes.words, axes.length_bonuses)
        ]

    def planned_steps(self) -> int:
        return len(self.grid)

    def groups(self) -> dict[str, Group]:
        return {}

    def begin(self) -> None:
        cluster, models = self.validation.cluster, (self.generator, self.networks.language_model)
        self.decoder = Decoder(*models, cluster.dtype, tolerance=cluster.tolerance)

    def phases(self, step: int) -> list[Phase]:
        return []

    def validate(self, step: int) -> Scores:
        point, validation, language = self.grid[step - 1], self.validation, self.config.text.language
        decoding = replace(self.config.decoding, sample=False, best_of=0, n_best=1, **point)
        replies = tokenize(
            map(self.corpus.codec.decode, validation.replies(self.decoder, decoding)), language
        )
        references = tokenize((reply for _, reply in validation.pairs.texts(validation.reply_rows)), language)
        # A thousand replies hold too few 4-grams that match for BLEU-4 to rank settings.
        bleu = metrics.bleu(replies, references, 2)[1].value
        return {"bleu_2": bleu if math.isfinite(bleu) else 0.0, **point}

    def improves(self, scores: Scores, progress: Progress) -> bool:
        return scores["bleu_2"] > progress.best.get("bleu_2", -1.0)

    def conclude(self, progress: Progress) -> str:
        progress.tuned = self.grid[progress.best_step - 1]
        return super().conclude(progress)
