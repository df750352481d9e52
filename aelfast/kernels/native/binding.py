"""Chooses the instruction set (AELFAST_ISA overrides it), and describes tensors to the C++ module."""

import os
from collections import Counter
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from aelfast.kernels import rules
from aelfast.kernels.interface import Options, Tables

# Imported after torch, so that it shares torch's OpenMP threads.
module = import_module("aelfast._cpu")

# By kernel, the work since the import that took an 8-bit path, and that which fell back to the exact one.
# The units are those of `Paths` in csrc/cpu/api.h.
INT8: Counter[str] = Counter()
FALLBACK: Counter[str] = Counter()

_DTYPES = {
    torch.float32: 0,
    torch.int32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int64: 3,
    torch.float64: 3,
}

Matrix = tuple[int, int, int, int, int, Tensor] | None


def instruction_sets() -> list[str]:
    """Those that run here, from the slowest to the fastest."""
    return list(module.SETS)


def instruction_set() -> str:
    name = os.environ.get("AELFAST_ISA") or next(reversed(module.SETS))
    if name not in module.SETS:
        raise ValueError(f"AELFAST_ISA is {name!r}, but this machine and build have {', '.join(module.SETS)}")
    return name


def multiplies_bf16() -> bool:
    return instruction_set() in rules.BF16_SETS


def multiplies_int8() -> bool:
    return rules.allows_int8() and instruction_set() not in rules.FLOAT_SETS


def threads() -> int:
    return torch.get_num_threads()


def run(kernel: str, dtype: torch.dtype, *arguments: Any) -> Any:
    """Call a kernel of csrc/cpu/api.h, with its structs written out field by field. Gives any `Paths`."""
    paths = getattr(module.SETS[instruction_set()][dtype == torch.bfloat16], kernel)(threads(), *arguments)
    if paths:
        INT8[kernel] += paths[0]
        FALLBACK[kernel] += paths[1]
    return paths


def workspace(like: Tensor) -> Tensor:
    """To use in place of a new, uninitialised tensor: a large one gets memory that is already paged in.

    Its storage cannot be resized, so it is only for what the ops keep to themselves.
    """
    if like.nbytes < 1 << 18:
        return like
    return torch.frombuffer(module.Memory(like.nbytes), dtype=like.dtype, count=like.numel()).resize_(
        like.shape
    )


def empty_cache() -> int:
    """Return the kernels' idle memory, 64 MiB at most, to the system. Gives its size in bytes."""
    return module.empty_cache()


def matrix(tensor: Tensor | None) -> Matrix:
    """The last dimension as columns and the others as rows; a vector is one column. Copies if it must."""
    if tensor is None:
        return None
    strides = tensor.stride()
    if len(strides) == 1:
        return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.numel(), 1, strides[0], tensor
    if len(strides) == 2 and strides[1] == 1:
        rows, cols = tensor.shape
        return tensor.data_ptr(), _DTYPES[tensor.dtype], rows, cols, strides[0], tensor
    tensor, cols = tensor.contiguous(), tensor.shape[-1]
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.shape[:-1].numel(), cols, cols, tensor


def row(tensor: Tensor | None) -> Matrix:
    """All of `tensor` as one row."""
    if tensor is None:
        return None
    tensor = tensor.contiguous()
    return tensor.data_ptr(), _DTYPES[tensor.dtype], 1, tensor.numel(), tensor.numel(), tensor


def column(tensor: Tensor) -> Matrix:
    """All of a contiguous `tensor` as one column."""
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.numel(), 1, 1, tensor


def projection_fields(weight: Tensor, bias: Tensor | None, options: Options) -> tuple[Any, ...]:
    scale, softcap, seeds, banned, _ = options
    seed_column = None if seeds is None else column(seeds.contiguous())
    return matrix(weight), row(bias), scale, softcap, seed_column, matrix(banned)


def table_fields(tables: Tables) -> tuple[Any, ...]:
    return *projection_fields(tables.weight, tables.bias, tables.options), matrix(tables.embedding)
