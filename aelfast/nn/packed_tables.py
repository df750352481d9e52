"""A snapshot of a frozen output layer, on which the four sweeps do less work."""

import copy
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aelfast import kernels
from aelfast.kernels import reference, rules
from aelfast.kernels.interface import COUNTED, Pack
from aelfast.nn.projection import FrozenProjection
from aelfast.ops import _checks
from aelfast.ops._options import gumbel_seeds, options_of
from aelfast.ops.approximate_embedding import soft_embed
from aelfast.ops.packed import packed_soft_embed


class Paths(NamedTuple):
    """Rows that took the 8-bit path, and rows that it left to the exact one. A backward pass counts again."""

    int8: int
    fallback: int


class PackedTables(FrozenProjection, nn.Module):
    """A copy of weight (V, H), bias (V,) and embedding (V, D), with the rare words in 8 bits as well.

    `tolerance` is the relative error allowed in a result or a gradient. None keeps the accuracy rule of the
    tables' dtype, and 0 is exact. Under autocast, the copy is in the autocast dtype. Only `hidden` gets
    gradients, and nothing is in the state_dict.
    """

    _weight: Tensor
    _embedding: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        embedding: Tensor | None = None,
        *,
        tolerance: float | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
            raise _checks.ArgumentError(
                f"tolerance must be None, or a number from 0 up to 1, not {tolerance!r}"
            )
        table = _frozen("weight", weight)
        if bias is not None:
            _checks.floats("bias", bias)
            _checks.expect("bias", bias, (len(table),), "weight", table)
            _refuse_gradient("bias", bias)
            narrower = table.dtype.itemsize == 2 and bias.dtype == torch.float32
            bias = bias.to(bias.dtype if narrower else table.dtype, copy=True)
        self.tolerance, self._widths = tolerance, [table.shape[1], 0]
        self._pack: Pack | None = None
        packable = kernels.takes_pack(table, tolerance) and _is_finite(table)
        order = rules.word_order(table, bias) if packable else None
        if order is not None and bias is not None:
            table, bias = table[order], bias[order]
        buffers = {"_weight": rules.padded(table), "_embedding": None, "bias": bias, "order": order}
        for name, buffer in (buffers | {"places": None if order is None else order.argsort()}).items():
            self.register_buffer(name, buffer, persistent=False)
        if packable:
            allowed = rules.tolerances(table.dtype, tolerance)
            self._pack = kernels.packed_sweeps().pack(self.weight, order is not None, allowed)
        if embedding is not None:
            self._set_embedding(embedding, tied=embedding is weight)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """(V, H), with its words in `order`."""
        return self._weight[:, : self._widths[0]]

    @property
    def embedding(self) -> Tensor:
        """(V, D), with its words in `order`."""
        if self._embedding is None:
            raise _checks.ArgumentError("these tables were packed without an embedding")
        return self._embedding[:, : self._widths[1]]

    @property
    def stats(self) -> dict[str, Paths]:
        """By method, the rows so far. They stay zero where the tables are an exact copy."""
        counts = [[0, 0]] * len(COUNTED) if self._pack is None else self._pack.counts.tolist()
        return {name: Paths(*pair) for name, pair in zip(COUNTED, counts, strict=True)}

    def with_embedding(self, embedding: Tensor) -> "PackedTables":
        """Tables that share this weight, bias and `stats`, and have a copy of `embedding` (V, D)."""
        other = copy.copy(self)
        other._buffers = dict(self._buffers)
        other._set_embedding(embedding, tied=False)
        return other

    def approximate_embedding(
        self,
        hidden: Tensor,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        gumbel: bool = False,
        straight_through: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """As `aelfast.approximate_embedding`: (..., D), in the tables' dtype."""
        rows = self._rows(hidden)
        seeds = gumbel_seeds(rows.shape[:1], rows.device, generator) if gumbel else None
        arguments = rows, self.weight, self.embedding, self.bias
        options = options_of(temperature, softcap, seeds)
        if options.only_scales and (pack := self.pack_for(rows)):
            soft, _, _, top, *_ = packed_soft_embed(*arguments, options.scale, pack)
        else:
            soft, _, _, top, _ = soft_embed(*arguments, options, rows.dtype)
        result = reference.straight_through(soft, self.embedding, top) if straight_through else soft
        return _checks.as_given(result, hidden)

    def pack_for(self, rows: Tensor) -> list[Tensor]:
        # The module may have been moved or cast since it was packed. The pack stays as it was.
        pack = self._pack
        if pack is None or not rows.shape[0] or not rows.dtype == self._weight.dtype == pack[0].dtype:
            return []
        return list(pack) if kernels.uses_int8(rows.device, rows.dtype) else []

    def extra_repr(self) -> str:
        return f"words={len(self._weight)}, dtype={self._weight.dtype}, tolerance={self.tolerance}"

    def _set_embedding(self, embedding: Tensor, tied: bool) -> None:
        table = _frozen("embedding", embedding)
        _checks.expect("embedding", table, (len(self._weight), None), "weight", self.weight)
        if table.dtype != self._weight.dtype:
            raise _checks.ArgumentError(f"embedding is {table.dtype}, but weight is {self._weight.dtype}")
        self._widths = [self._widths[0], table.shape[1]]
        self._embedding = (
            self._weight if tied else rules.padded(table if self.order is None else table[self.order])
        )
        if self._pack is not None:
            usable = self.pack_for(table) and table.shape[1] <= rules.WIDEST and (tied or _is_finite(table))
            self._pack = (
                kernels.packed_sweeps().add_embedding(self._pack, self.embedding, tied) if usable else None
            )


def _refuse_gradient(name: str, table: Tensor) -> None:
    if table.requires_grad:
        raise _checks.ArgumentError(
            f"packed tables get no gradient, but {name} requires one: detach or call requires_grad_(False)"
        )


def _frozen(name: str, table: Tensor) -> Tensor:
    """Checks a table, and applies autocast."""
    _checks.floats(name, table)
    _refuse_gradient(name, table)
    if table.dim() != 2 or not table.numel():
        raise _checks.ArgumentError(f"{name} must be a matrix that is not empty, not {tuple(table.shape)}")
    return _checks.autocast(table)


def _is_finite(table: Tensor) -> bool:
    return all(bound.isfinite() for bound in table.aminmax())


def freeze(
    weight: Tensor, bias: Tensor, dtype: torch.dtype | None = None, tolerance: float | None = None
) -> FrozenProjection:
    """The fastest form in `dtype`, by default autocast's or the weight's own. It may or may not be a copy."""
    weight, bias = weight.detach(), bias.detach()
    weight = _checks.autocast(weight) if dtype is None else weight.to(dtype)
    if not kernels.takes_pack(weight, tolerance):
        return FrozenProjection(weight, bias)
    with torch.autocast("cpu", enabled=False):
        return PackedTables(weight, bias, tolerance=tolerance)
