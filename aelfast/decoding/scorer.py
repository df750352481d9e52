"""Scores of the next word for a changing set of unfinished replies."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.models.generator import Generator
from aelfast.ops.linear_cross_entropy import linear_cross_entropy
from aelfast.ops.linear_sample import linear_sample
from aelfast.ops.linear_topk import linear_topk
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import GO


class Tables:
    """The output layers of a generator and, after it, of MMI's language model, for sweeps in `dtype`."""

    def __init__(self, models: list[Generator], dtype: torch.dtype) -> None:
        self.models = models
        self.dtype = dtype
        self.weights = [model.projection.weight.detach().to(dtype) for model in models]
        self.biases = [model.projection.bias.detach() for model in models]

    @cached_property
    def joined(self) -> Tensor:
        """(V, F + F'): both weights side by side, so that one sweep adds their logits."""
        return torch.cat(self.weights, dim=1)

    def precision(self) -> torch.autocast:
        """The context in which an op takes float32 features and biases with these weights."""
        narrow = self.dtype.itemsize == 2
        return torch.autocast(self.biases[0].device.type, self.dtype if narrow else None, enabled=narrow)


class Scorer:
    """log p(word | query, reply so far), less MMI's weighted log p_LM over a reply's first words.

    It starts with a row per query. The search around it runs on the host, so it takes and gives arrays.
    """

    def __init__(self, tables: Tables, queries: Tokens, config: DecodeConfig) -> None:
        self.tables, self.config = tables, config
        self.device = queries.ids.device
        self.length = 0
        self.features: list[Tensor] = []
        self.states = [model.start(queries) for model in self._models()]
        self._step(torch.full_like(queries.lengths, GO))

    @property
    def penalised(self) -> bool:
        """Whether the language model counts for the next word, whose score may then be positive."""
        return self.config.mmi_weight > 0 and self.length < self.config.mmi_words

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

    def of(self, words: np.ndarray) -> np.ndarray:
        """The score (R,) of one of `words` (R,) for each row."""
        targets = self._tensor(words)
        layers = zip(self.features, self.tables.weights, self.tables.biases, strict=False)
        with self.tables.precision():
            losses = [
                linear_cross_entropy(features, weight, targets, linear_bias=bias, reduction="none")
                for features, weight, bias in layers
            ]
        return (
            (self.config.mmi_weight * losses[1] - losses[0] if self.penalised else -losses[0]).cpu().numpy()
        )

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores (R, k) and ids (R, k) of each row's best words, best first."""
        features, weight, bias = self._layer()
        with self.tables.precision():
            best = linear_topk(features, weight, min(k, len(weight)), bias)
        scores, words = (part.cpu().numpy() for part in best)
        if self.penalised:
            # The joined softmax has MMI's scores but for a constant per row, which any one word reveals.
            scores = scores - scores[:, :1] + self.of(words[:, 0])[:, None]
        return scores, words

    def draw(
        self, uniform: np.ndarray, banned: np.ndarray, rows: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities and ids drawn for `rows` from the tempered softmax of the words not `banned`."""
        features, weight, bias = self._layer()
        bias = bias.index_fill(0, self._tensor(banned), -torch.inf)
        numbers, temperature = self._tensor(uniform[rows]), self.config.temperature
        with self.tables.precision():
            log_probs, words = linear_sample(
                features[rows], weight, bias, temperature=temperature, uniform=numbers
            )
        return log_probs.cpu().numpy(), words.cpu().numpy()

    def _models(self) -> list[Generator]:
        return self.tables.models[: 2 if self.penalised else 1]

    def _step(self, ids: Tensor) -> None:
        steps = [model.step(ids, state) for model, state in zip(self._models(), self.states, strict=True)]
        self.features = [features for features, _ in steps]
        self.states = [state for _, state in steps]

    def _layer(self) -> tuple[Tensor, Tensor, Tensor]:
        """Features, weight and bias of a linear layer whose logits are the scores plus a constant per row."""
        biases, scale = self.tables.biases, -self.config.mmi_weight
        if not self.penalised:
            return self.features[0], self.tables.weights[0], biases[0]
        features = torch.cat([self.features[0], scale * self.features[1]], dim=1)
        return features, self.tables.joined, biases[0].add(biases[1], alpha=scale)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
