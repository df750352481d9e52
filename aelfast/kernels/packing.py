"""What every back end's packs share: the order of the words, and rounding to bytes."""

import torch
from torch import Tensor

FEWEST_WORDS = 5000  # A smaller vocabulary has too little tail to gain from.
WIDEST = 1024  # Sums of more bytes than this are no longer exact.
_LINE = 32  # A table's rows are zero-padded to whole cache lines.


def suits(weight: Tensor, embedding_width: int = 0) -> bool:
    """Other dtypes than bfloat16 leave no room for the error of 8 bits."""
    words, width = weight.shape
    return weight.dtype == torch.bfloat16 and words >= FEWEST_WORDS and max(width, embedding_width) <= WIDEST


def by_prior(bias: Tensor | None, weight: Tensor) -> Tensor:
    """The ids from the likeliest to the rarest, as far as the bias tells. Any order gives right results."""
    if bias is None:
        return torch.arange(len(weight), device=weight.device)
    return bias.argsort(descending=True, stable=True)


def padded(table: Tensor) -> Tensor:
    """A copy of `table`."""
    return torch.cat([table, table.new_zeros(len(table), -table.shape[1] % _LINE)], 1)


def dither(*shape: int, device: torch.device) -> Tensor:
    """Uniform numbers that leave torch's own generator alone."""
    return torch.rand(
        shape, dtype=torch.float32, device=device, generator=torch.Generator(device).manual_seed(0)
    )


def to_bytes(values: Tensor, dim: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 `values` as whole numbers from -127 to 127, and their step, which is shared along `dim`.

    They are rounded at random, by the `dither` in `noise`, so that equal words do not add up their errors.
    """
    step = values.abs().amax(dim, keepdim=True).clamp_(min=1e-30) / 127
    return torch.addcmul(noise, values, 1 / step).floor_().clamp_(-127, 127), step
