"""The approximate embedding layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aelfast.kernels import reference
from aelfast.kernels.interface import Options
from aelfast.nn import layers
from aelfast.ops import _checks
from aelfast.ops._options import gumbel_seeds, options_of
from aelfast.ops.approximate_embedding import approximate_embedding

SETTINGS = "noise_std", "temperature", "softcap", "gumbel", "straight_through"


def check_tables(projection: nn.Linear, embedding: nn.Embedding, noise_std: float) -> tuple[int, int, int]:
    """Gives V, H and D."""
    scored, hidden = layers.projection_shape(projection)
    words, width = layers.embedding_shape(embedding)
    if scored != words:
        raise _checks.ArgumentError(f"projection scores {scored} words, but embedding has {words}")
    if not 0 <= noise_std < math.inf:
        raise _checks.ArgumentError(f"noise_std must be finite and not negative, not {noise_std}")
    return words, hidden, width


def expected_embedding(logits: Tensor, table: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """softmax(logits) @ table under `options`, in the wide dtype of `logits`, and the top words."""
    with torch.autocast(logits.device.type, enabled=False):
        logits = reference.transform(logits, options)
        return logits.softmax(-1) @ table.to(logits.dtype), logits.argmax(-1)


def module_options(module: Any, shape: Sequence[int], device: torch.device) -> Options:
    """Those of `module`, with fresh seeds for rows of that `shape` if it adds Gumbel noise."""
    seeds = gumbel_seeds(shape, device) if module.gumbel else None
    return options_of(module.temperature, module.softcap, seeds)


def training_noise(module: Any, shape: tuple[int, ...], like: Tensor) -> Tensor | None:
    """Fresh noise of `module.noise_std` from torch's generator in training mode, else None."""
    if not (module.training and module.noise_std):
        return None
    return torch.randn(shape, dtype=like.dtype, device=like.device) * module.noise_std


class ApproximateEmbedding(nn.Module):
    """Maps hidden states (..., H) to softmax(projection(hidden + noise) / temperature) @ embedding, (..., D).

    It holds the caller's own projection and embedding, not copies. The keyword arguments are those of
    `approximate_embedding`. Unlike the noise of `noise_std`, Gumbel noise is also added in eval mode.
    """

    def __init__(
        self,
        projection: nn.Linear,
        embedding: nn.Embedding,
        noise_std: float = 0.0,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        gumbel: bool = False,
        straight_through: bool = False,
    ) -> None:
        super().__init__()
        check_tables(projection, embedding, noise_std)
        self.projection, self.embedding = projection, embedding
        self.noise_std, self.temperature, self.softcap = noise_std, temperature, softcap
        self.gumbel, self.straight_through = gumbel, straight_through

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in SETTINGS)

    def forward(self, hidden: Tensor) -> Tensor:
        noise = training_noise(self, hidden.shape, hidden)
        hidden = hidden if noise is None else hidden + noise
        projection, table = self.projection, layers.table(self.embedding, hidden.device)
        if layers.fusable(projection, nn.Linear):
            return approximate_embedding(
                hidden,
                projection.weight,
                table,
                projection.bias,
                temperature=self.temperature,
                softcap=self.softcap,
                gumbel=self.gumbel,
                straight_through=self.straight_through,
            )
        options = module_options(self, hidden.shape[:-1], hidden.device)
        soft, top = expected_embedding(layers.logits(projection, hidden), table, options)
        result = reference.straight_through(soft, table, top) if self.straight_through else soft
        return result.to(_checks.autocast(hidden).dtype)
