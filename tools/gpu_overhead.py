"""The host's time for an eager approximate_embedding, forward and backward, with the launches stubbed.

It needs no GPU: the kernels are compiled for an H100, and take CPU tensors.
Run `python -m tools.gpu_overhead`.
"""

import time
from collections.abc import Callable
from statistics import median

import pytest
import torch

import aelfast
from aelfast.kernels import reference
from tests.accuracy import problem
from tests.gpu.compiler import CARDS, Driver, compiling, send_the_cpu_to_triton

CALLS, ROUNDS = 200, 41


def microseconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        work()
    return (time.thread_time() - start) / CALLS * 1e6


def training(op: Callable[..., torch.Tensor], *sizes: int) -> Callable[[], object]:
    hidden, *tables = problem(*sizes, dtype=torch.bfloat16)
    hidden.requires_grad_()
    grad = torch.ones(sizes[0], sizes[3], dtype=torch.bfloat16)
    return lambda: torch.autograd.grad(op(hidden, *tables), hidden, grad)


def main() -> None:
    torch.set_num_threads(1)
    # One row, and for stock one word, so that what torch computes on the CPU takes no time.
    works = {
        "aelfast": training(aelfast.approximate_embedding, 1, 8192, 200, 300),
        "stock": training(reference.approximate_embedding, 1, 1, 1, 1),
    }
    with pytest.MonkeyPatch.context() as patch, compiling(CARDS["sm_90"]) as kernels:
        patch.setattr(Driver, "launcher_cls", lambda *_: lambda *_: None)
        send_the_cpu_to_triton(patch)
        rounds = [[microseconds(work) for work in works.values()] for _ in range(ROUNDS)]
    assert {"forward_sweep", "backward_sweep"} <= {kernel.name for kernel in kernels.values()}
    for name, times in zip(works, zip(*rounds, strict=True), strict=True):
        print(
            f"{name}: {median(times):.0f} µs, the median of {ROUNDS} rounds; the best took {min(times):.0f}"
        )


if __name__ == "__main__":
    main()
