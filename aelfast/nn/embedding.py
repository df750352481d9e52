"""The approximate embedding layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from aelfast.nn import layers
from aelfast.ops import _checks
from aelfast.ops.approximate_embedding import approximate_embedding


def check_tables(projection: nn.Linear, embedding: nn.Embedding, noise_std: float) -> tuple[int, int, int]:
    """Gives V, H and D."""
    scored, hidden = layers.projection_shape(projection)
    words, width = layers.embedding_shape(embedding)
    if scored != words:
        raise _checks.ArgumentError(f"projection scores {scored} words, but embedding has {words}")
    if not 0 <= noise_std < math.inf:
        raise _checks.ArgumentError(f"noise_std must be finite and not negative, not {noise_std}")
    return words, hidden, width


def expected_embedding(logits: Tensor, table: Tensor, temperature: float) -> Tensor:
    """softmax(logits / temperature) @ table, in the wide dtype of `logits`."""
    with torch.autocast(logits.device.type, enabled=False):
        return (logits * _checks.inverse(temperature)).softmax(-1) @ table.to(logits.dtype)


def training_noise(module: Any, shape: tuple[int, ...], like: Tensor) -> Tensor | None:
    """Fresh noise of `module.noise_std` from torch's generator in training mode, else None."""
    if not (module.training and module.noise_std):
        return None
    return torch.randn(shape, dtype=like.dtype, device=like.device) * module.noise_std


class ApproximateEmbedding(nn.Module):
    """Maps hidden states (..., H) to softmax(projection(hidden + noise) / temperature) @ embedding, (..., D).

    It holds the caller's own projection and embedding, not copies.
    """

    def __init__(
        self,
        projection: nn.Linear,
        embedding: nn.Embedding,
        noise_std: float = 0.0,
        *,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        check_tables(projection, embedding, noise_std)
        self.projection, self.embedding = projection, embedding
        self.noise_std, self.temperature = noise_std, temperature

    def extra_repr(self) -> str:
        return f"noise_std={self.noise_std}, temperature={self.temperature}"

    def forward(self, hidden: Tensor) -> Tensor:
        noise = training_noise(self, hidden.shape, hidden)
        hidden = hidden if noise is None else hidden + noise
        projection, table = self.projection, layers.table(self.embedding, hidden.device)
        if layers.fusable(projection, nn.Linear):
            return approximate_embedding(
                hidden, projection.weight, table, projection.bias, temperature=self.temperature
            )
        expected = expected_embedding(layers.logits(projection, hidden), table, self.temperature)
        return expected.to(_checks.autocast(hidden).dtype)
