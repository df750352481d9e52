"""Packs a frozen table for csrc/cpu/products.h, and calls the kernels that need only the projection."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels import packing
from aelfast.kernels.native.binding import matrix, row, run
from aelfast.kernels.native.sweeps import choices

HEAD, SPAN, PANEL = 1280, 256, 64  # kHead, kSpan and kPanel there.
_TILES_AT_ONCE = 8


class Coarse(NamedTuple):
    """A row for each tile of the words after the head. All but `means` are int32, which no cast changes."""

    means: Tensor
    sizes: Tensor  # A `Sizes`.
    across: Tensor  # A `ByteTile` whose lanes are the words,
    down: Tensor  # and one whose lanes are the columns.


def _byte_tiles(tiles: Tensor, dim: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """`ByteTile`s for sums along `dim` of `tiles` (N, SPAN, width), and their steps."""
    whole, step = packing.to_bytes(tiles, dim, noise)
    terms = torch.stack([step.flatten(1), 128 * step.flatten(1) * whole.sum(dim)], 1)
    narrow = whole.to(torch.int8) if dim == 2 else whole.to(torch.int8).mT
    lanes = -narrow.shape[1] % 16
    words = F.pad(narrow, (0, -narrow.shape[2] % 4, 0, lanes)).contiguous().view(torch.int32)
    panels = [panel.mT.flatten(1) for panel in words.split(PANEL, 1)]
    return torch.cat([F.pad(terms, (0, lanes)).flatten(1).view(torch.int32), *panels], 1), step


def _spectral_norms(tiles: Tensor, start: Tensor) -> Tensor:
    """Squared, by the power method. It is quick where it matters: when one direction stands out."""
    direction = start.expand(len(tiles), 1, -1)
    for _ in range(3):
        direction = F.normalize(direction, dim=2, eps=1e-30) @ tiles.mT @ tiles
    return direction.norm(dim=2)[:, 0]


def coarse(table: Tensor, summed: bool = True) -> Coarse:
    """For a bfloat16 `table` that is already in order. Unless its rows will be `summed`, `down` is empty."""
    noise = packing.dither(_TILES_AT_ONCE, SPAN, table.shape[1], device=table.device)
    head_energy, centre = torch.var_mean(table[:HEAD].float(), 0)

    def pack(words: Tensor) -> Coarse:
        tiles = words.float().view(-1, min(SPAN, len(words)), words.shape[1])
        means = tiles.mean(1).to(table.dtype)
        tiles -= means[:, None]
        tiles = F.pad(tiles, (0, 0, 0, SPAN - len(words))) if len(words) < SPAN else tiles
        across, steps = _byte_tiles(tiles, 2, noise[: len(tiles)])
        down = _byte_tiles(tiles, 1, noise[: len(tiles)])[0] if summed else across[:, :0]
        energies = torch.linalg.vector_norm(tiles, dim=2).square()
        radius, energy = energies.amax(1), energies.mean(1)
        spread = energy.maximum(_spectral_norms(tiles, noise[0, :1] - 0.5) / 4) if summed else energy
        reach = radius + (means - centre).square().sum(1) + head_energy.sum()
        sizes = torch.stack([steps.amax((1, 2)).square(), radius, energy, spread, reach], 1)
        return Coarse(means, sizes.view(torch.int32), across, down)

    end = len(table) - (len(table) - HEAD) % SPAN
    with torch.autocast("cpu", enabled=False):
        parts = [
            pack(words)
            for words in (*table[HEAD:end].split(_TILES_AT_ONCE * SPAN), table[end:])
            if len(words)
        ]
    return Coarse(*map(torch.cat, zip(*parts, strict=True)))


def _run(kernel: str, hidden: Tensor, weight: Tensor, bias: Tensor, scale: float, *rest: Tensor) -> None:
    run(kernel, hidden.dtype, matrix(hidden), matrix(weight), row(bias), scale, *map(matrix, rest))


def topk(hidden: Tensor, weight: Tensor, bias: Tensor, pack: Coarse, k: int) -> tuple[Tensor, Tensor]:
    """As in `Sweeps`, for k up to HEAD."""
    chosen = choices(hidden, len(hidden), k)
    _run("packed_topk", hidden, weight, bias, 1.0, *pack, *chosen)
    return chosen


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor, pack: Coarse, scale: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """As in `Sweeps`."""
    chosen = choices(hidden, len(hidden))
    _run("packed_sample", hidden, weight, bias, scale, *pack, uniform, *chosen)
    return chosen


def loss(hidden: Tensor, weight: Tensor, bias: Tensor, pack: Coarse, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's -log p[target] (N,) and its gradient (N, H), in float32."""
    results = [hidden.new_empty(shape, dtype=torch.float32) for shape in (hidden.shape[:1], hidden.shape)]
    _run("packed_loss", hidden, weight, bias, 1.0, *pack, target, *results)
    return results[0], results[1]
