"""From the public ops' keyword arguments to the `Options` that the back ends take."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from aelfast.kernels.interface import PLAIN, Options
from aelfast.ops import _checks
from aelfast.ops._word_ids import checked_ids


def options_of(
    temperature: float,
    softcap: float | None,
    seeds: Tensor | None = None,
    banned: Tensor | None = None,
    top_p: float = 1.0,
) -> Options:
    """Checks the numbers. The tensors are those of `gumbel_seeds` and `checked_bans`."""
    scale = _checks.inverse(temperature)
    if softcap is not None and not (isinstance(softcap, (float, int, Real)) and 0 < softcap < math.inf):
        raise _checks.ArgumentError(f"softcap must be None or a positive finite number, not {softcap!r}")
    if not (isinstance(top_p, (float, int, Real)) and 0 < top_p <= 1):
        raise _checks.ArgumentError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
    if scale == 1 and softcap is None and seeds is None and banned is None and top_p == 1:
        return PLAIN
    return Options(scale, float(softcap or 0), seeds, banned, float(top_p))


def checked_bans(banned: Tensor | None, hidden: Tensor, words: int) -> Tensor | None:
    """Word ids (..., K) for hidden (..., H), padded with -1, as (N, K)."""
    if banned is None:
        return None
    _checks.expect("banned", banned, (*hidden.shape[:-1], None), "hidden", hidden)
    _checks.word_ids("banned", banned)
    if banned.shape[-1] == 0:
        return None
    return checked_ids(banned.reshape(-1, banned.shape[-1]).long(), words, -1, "banned id")


def random(
    draw: Callable[..., Tensor], shape: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """`draw(shape)` on `device`, from torch's own generator there or from a `generator` on any device."""
    if generator is None:
        return draw(shape, device=device)
    return draw(shape, device=generator.device, generator=generator).to(device)


def gumbel_seeds(
    shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """A seed for each row. It is drawn on the device, so a CUDA graph's replay gets a fresh one."""
    return random(partial(torch.randint, 2**63 - 1), shape, device, generator)
