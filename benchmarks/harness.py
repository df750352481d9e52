"""Races our code against its rivals, and records ratios, floors and memory."""

import ctypes
import platform
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch

from aelfast import kernels
from aelfast.doctor import conditions
from aelfast.doctor.timing import Race, Work, alone, race
from aelfast.ops.linear import linear
from benchmarks import gpu_rivals

_PR_SET_THP_DISABLE = 41  # See prctl(2).
GPU_BUDGET_DIVISOR = 5  # Its calls are a hundred times shorter.


def _peak_budget(device: torch.device) -> float:
    return 0.03 if device.type == "cuda" else 0.4


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The better of torch's matmul and ours: on some processors torch's is far from the hardware's peak."""
    size = 8192 if device.type == "cuda" else 2048
    square = torch.randn(size, size, device=device).to(dtype)
    products = lambda: square @ square.T, lambda: linear(square, square)
    return 2 * size**3 / min(alone(work, device, _peak_budget(device)) for work in products)


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes read a second."""
    data = torch.randn(1 << 27, device=device)
    return data.nbytes / alone(data.sum, device, _peak_budget(device))


def peak_megabytes(work: Work, device: torch.device) -> float | None:
    """The most memory that `work` holds beyond what was held before it. On a CPU it needs glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if not conditions.GLIBC:
        return None

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    if kernels.HAS_NATIVE:
        kernels.native.empty_cache()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    # In huge pages, each small tensor could count as 2 MB.
    libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        work()
        return (high_water() - before) / 1e6
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
        libc.malloc_trim(0)


def figures(result: Race, target: float, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """What every record holds: a race's outcome, and what it ran on."""
    on_cpu = device.type == "cpu"
    return {
        "speedup": result.speedup,
        "spread": list(result.spread),
        "target": target,
        "ms": result.ours * 1e3,
        "rival": result.rival,
        "rival_ms": result.theirs * 1e3,
        "rival_interleaved_ms": median(result.rival_rounds) * 1e3,
        "alone_ms": {name: taken * 1e3 for name, taken in result.trials.items()},
        "rounds": len(result.our_rounds),
        "dtype": str(dtype).removeprefix("torch."),
        "device": "cpu" if on_cpu else torch.cuda.get_device_name(device),
        "back_end": kernels.describe(device),
        "instruction_set": kernels.native.instruction_set() if on_cpu and kernels.HAS_NATIVE else None,
        "threads": torch.get_num_threads(),
        "huge_pages": conditions.has_huge_pages(),
        "versions": {
            "Python": platform.python_version(),
            "torch": torch.__version__,
            **({"Triton": version("triton")} if kernels.HAS_TRITON and not on_cpu else {}),
        },
    }


class Tally:
    """Counts the dense work that a program's vocabulary ops need, for its floor."""

    def __init__(self) -> None:
        self.flops = self.traffic = 0

    def counting(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """`op` takes rows, and then its tables among its other arguments."""

        def counted(hidden: torch.Tensor, *rest: Any, **named: Any) -> Any:
            for table in (each for each in rest if isinstance(each, torch.Tensor) and each.dim() == 2):
                passes = 1 + torch.is_grad_enabled() * (hidden.requires_grad + table.requires_grad)
                self.flops += 2 * passes * len(hidden) * table.numel()
                self.traffic += passes * table.nbytes
            return op(hidden, *rest, **named)

        return counted


class Contest:
    """The `contest` fixture."""

    def __init__(
        self,
        benchmark: Any,
        device: torch.device,
        dtype: torch.dtype,
        with_plain: bool,
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.benchmark, self.device, self.dtype, self.with_plain = benchmark, device, dtype, with_plain
        self.turn = turn

    def shortlist(self, heats: Mapping[str, Work]) -> list[str]:
        """The two fastest on a short form of work that is slow in full. A GPU has time for them all."""
        if self.device.type == "cuda":
            return list(heats)
        return sorted(heats, key=lambda name: alone(heats[name], self.device))[:2]

    def __call__(
        self,
        ours: Work,
        rivals: Mapping[str, Work],
        *,
        target: float,
        gpu_target: float | None = None,
        on_gpu: Callable[[], Mapping[str, Work]] | None = None,
        plain: Work | None = None,
        flops: float = 0,
        traffic: float = 0,
        budget: float = 4.0,
    ) -> None:
        """Record `ours` against the fastest of `rivals`, which run at the same dtype.

        `plain` is eager float32. `on_gpu` makes the rivals that only a GPU has, and lets both sides run as
        CUDA graphs.
        """
        device, eager, notes = self.device, {"ours": ours, **rivals}, {}
        if device.type == "cuda":
            target, budget = gpu_target or target, budget / GPU_BUDGET_DIVISOR
            if on_gpu:
                eager |= (more := on_gpu())
                ours, rivals, notes = gpu_rivals.enter(ours, rivals, more, device)
            for work in (ours, *rivals.values(), *([plain] if plain and self.with_plain else [])):
                work()  # It may compile, which needs no turn.
            torch.cuda.empty_cache()
        with self.turn():
            result = race(ours, rivals, device, budget)
            self.record(result, target, flops, traffic)
            if notes:
                best = min(taken for name, taken in result.trials.items() if name in eager)
                notes["speedup_without_graphs"] = best / alone(eager["ours"], device, budget / 10)
            self.benchmark.extra_info.update(
                speedup_over_plain=alone(plain, device) / result.ours if plain and self.with_plain else None,
                megabytes=peak_megabytes(eager["ours"], device),
                rival_megabytes=peak_megabytes(eager[result.rival.removesuffix(gpu_rivals.GRAPHED)], device),
                **notes,
            )

    def record(self, result: Race, target: float, flops: float = 0, traffic: float = 0) -> None:
        """The floor comes from the `flops` and the bytes of `traffic` that any dense method needs."""
        device = self.device
        floor = max(flops and flops / peak_flops(device, self.dtype), traffic and traffic / bandwidth(device))
        self.benchmark.extra_info.update(
            figures(result, target, device, self.dtype), share_of_floor=floor / result.ours or None
        )
        self.benchmark.pedantic(lambda: None)  # pytest-benchmark saves only the tests that have called it.
