"""Scores of the next word for a changing set of unfinished replies."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.models.generator import Generator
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

    def joined(self, scale: float) -> FrozenProjection:
        """A layer that adds both models' logits, with the second one's bias times `scale`."""
        first, second = (model.projection.bias.detach() for model in self.models)
        return FrozenProjection(self._side_by_side, first.add(second, alpha=scale))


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

    def add_noise(self, streams: Sequence[np.random.Generator], owners: np.ndarray, shared: bool) -> None:
        """Add this step's noise to the generator's features. The states do not get it.

        Row r draws from `streams[owners[r]]`, and `owners` is sorted. With `shared`, an owner draws once.
        """
        if not self.config.noise_variance:
            return
        features, std = self.features[0], self.config.noise_variance**0.5
        width = features.shape[1]
        noise = [
            np.broadcast_to(stream.normal(0, std, (1 if shared else rows, width)), (rows, width))
            for stream, rows in zip(streams, np.bincount(owners), strict=False)
            if rows
        ]
        self.features[0] = features + torch.from_numpy(np.concatenate(noise)).to(features)

    def of(self, words: np.ndarray) -> np.ndarray:
        """The score (R,) of one of `words` (R,) for each row."""
        targets = self._tensor(words)
        layers = zip(self.features, self.tables.outputs, strict=False)
        losses = [
            output.cross_entropy(features, targets, reduction="none").cpu().numpy()
            for features, output in layers
        ]
        return self.config.mmi_weight * losses[1] - losses[0] if self.penalised else -losses[0]

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores (R, k) and ids (R, k) of each row's best words, best first."""
        features, output = self._layer()
        scores, words = (part.cpu().numpy() for part in output.topk(features, min(k, len(output.weight))))
        if self.penalised:
            # The joined softmax has MMI's scores but for a constant per row, which any one word reveals.
            scores = scores - scores[:, :1] + self.of(words[:, 0])[:, None]
        return scores, words

    def draw(
        self, uniform: np.ndarray, banned: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities and ids, drawn for all rows or for `rows` (R,) by their `uniform` numbers.

        The `banned` words are the same for all (K,), or each row's own (R, K).
        """
        (features, output), config = self._layer(), self.config
        log_probs, words = output.sample(
            features if rows is None else features[self._tensor(rows)],
            temperature=config.temperature,
            banned=banned.tolist() if banned.ndim == 1 else self._tensor(banned),
            top_p=config.top_p,
            uniform=self._tensor(uniform),
        )
        return log_probs.cpu().numpy(), words.cpu().numpy()

    def _models(self) -> list[Generator]:
        return self.tables.models[: 2 if self.penalised else 1]

    def _step(self, ids: Tensor) -> None:
        steps = [model.step(ids, state) for model, state in zip(self._models(), self.states, strict=True)]
        self.features = [features for features, _ in steps]
        self.states = [state for _, state in steps]

    def _layer(self) -> tuple[Tensor, FrozenProjection]:
        """Features, and a layer that makes of them the scores plus a constant per row."""
        if not self.penalised:
            return self.features[0], self.tables.outputs[0]
        scale = -self.config.mmi_weight
        return torch.cat([self.features[0], scale * self.features[1]], dim=1), self.tables.joined(scale)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
