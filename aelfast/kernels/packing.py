"""Prepares frozen tables for the CPU rollout's shortcut, which csrc/cpu/shortcut.h describes."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE = 160  # kTile of csrc/cpu/sweep.h
PROBES = 16  # kProbes of csrc/cpu/split.h
LINE = 32  # A table's rows are zero-padded to whole cache lines.
FEWEST_WORDS = 16 * TILE  # A smaller vocabulary has too little tail to gain from.
_RECORD_BYTES_A_TILE = 48 + TILE // 2  # Room for an eighth of the words as entries of four bytes.


class Digest(NamedTuple):
    """What stands in for a tile's light words, and what measures the error in that."""

    weight_means: Tensor  # (tiles, H)
    embedding_means: Tensor  # (tiles, D)
    sketch: Tensor  # (V, 3 × PROBES): projections of w, e and w ⊗ e, less those of their tile's means
    probes: Tensor  # (PROBES, H) float32: the directions that w is projected on
    centre: Tensor  # (D,) float32: the mean embedding
    energy: (
        Tensor  # (tiles + 1,) float32: each tile's mean |w|² |e|², then the mean |w|², all about the centre
    )

    def record(self, steps: int, batch: int) -> Tensor:
        """Where a rollout keeps its heavy entries."""
        size = self.weight_means.shape[0] * _RECORD_BYTES_A_TILE // 8
        return self.sketch.new_empty(steps, batch, size, dtype=torch.int64)


def by_prior(bias: Tensor | None, words: int) -> Tensor:
    """The ids from the likeliest to the rarest, as far as the bias tells. Any order gives right results."""
    return torch.arange(words) if bias is None else bias.argsort(descending=True, stable=True)


def padded(table: Tensor) -> Tensor:
    """A copy of `table`."""
    return torch.cat([table, table.new_zeros(len(table), -table.shape[1] % LINE)], 1)


def _tile_means(rows: Tensor) -> Tensor:
    whole = len(rows) // TILE * TILE
    means = rows[:whole].unflatten(0, (-1, TILE)).mean(1, dtype=torch.float32)
    return means if whole == len(rows) else torch.cat([means, rows[whole:].float().mean(0, keepdim=True)])


def digest(weight: Tensor, embedding: Tensor) -> Digest:
    """For bfloat16 tables that are already in order."""
    generator = torch.Generator().manual_seed(0)
    tile_of = torch.arange(len(weight)) // TILE

    def survey(table: Tensor) -> tuple[Tensor, ...]:
        means = _tile_means(table).to(table.dtype)
        centre = means.float().mean(0)
        # With these entries, the squares of a vector's projections sum to its squared length on average.
        probes = (torch.randint(2, (PROBES, table.shape[1]), generator=generator) * 2 - 1) / PROBES**0.5
        found = [
            ((block - centre) @ probes.T, (block - centre).square().sum(1)) for block in table.split(4096)
        ]
        projected, energy = map(torch.cat, zip(*found, strict=True))
        return means, centre, probes, projected, ((means - centre) @ probes.T)[tile_of], energy

    weight_means, _, probes, x, mean_x, weight_energy = survey(weight)
    embedding_means, centre, _, y, mean_y, embedding_energy = survey(embedding)
    sketch = torch.cat([x - mean_x, y - mean_y, (x * y - mean_x * mean_y) * PROBES**0.5], 1).to(weight.dtype)
    energy = torch.cat(
        [_tile_means((weight_energy * embedding_energy)[:, None])[:, 0], weight_energy.mean()[None]]
    )
    return Digest(weight_means, embedding_means, sketch, probes, centre, energy)
