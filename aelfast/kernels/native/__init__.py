"""The SIMD C++ back end for CPUs."""

from aelfast.kernels.native import recurrences, sweeps
from aelfast.kernels.native.binding import instruction_set, instruction_sets, multiplies_bf16, threads
from aelfast.kernels.native.dense import linear, scaled

__all__ = [
    "instruction_set",
    "instruction_sets",
    "linear",
    "multiplies_bf16",
    "recurrences",
    "scaled",
    "sweeps",
    "threads",
]
