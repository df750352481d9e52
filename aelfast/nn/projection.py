"""An output layer that no longer changes, for decoding and for the stages that train only the recurrence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aelfast.kernels import packing
from aelfast.kernels.interface import wide
from aelfast.ops import _checks, packed
from aelfast.ops.linear_cross_entropy import checked_target, cross_entropy
from aelfast.ops.linear_sample import random_numbers, sample
from aelfast.ops.linear_topk import topk


class FrozenProjection:
    """The ops on `weight` (V, H) and `bias` (V,), which it does not copy.

    Each takes hidden (..., H), rounds it to the weight's dtype, and is not changed by autocast.
    """

    order: Tensor | None  # (V,): the word in each row of the tables, if they are not in the ids' order,
    places: Tensor | None  # and the row of each word.

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.order, self.places = weight, bias, None, None

    def pack_for(self, rows: Tensor) -> list[Tensor]:
        """The `Pack` that serves hidden `rows` (N, H), or nothing."""
        return []

    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `linear_topk`: log-probabilities and ids, both (..., k)."""
        rows, weight = self._rows(hidden), self.weight
        _checks.expect_k(k, weight)
        if 0 < k <= packing.MOST_K and (pack := self.pack_for(rows)):
            return self._chosen(hidden, *packed.packed_topk(rows, weight, self.bias, k, pack))
        return self._chosen(hidden, *topk(rows, weight, self.bias, k))

    def sample(
        self,
        hidden: Tensor,
        *,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
        uniform: Tensor | None = None,
        banned: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """As `linear_sample`, among the words not `banned`: log-probabilities and ids, both (...)."""
        rows, scale = self._rows(hidden), _checks.inverse(temperature)
        arguments = (
            rows,
            self.weight,
            self._without(banned),
            scale,
            random_numbers(hidden, generator, uniform),
        )
        pack = self.pack_for(rows)
        return self._chosen(hidden, *(packed.packed_sample(*arguments, pack) if pack else sample(*arguments)))

    def cross_entropy(
        self, hidden: Tensor, target: Tensor, *, reduction: str = "mean", ignore_index: int = -100
    ) -> Tensor:
        """As `linear_cross_entropy`, for word ids `target` (...). Without a gradient it is always exact."""
        rows, weight = self._rows(hidden), self.weight
        _checks.loss_arguments(target, reduction, "hidden", hidden)
        ids = checked_target(target.reshape(-1).long(), weight.shape[0], ignore_index)
        counted, summed = (ids >= 0).to(wide(rows.dtype)), reduction != "none"
        ids = ids if self.places is None else self.places[ids].where(ids >= 0, -1)
        recorded = torch.is_grad_enabled() and rows.requires_grad
        if recorded and (pack := self.pack_for(rows)):
            rows = rows.where(ids[:, None] >= 0, 0)
            loss = packed.packed_cross_entropy(rows, weight, self.bias, ids.clamp(min=0), pack)[0] * counted
            loss = loss.sum() if summed else loss
        else:
            needs = [recorded and summed, False, False]
            loss = cross_entropy(rows, weight, self.bias, ids, counted, 0.0, summed, needs, False)[0]
        if reduction != "mean":
            return loss if summed else loss.reshape(target.shape)
        total = counted.sum()  # With nothing to average, torch's loss is NaN and its gradients are zero.
        return loss / total.clamp(min=1) + (total - total) / total

    def _rows(self, hidden: Tensor) -> Tensor:
        _checks.floats("hidden", hidden)
        weight = self.weight
        _checks.expect("weight", weight, (None, hidden.shape[-1]), "hidden", hidden)
        return hidden.reshape(-1, hidden.shape[-1]).to(weight.dtype)

    def _chosen(self, hidden: Tensor, log_probs: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        ids = places if self.order is None else self.order[places]
        return _checks.as_given(log_probs, hidden), _checks.as_given(ids, hidden)

    def _without(self, banned: Sequence[int]) -> Tensor | None:
        if not len(banned):
            return self.bias
        weight = self.weight
        if not 0 <= min(banned) <= max(banned) < len(weight):
            raise _checks.ArgumentError(f"banned has an id that is not one of the {len(weight)} words")
        ids = torch.as_tensor(banned, device=weight.device)
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        return bias.index_fill(0, ids if self.places is None else self.places[ids], -torch.inf)
