"""The approximate embedding layer."""

import math

import torch
from torch import Tensor, nn

from aelfast.ops._checks import ArgumentError
from aelfast.ops.approximate_embedding import approximate_embedding


class SharedTables(nn.Module):
    """Holds the caller's own projection and embedding, not copies, and the noise that enters the projection."""

    def __init__(
        self, projection: nn.Linear, embedding: nn.Embedding, noise_std: float, temperature: float
    ) -> None:
        super().__init__()
        if projection.out_features != embedding.num_embeddings:
            raise ArgumentError(
                f"projection scores {projection.out_features} words, but embedding has {embedding.num_embeddings}"
            )
        if not 0 <= noise_std < math.inf:
            raise ArgumentError(f"noise_std must be finite and not negative, not {noise_std}")
        self.projection, self.embedding = projection, embedding
        self.noise_std, self.temperature = noise_std, temperature

    def noise(self, shape: tuple[int, ...], like: Tensor) -> Tensor | None:
        """Fresh noise from torch's generator in training mode, else None."""
        if not (self.training and self.noise_std):
            return None
        return torch.randn(shape, dtype=like.dtype, device=like.device) * self.noise_std

    def extra_repr(self) -> str:
        return f"noise_std={self.noise_std}, temperature={self.temperature}"


class ApproximateEmbedding(SharedTables):
    """Maps hidden states (..., H) to softmax(projection(hidden + noise) / temperature) @ embedding, (..., D)."""

    def __init__(
        self,
        projection: nn.Linear,
        embedding: nn.Embedding,
        noise_std: float = 0.0,
        *,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(projection, embedding, noise_std, temperature)

    def forward(self, hidden: Tensor) -> Tensor:
        noise = self.noise(hidden.shape, hidden)
        return approximate_embedding(
            hidden if noise is None else hidden + noise,
            self.projection.weight,
            self.embedding.weight,
            self.projection.bias,
            temperature=self.temperature,
        )
