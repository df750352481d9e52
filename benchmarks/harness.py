"""Times our code against its rivals in interleaved rounds, and records ratios, floors and memory."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from aelfast import kernels
from aelfast.ops.linear import linear
from benchmarks import gpu_rivals

Work = Callable[[], Any]

SECONDS_A_CONTEST = 4.0


def seconds(work: Work, device: torch.device) -> float:
    synchronise = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def fastest(work: Work, device: torch.device, budget: float = 0.4) -> float:
    """The best of at least two runs. The first may compile, and does not count against the budget."""
    times = [seconds(work, device), seconds(work, device)]
    while sum(times[1:]) < budget and len(times) < 30:
        times.append(seconds(work, device))
    return min(times)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The better of torch's matmul and ours: on some processors torch's is far from the hardware's peak."""
    size = 8192 if device.type == "cuda" else 2048
    square = torch.randn(size, size, device=device).to(dtype)
    return (
        2
        * size**3
        / min(fastest(work, device) for work in (lambda: square @ square.T, lambda: linear(square, square)))
    )


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes read a second."""
    data = torch.randn(1 << 27, device=device)
    return data.nbytes / fastest(data.sum, device)


def peak_megabytes(work: Work, device: torch.device) -> float | None:
    """The most memory that `work` holds beyond what was held before it. On a CPU it needs glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return None

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    work()
    return (high_water() - before) / 1e6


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

    def __init__(self, benchmark: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.benchmark, self.device, self.dtype = benchmark, device, dtype

    def shortlist(self, heats: Mapping[str, Work]) -> list[str]:
        """The two fastest on a short form of work that is slow in full. A GPU has time for them all."""
        if self.device.type == "cuda":
            return list(heats)
        return sorted(heats, key=lambda name: fastest(heats[name], self.device))[:2]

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
    ) -> None:
        """Record `ours` against the fastest of `rivals`, which run at the same dtype.

        `plain` is eager float32. The floor comes from the `flops` and the bytes of `traffic` that any dense
        method needs. `on_gpu` makes the rivals that only a GPU has, and lets both sides run as CUDA graphs.
        """
        device, eager, notes = self.device, {"ours": ours, **rivals}, {}
        if device.type == "cuda" and on_gpu:
            eager |= (more := on_gpu())
            ours, rivals, notes = gpu_rivals.enter(ours, rivals, more, partial(fastest, device=device))
        trials = {name: fastest(work, device) for name, work in rivals.items()}
        best = min(trials, key=lambda name: trials[name])
        rounds = max(5, min(200, int(SECONDS_A_CONTEST / (trials[best] + fastest(ours, device)))))
        theirs: list[float] = []
        self.benchmark.pedantic(
            lambda: seconds(ours, device),
            setup=lambda: theirs.append(seconds(rivals[best], device)),
            rounds=rounds,
        )
        if self.benchmark.disabled:
            return
        mine = self.benchmark.stats.stats.data
        median = statistics.median(mine)
        low, _, high = statistics.quantiles([rival / our for rival, our in zip(theirs, mine, strict=True)])
        floor = max(flops and flops / peak_flops(device, self.dtype), traffic and traffic / bandwidth(device))
        self.benchmark.extra_info.update(
            speedup=statistics.median(theirs) / median,
            quartiles=[low, high],
            target=gpu_target if device.type == "cuda" and gpu_target else target,
            ms=median * 1e3,
            rival=best,
            rival_ms=statistics.median(theirs) * 1e3,
            trials_ms={name: taken * 1e3 for name, taken in trials.items()},
            speedup_over_plain=fastest(plain, device) / median if plain else None,
            share_of_floor=floor / median or None,
            megabytes=peak_megabytes(eager["ours"], device),
            rival_megabytes=peak_megabytes(eager[best.removesuffix(gpu_rivals.GRAPHED)], device),
            dtype=str(self.dtype).removeprefix("torch."),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            back_end=kernels.describe(device),
            torch=torch.__version__,
            **notes,
        )
