"""Scores of the next word for a changing set of unfinished replies."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.models.generator import Generator, State
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import GO


class Tables:
    """A generator and, after it, MMI's language model, with their frozen `outputs`."""

    def __init__(self, models: list[Generator], outputs: list[FrozenProjection]) -> None:
        self.models, self.outputs = models, outputs

    @cached_property
    def _side_by_side(self) -> Tensor:
        dtype = self.outputs[0].weight.dtype
        return torch.cat([model.projection.weight.detach().to(dtype) for model in self.models], dim=1)

    def counted(self, mmi_weight: float) -> list[Generator]:
        """The models that count for a word with that weight."""
        return self.models[: 2 if mmi_weight else 1]

    def start(self, queries: Tokens, config: DecodeConfig) -> list[State]:
        """The first state of each model that counts."""
        return [model.start(queries) for model in self.counted(config.mmi_weight_at(0))]

    def weights(self, models: int) -> list[Tensor]:
        """All that a step of the first `models` reads."""
        found: list[Tensor | None] = [self._side_by_side] if models > 1 else []
        for model, output in zip(self.models[:models], self.outputs, strict=False):
            found += [*model.parameters(), output.weight, output.bias]
        return [weight for weight in found if weight is not None]

    def layer(self, features: Sequence[Tensor], mmi_weight: float) -> tuple[Tensor, FrozenProjection]:
        """From each model's `features`: rows, and a layer that gives their scores plus a constant per row."""
        if not mmi_weight:
            return features[0], self.outputs[0]
        first, second = (model.projection.bias.detach() for model in self.models)
        joined = FrozenProjection(self._side_by_side, first.add(second, alpha=-mmi_weight))
        return torch.cat([features[0], -mmi_weight * features[1]], dim=1), joined

    def of(self, features: Sequence[Tensor], words: Tensor, mmi_weight: float) -> Tensor:
        """The score (R,) of one of `words` (R,) for each row."""
        layers = zip(features, self.outputs, strict=False)
        losses = [output.cross_entropy(rows, words, reduction="none") for rows, output in layers]
        return mmi_weight * losses[1] - losses[0] if mmi_weight else -losses[0]

    def top(self, features: Sequence[Tensor], k: int, mmi_weight: float) -> tuple[Tensor, Tensor]:
        """The scores (R, k) and ids (R, k) of each row's best words, best first."""
        rows, output = self.layer(features, mmi_weight)
        scores, words = output.topk(rows, min(k, len(output.weight)))
        if mmi_weight:
            # The joined softmax has MMI's scores but for a constant per row, which any one word reveals.
            scores = scores - scores[:, :1] + self.of(features, words[:, 0], mmi_weight)[:, None]
        return scores, words


class Scorer:
    """log p(word | query, reply so far), less MMI's weighted log p_LM over a reply's first words.

    It starts with a row per query. The search around it runs on the host, so it takes and gives arrays.
    """

    def __init__(self, tables: Tables, queries: Tokens, config: DecodeConfig) -> None:
        self.tables, self.config = tables, config
        self.device = queries.ids.device
        self.length = 0
        self.features: list[Tensor] = []
        self.states = tables.start(queries, config)
        self._step(torch.full_like(queries.lengths, GO))

    @property
    def mmi_weight(self) -> float:
        """The language model's weight for the next word, whose score may then be positive."""
        return self.config.mmi_weight_at(self.length)

    def advance(self, parents: np.ndarray, words: np.ndarray) -> None:
        """Replace the rows by those of `parents` (R,), each followed by one of `words` (R,)."""
        self.length += 1
        rows = self._tensor(parents)
        self.states = [state.select(rows) for state in self.states[: len(self._models())]]
        self._step(self._tensor(words))

    def select(self, rows: np.ndarray) -> None:
        """Keep `rows` (R,), which may repeat."""
        index = self._tensor(rows)
        self.features = [features[index] for features in self.features]
        self.states = [state.select(index) for state in self.states]

    def add_noise(self, noise: Tensor, rows: np.ndarray) -> None:
        """Add these `rows` (R,) of `noise` to the generator's features."""
        self.features[0] = self.features[0] + noise[rows].to(self.features[0])

    def of(self, words: np.ndarray) -> np.ndarray:
        """As `Tables.of`."""
        return self.tables.of(self.features, self._tensor(words), self.mmi_weight).cpu().numpy()

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Tables.top`."""
        scores, words = self.tables.top(self.features, k, self.mmi_weight)
        return scores.cpu().numpy(), words.cpu().numpy()

    def draw(
        self, uniform: np.ndarray, banned: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities and ids, drawn for all rows or for `rows` (R,) by their `uniform` numbers.

        The `banned` words are the same for all (K,), or each row's own (R, K).
        """
        (features, output), config = self.tables.layer(self.features, self.mmi_weight), self.config
        log_probs, words = output.sample(
            features if rows is None else features[self._tensor(rows)],
            temperature=config.temperature,
            banned=banned.tolist() if banned.ndim == 1 else self._tensor(banned),
            top_p=config.top_p,
            uniform=self._tensor(uniform),
        )
        return log_probs.cpu().numpy(), words.cpu().numpy()

    def _models(self) -> list[Generator]:
        return self.tables.counted(self.mmi_weight)

    def _step(self, ids: Tensor) -> None:
        steps = [model.step(ids, state) for model, state in zip(self._models(), self.states, strict=True)]
        self.features = [features for features, _ in steps]
        self.states = [state for _, state in steps]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
