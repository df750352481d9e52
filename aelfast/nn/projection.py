"""An output layer that no longer changes, for decoding and for the stages that train only the recurrence."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from aelfast.kernels import rules
from aelfast.kernels.interface import Options, wide
from aelfast.ops import _checks, packed
from aelfast.ops._options import checked_bans, options_of
from aelfast.ops.linear_cross_entropy import checked_target, cross_entropy
from aelfast.ops.linear_sample import draw, random_numbers, sample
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

    def without(self, *banned: int) -> "FrozenProjection":
        """A layer on the same weight that never chooses the `banned` words, of which there are a few."""
        other, weight = copy.copy(self), self.weight
        ids = torch.arange(len(weight), device=weight.device) if self.order is None else self.order
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        for word in banned:
            bias = bias.masked_fill(ids == word, -torch.inf)
        vars(other)["bias"] = bias  # A module's copy shares its buffers.
        return other

    def topk(
        self,
        hidden: Tensor,
        k: int,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        banned: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `linear_topk`: log-probabilities and ids, both (..., k). `banned` may also be one list."""
        rows = self._rows(hidden)
        _checks.expect_k(k, self.weight)
        bias, bans = self._bans(hidden, banned, softcap)
        return self._chosen(hidden, *self._topk(rows, bias, options_of(temperature, softcap, banned=bans), k))

    def sample(
        self,
        hidden: Tensor,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        banned: Tensor | Sequence[int] | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        uniform: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `linear_sample`: log-probabilities and ids, both (...). `banned` may also be one list."""
        rows = self._rows(hidden)
        bias, bans = self._bans(hidden, banned, softcap)
        options = options_of(temperature, softcap, banned=bans, top_p=top_p)
        sweeps = partial(self._sample, rows, bias), partial(self._topk, rows, bias)
        uniform = random_numbers(hidden, generator, uniform)
        return self._chosen(hidden, *draw(*sweeps, options, top_k, self.weight.shape[0], uniform))

    def cross_entropy(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        softcap: float | None = None,
    ) -> Tensor:
        """As `linear_cross_entropy`, for word ids `target` (...). Without a gradient it is always exact."""
        rows, weight = self._rows(hidden), self.weight
        _checks.loss_arguments(target, reduction, "hidden", hidden)
        ids = checked_target(target.reshape(-1).long(), weight.shape[0], ignore_index)
        counted, summed = (ids >= 0).to(wide(rows.dtype)), reduction != "none"
        ids = self._places(ids)
        recorded = torch.is_grad_enabled() and rows.requires_grad
        options = options_of(temperature, softcap)
        if recorded and options.only_scales and options.scale == 1 and (pack := self.pack_for(rows)):
            rows = rows.where(ids[:, None] >= 0, 0)
            loss = packed.packed_cross_entropy(rows, weight, self.bias, ids.clamp(min=0), pack)[0] * counted
            loss = loss.sum() if summed else loss
        else:
            needs = [recorded and summed, False, False]
            loss = cross_entropy(rows, weight, self.bias, options, ids, counted, 0.0, summed, needs, False)[0]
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

    def _topk(self, rows: Tensor, bias: Tensor | None, options: Options, k: int) -> tuple[Tensor, Tensor]:
        packable = 0 < k <= rules.MOST_K and options.only_scales and options.scale == 1
        if packable and (pack := self.pack_for(rows)):
            return packed.packed_topk(rows, self.weight, bias, k, pack)
        return topk(rows, self.weight, bias, options, k)

    def _sample(
        self, rows: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        if options.only_scales and (pack := self.pack_for(rows)):
            return packed.packed_sample(rows, self.weight, bias, options.scale, uniform, pack)
        return sample(rows, self.weight, bias, options, uniform)

    def _bans(
        self, hidden: Tensor, banned: Tensor | Sequence[int] | None, softcap: float | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The bias, and `Options.banned`. Bans that all rows share go into the bias, which a pack honours."""
        weight = self.weight
        if banned is None or not len(banned):
            return self.bias, None
        if not (isinstance(banned, Tensor) and banned.dim() == hidden.dim()):
            banned = torch.as_tensor(banned, device="cpu")
            if banned.dim() != 1 or not 0 <= banned.min() <= banned.max() < len(weight):
                raise _checks.ArgumentError(
                    f"banned has an id that is not one of the {len(weight)} words, or is neither one list "
                    "nor a tensor with a row for each of hidden's"
                )
            banned = banned.to(weight.device)
            if softcap is None:  # A cap would make -inf finite.
                bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
                return bias.index_fill(0, self._places(banned), -torch.inf), None
            banned = banned.expand(*hidden.shape[:-1], -1)
        ids = checked_bans(banned, hidden, len(weight))
        return self.bias, None if ids is None else self._places(ids)

    def _places(self, ids: Tensor) -> Tensor:
        """The tables' rows for word `ids`, in which -1 stays."""
        return ids if self.places is None else self.places[ids].where(ids >= 0, -1)
