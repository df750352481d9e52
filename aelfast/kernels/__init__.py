"""The one place that chooses a back end. AELFAST_BACKEND=reference forces plain PyTorch.

The `takes_*` functions read constants only, so that torch.compile can trace them.
"""

import operator
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from aelfast.kernels import chunked, exporting, parts, rules
from aelfast.kernels.gpu import capture, health, limits
from aelfast.kernels.interface import PLAIN, Options, PackedSweeps, Recurrences, Sweeps

# After torch's import, so that the C++ module shares torch's OpenMP threads.
NATIVE_FAULT, CUDA_FAULT = map(parts.extension_fault, ("aelfast._cpu", "aelfast._cuda"))
TRITON_FAULT = parts.triton_fault()
HAS_NATIVE, HAS_CUDA, HAS_TRITON = NATIVE_FAULT is None, CUDA_FAULT is None, TRITON_FAULT is None

if HAS_NATIVE:
    from aelfast.kernels import native

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _fusing(dtype: torch.dtype) -> bool:
    choice = os.environ.get("AELFAST_BACKEND") or "auto"
    if choice not in ("auto", "reference"):
        raise ValueError(f"AELFAST_BACKEND must be 'auto' or 'reference', not {choice!r}")
    return choice == "auto" and dtype in _FUSED_DTYPES and not exporting.to_onnx()


