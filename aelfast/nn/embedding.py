"""The approximate embedding layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from aelfast.ops._checks import ArgumentError
from aelfast.ops.approximate_embedding import approximate_embedding


def check_tables(projection: nn.Linear, embedding: nn.Embedding, noise_std: float) -> None:
    if projection.out_features != embedding.num_embeddings:
        raise ArgumentError(
            f"projection scores {projection.out_features} words, but embedding has {embedding.num_embeddings}"
        )
    if not 0 <= noise_std < math.inf:
        raise ArgumentError(f"noise_std must be finite and not negative, not {noise_std}")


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
        return approximate_embedding(
            hidden if noise is None else hidden + noise,
            self.projection.weight,
            self.embedding.weight,
            self.projection.bias,
            temperature=self.temperature,
        )
