"""Fused kernels and a trainer for recurrent reply generators over very large vocabularies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aelfast import nn, optim
    from aelfast.bot import load
    from aelfast.nn.conversion import convert
    from aelfast.nn.packed_tables import PackedTables
    from aelfast.ops.approximate_embedding import approximate_embedding
    from aelfast.ops.linear_cross_entropy import linear_cross_entropy
    from aelfast.ops.linear_log_probs import linear_log_probs
    from aelfast.ops.linear_sample import linear_sample
    from aelfast.ops.linear_topk import linear_topk

__all__ = [
    "PackedTables",
    "approximate_embedding",
    "convert",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_sample",
    "linear_topk",
    "load",
    "nn",
    "optim",
]
_HOMES = {"load": "bot", "convert": "nn.conversion", "PackedTables": "nn.packed_tables"}


def __getattr__(name: str) -> Any:
    """Load a public name on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'aelfast' has no attribute {name!r}")
    if name in ("nn", "optim"):
        return import_module(f"aelfast.{name}")
    home = _HOMES.get(name, f"ops.{name}")
    globals()[name] = getattr(import_module(f"aelfast.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