def _native(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and _fusing(dtype) and HAS_NATIVE


def _cuda(device: torch.device, dtype: torch.dtype, part: str) -> bool:
    return device.type == "cuda" and _fusing(dtype) and _works(part, device.index)


def _works(part: str, device: int) -> bool:
    """Whether one of `health.PARTS` is installed, and right on that card."""
    installed = {health.SWEEPS: HAS_TRITON, health.SCAN: HAS_CUDA}.get(part, HAS_TRITON and HAS_CUDA)
    return installed and _from_ampere_on(device) and health.works(part, device)


@cache
def _from_ampere_on(device: int) -> bool:
    return torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 8


def has_hopper_sweeps(device: int) -> bool:
    """For a card of that family."""
    return _works(health.HOPPER, device)


def _rollout_fits(device: int, dtype: torch.dtype, hidden: int, width: int) -> bool:
    return _works(health.SCAN, device) and _gpu("recurrences").takes_rollout(device, dtype, hidden, width)


def _cpu_multiplies_int8() -> bool:
    return native.multiplies_int8()


# torch.compile calls these for their answers, and does not trace them. Its own decorator is slow to import.
for _function in (_works, _rollout_fits, _cpu_multiplies_int8):
    vars(_function)["_dynamo_marked_constant"] = True


@cache
def _gpu(module: str) -> Any:
    """Importing triton is slow, so it waits for the first tensor on a GPU."""
    return import_module(f"aelfast.kernels.gpu.{module}")


def sweeps(hidden: Tensor) -> Sweeps:
    """The back end for passes of `hidden` (N, H) over a vocabulary."""
    device, dtype = hidden.device, hidden.dtype
    if _native(device, dtype):
        return native.sweeps
    return _gpu("sweeps") if _cuda(device, dtype, health.SWEEPS) else chunked


def saved_rows(hidden: Tensor, words: int) -> int:
    """How many rows' logits `log_probs` saves for its backward pass, which forms the others again."""
    return rules.saved_rows(hidden, words) if _native(hidden.device, hidden.dtype) else 0


def takes_scan(device: torch.device, dtype: torch.dtype, hidden: int, attention_width: int = 0) -> bool:
    if _native(device, dtype):
        return True
    return limits.takes_scan(dtype, hidden, attention_width) and _cuda(device, dtype, health.SCAN)


def stock_gru_is_faster(data: Tensor, steps: int) -> bool:
    """Whether a GRU has too few steps for our kernels, or on a CPU too many sequences."""
    crowded = data.is_cpu and data.dtype == precision("cpu") and rules.crowds_a_gru(data, steps)
    return crowded or steps < rules.FEWEST_GRU_STEPS


def cudnn_is_faster(data: Tensor, steps: int, hidden: int) -> bool:
    """Whether a GRU on `data` (..., I) is better left to torch."""
    inputs = data.shape[-1]
    return data.is_cuda and not limits.beats_cudnn(data.dtype, steps, data.numel() // inputs, inputs, hidden)


def takes_rollout(
    device: torch.device, dtype: torch.dtype, hidden: int, embedding_width: int, options: Options = PLAIN
) -> bool:
    if _native(device, dtype):
        return True
    return (
        not options.softcap
        and _cuda(device, dtype, health.SWEEPS)
        and _rollout_fits(device.index, dtype, operator.index(hidden), operator.index(embedding_width))
        and _works(health.ROLLOUT, device.index)
    )


def uses_int8(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether 8-bit arithmetic is to be had, and AELFAST_INT8=0 has not turned it off."""
    return _native(device, dtype) and _cpu_multiplies_int8()


def takes_pack(weight: Tensor, tolerance: float | None = None) -> bool:
    """Whether a pack of `weight` saves any work."""
    return rules.packs(weight, tolerance) and uses_int8(weight.device, weight.dtype)


def packed_sweeps() -> PackedSweeps:
    """The back end for tables that `takes_pack` has accepted."""
    return native.packed


def recurrences(device: torch.device) -> Recurrences:
    """The back end for a loop that `takes_scan` or `takes_rollout` has accepted."""
    return native.recurrences if device.type == "cpu" else _gpu("recurrences")


def takes_linear(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the recurrences' batched matmuls run on our kernel, and not on torch's."""
    return _native(device, dtype)


def pads_linear(input: Tensor, outputs: int) -> bool:
    """Whether to pad rows (M, K) to a multiple of 16 bytes, on which cuBLAS is about twice as fast.

    Outside a CUDA graph, the copies' launches cost more than they save unless the product is large.
    """
    if not input.is_cuda or torch.compiler.is_compiling() or input.itemsize != 2:
        return False
    rows, width = input.shape
    if width % 8 == 0 or outputs % 8 or outputs < 384 or rows < 2048 or not input.is_contiguous():
        return False
    return _fusing(input.dtype) and (rows >= 65_536 or capture.launches_are_free())


def takes_adam_rows(table: Tensor) -> bool:
    """Whether a lazy Adam's row update runs on our kernel, and not in plain PyTorch."""
    return table.dtype == torch.float32 and table.is_contiguous() and _native(table.device, table.dtype)


def takes_adam(table: Tensor) -> bool:
    """Whether dense Adam is quicker on our kernel, which takes a launch for each tensor, than on torch's."""
    whole = table.is_contiguous() and not (table.numel() % 4 or table.storage_offset() % 4)
    large = table.dtype == torch.float32 and table.numel() >= limits.FEWEST_ADAM_ENTRIES
    return whole and large and _cuda(table.device, table.dtype, health.SWEEPS)


def precision(device: torch.device | str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, else float32."""
    device = torch.device(device)
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_properties(device).major >= 8
    else:
        has_bf16 = device.type == "cpu" and HAS_NATIVE and native.multiplies_bf16()
    return torch.bfloat16 if has_bf16 else torch.float32


def tolerance(device: torch.device, asked: str = "auto") -> float | None:
    """That of the trainer's and the Bot's packed tables, when the precision was `asked` for by name."""
    return rules.AUTO_TOLERANCE if asked == "auto" and precision(device) == torch.float32 else None


def describe_precision(device: torch.device, dtype: torch.dtype, tolerance: float | None) -> str:
    """`dtype`, and whether 8-bit arithmetic goes with it."""
    name = str(dtype).removeprefix("torch.")
    if not (uses_int8(device, dtype) and rules.tolerances(dtype, tolerance)[0]):
        return name
    return f"{name} with int8 for rare words (AELFAST_INT8=0 turns it off)"


def describe(device: torch.device | str) -> str:
    """A few words on the back end that `device` gets."""
    device = torch.device(device)
    if _native(device, torch.float32):
        return f"native ({native.instruction_set()}, threads: {native.threads()})"
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    names = ("Triton", health.SWEEPS), ("CUDA", health.SCAN)
    return " and ".join(name for name, part in names if _cuda(device, torch.float32, part)) or "plain PyTorch"


def scaled(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor times a one-element `factor`, rounded to `dtype`, in one pass."""
    if _native(tensor.device, tensor.dtype):
        return native.scaled(tensor, float(factor), dtype)
    out = torch.empty_like(tensor, dtype=dtype)
    if _triton_scales(tensor, factor):
        return _gpu("around_loss").scale(tensor, factor, out)
    return torch.mul(tensor, factor, out=out)


def target_weigher(hidden: Tensor) -> Callable[..., tuple[Tensor, Tensor, Tensor]] | None:
    """A kernel that checks and weighs a loss's targets, where launching torch's ops for it takes longer."""
    return _gpu("around_loss").weigh_targets if _cuda(hidden.device, hidden.dtype, health.SWEEPS) else None


def scale_in_place(tensor: Tensor, factor: Tensor) -> Tensor:
    """A contiguous tensor, multiplied by a one-element `factor`. A factor of 1 takes no pass."""
    if factor.is_cpu:
        return tensor if factor.item() == 1 else tensor.mul_(factor)
    return (
        _gpu("around_loss").scale(tensor, factor) if _triton_scales(tensor, factor) else tensor.mul_(factor)
    )


def _triton_scales(tensor: Tensor, factor: Tensor) -> bool:
    return (
        factor.is_cuda and tensor.data_ptr() % 16 == 0 and _cuda(tensor.device, tensor.dtype, health.SWEEPS)
    )
