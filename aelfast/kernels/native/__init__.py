"""The SIMD C++ back end for CPUs."""

from aelfast.kernels.native import packed, recurrences, sweeps
from aelfast.kernels.native.adam import adam_rows
from aelfast.kernels.native.binding import (
    FALLBACK,
    INT8,
    empty_cache,
    instruction_set,
    instruction_sets,
    multiplies_bf16,
    multiplies_int8,
    threads,
)
from aelfast.kernels.native.dense import linear, scaled

__all__ = [
    "FALLBACK",
    "INT8",
    "adam_rows",
    "empty_cache",
    "instruction_set",
    "instruction_sets",
    "linear",
    "multiplies_bf16",
    "multiplies_int8",
    "packed",
    "recurrences",
    "scaled",
    "sweeps",
    "threads",
]
