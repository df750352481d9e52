"""Launches compiled Triton kernels directly, and lays tensors out as they expect.

Triton's own launch inspects every argument to find the kernel, which takes longer than a small sweep runs.
Here a kernel depends only on its constants and its tensors' dtypes: every tensor is aligned to 16 bytes, and
nothing is assumed about a number.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from aelfast.kernels.gpu import sass
from aelfast.kernels.gpu.matrices import COPIED, copy_matrix

# Kernels stay here for good: a CUDA graph may hold their code.
_LOADED: dict[tuple[Any, ...], Any] = {}
_LOADING = threading.Lock()
_TOGETHER: dict[Any, int] = {}


def together(blocks: int) -> Callable[[Any], Any]:
    """Decorates a kernel that waits on memory: its registers are to let `blocks` share a processor.

    Not on sm_120, where ptxas reads further ahead and would spill.
    """

    def note(kernel: Any) -> Any:
        _TOGETHER[kernel.fn] = blocks
        return kernel

    return note


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tensors: Sequence[Tensor | None],
    numbers: tuple[float | None, ...],
    constants: tuple[Any, ...] = (),
    warps: int = 4,
) -> None:
    """Queue `kernel(*tensors, *numbers, *constants)` on the current stream of the first tensor's device."""
    active, device = driver.active, tensors[0].get_device()  # type: ignore[union-attr]
    if device != active.get_current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, tensors, numbers, constants, warps)
    dtypes = [tensor if tensor is None else tensor.dtype for tensor in tensors]
    pointers = [tensor if tensor is None else tensor.data_ptr() for tensor in tensors]
    compiled = load(kernel, device, dtypes, numbers, constants, warps)
    # The Nones stand for Triton's profiling hooks and their metadata.
    return compiled.run(
        grid[0], grid[1], 1, active.get_current_stream(device), compiled.function, compiled.packed_metadata,
        None, None, None, *pointers, *numbers, *constants,
    )  # fmt: skip


def load(
    kernel: Any,
    device: int,
    dtypes: Sequence[torch.dtype | None],
    numbers: tuple[float | None, ...],
    constants: tuple[Any, ...],
    warps: int,
) -> Any:
    """Triton's CompiledKernel, ready to run on `device`. Of `numbers`, only the types matter."""
    key = kernel.fn, device, warps, constants, *dtypes, *map(type, numbers)
    compiled = _LOADED.get(key)
    if compiled is None:
        with _LOADING, torch.cuda.device(device):
            compiled = _compile(kernel, [*dtypes, *map(_ordinary, numbers), *constants], warps)
            compiled._init_handles()
            _LOADED[key] = compiled
    return compiled


def _ordinary(number: float | None) -> float | None:
    """A number of the same kind. Triton would specialise a kernel on a 1, or on a multiple of 16."""
    return None if number is None else 3 if isinstance(number, int) else 3.0


def _compile(kernel: Any, arguments: Sequence[Any], warps: int) -> Any:
    # Without a limit, ptxas picks a lower one of its own, and spills to keep it.
    blocks = _TOGETHER.get(kernel.fn, 1) if driver.active.get_current_target().arch < 120 else 1
    registers = min(255, 256 // (warps * blocks) * 8)
    compile_with = partial(kernel.warmup, *arguments, grid=(1,), num_warps=warps, maxnreg=registers)
    compiled = compile_with()
    if "wgmma" not in compiled.asm["ptx"] or not sass.faults(sass.disassemble(compiled.asm["cubin"])):
        return compiled
    warnings.warn(
        f"Triton's assembler makes wrong code of aelfast's {compiled.name} at these widths, so it runs "
        "unoptimised. A newer Triton may be faster.",
        stacklevel=2,
    )
    return compile_with(ptx_options="--opt-level 0")


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned to 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def streamable(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix` as `dtype` with rows that can be copied asynchronously: itself if it can be, else a copy."""
    width, (stride, step) = matrix.shape[1], matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and stride % 2 == 0 and width % 2 == 0
    if matrix.dtype == dtype and step == 1 and aligned and width <= stride:
        return matrix
    return with_width(matrix, width + -width % 8, dtype)[:, :width]


def with_width(matrix: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A copy of `matrix` as `dtype`, cut or padded with zeros to `width` columns."""
    count, copy = matrix.shape[0], matrix.new_empty((matrix.shape[0], width), dtype=dtype)
    grid = -(-count * width // COPIED.value), 1
    launch(copy_matrix, grid, (copy, dense(matrix)), (count,), (width, matrix.shape[1]))
    return copy


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
