"""An output layer that no longer changes, for decoding and for the stages that train only the recurrence."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import packing
from aelfast.ops.linear_cross_entropy import linear_cross_entropy
from aelfast.ops.linear_sample import linear_sample
from aelfast.ops.linear_topk import linear_topk


class FrozenProjection:
    """The ops on `weight` (V, H), in whose dtype they run, and `bias` (V,). `hidden` is always (N, H)."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias

    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        with self._precision():
            return linear_topk(hidden, self.weight, k, self.bias)

    def sample(
        self, hidden: Tensor, uniform: Tensor, banned: Sequence[int], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """As `linear_sample`, among the words that are not `banned`."""
        with self._precision():
            return linear_sample(
                hidden, self.weight, self._without(banned), temperature=temperature, uniform=uniform
            )

    def losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """-log p (N,) of `targets` (N,)."""
        with self._precision():
            return linear_cross_entropy(hidden, self.weight, targets, linear_bias=self.bias, reduction="none")

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Their sum, whose gradient is quicker."""
        with self._precision():
            return linear_cross_entropy(hidden, self.weight, targets, linear_bias=self.bias, reduction="sum")

    def _without(self, banned: Sequence[int]) -> Tensor:
        return self.bias.index_fill(0, torch.as_tensor(banned, device=self.bias.device), -torch.inf)

    def _precision(self) -> torch.autocast:
        """The context in which an op takes a float32 `hidden` and bias."""
        narrow = self.weight.dtype.itemsize == 2
        return torch.autocast(self.weight.device.type, self.weight.dtype if narrow else None, enabled=narrow)


class PackedProjection(FrozenProjection):
    """The same on a copy whose words are sorted by their bias, with the tail in 8 bits as well."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.order = packing.by_prior(bias, weight)
        self.places = self.order.argsort()
        super().__init__(weight[self.order], bias[self.order])
        self._pack = kernels.native.packed.coarse(self.weight, summed=False)

    @cached_property
    def _whole_pack(self) -> Any:
        """Only a gradient needs all of it."""
        self._pack = kernels.native.packed.coarse(self.weight)
        return self._pack

    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k > 64:  # Few rows would have so many words in the head.
            log_probs, places = super().topk(hidden, k)
        else:
            log_probs, places = kernels.native.packed.topk(
                hidden.bfloat16(), self.weight, self.bias, self._pack, k
            )
        return log_probs, self.order[places]

    def sample(
        self, hidden: Tensor, uniform: Tensor, banned: Sequence[int], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        bias = self._without(self.places[banned].tolist())
        log_probs, places = kernels.native.packed.sample(
            hidden.bfloat16(), self.weight, bias, self._pack, 1 / temperature, uniform.double()
        )
        return log_probs, self.order[places]

    def losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and hidden.requires_grad):
            return super().losses(hidden, self.places[targets])
        tables = self.weight, self.bias, self._whole_pack
        losses, slopes = kernels.native.packed.loss(hidden.detach().bfloat16(), *tables, self.places[targets])
        return losses + ((hidden - hidden.detach()) * slopes).sum(1)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.losses(hidden, targets).sum()


def freeze(weight: Tensor, bias: Tensor, dtype: torch.dtype | None = None) -> FrozenProjection:
    """The fastest form in `dtype`, by default autocast's or the weight's own. It may or may not be a copy."""
    device = weight.device.type
    if dtype is None:
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    weight = weight.detach().to(dtype)
    return (PackedProjection if kernels.takes_packed_projection(weight) else FrozenProjection)(
        weight, bias.detach()
    )
