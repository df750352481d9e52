"""Time the papers' Triton sweeps in every tiling that fits this GPU, best guess first, and on cuBLAS."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from aelfast.doctor import checks, timing
from aelfast.kernels.gpu import hopper, sweeps, tilings
from aelfast.kernels.interface import PLAIN, Tables

WORDS, HIDDEN, WIDTH = 150_000, 200, 300
REPEATS = 20  # Calls between two waits for the device.

Sweep = Callable[[], Tensor]


def passes(device: torch.device) -> Iterator[tuple[str, Sweep]]:
    problem = (
        checks.seeded(4096, WORDS, HIDDEN, WIDTH, 1, zipf=1.0)
        .to(device, torch.bfloat16)
        .requires_grad_(False)
    )
    tables = Tables(problem.weight, problem.embedding.weight, problem.bias)

    def forward(rows: int) -> Tensor:
        return sweeps.soft_embed(problem.hidden[:rows], tables).expected

    def backward(rows: int, soft: object) -> Tensor:
        needs = True, False, False, False
        return sweeps.soft_embed_backward(
            problem.hidden[:rows], tables, soft, problem.sequences[:rows, 0], needs
        )[0]

    def loss(rows: int) -> Tensor:
        rows_of = problem.numbers()[:rows] % WORDS, torch.ones(rows, device=device)
        return sweeps.cross_entropy(
            problem.hidden[:rows], problem.weight, problem.bias, PLAIN, *rows_of, 0.0, [True] * 3
        )[2][1]

    for rows in (64, 256):
        yield f"embedding, {rows} rows", partial(forward, rows)
        yield (
            f"its gradient, {rows} rows",
            partial(backward, rows, sweeps.soft_embed(problem.hidden[:rows], tables)),
        )
    for rows in (1024, 4096):
        yield f"loss and gradients, {rows} rows", partial(loss, rows)
    yield (
        "top 10, 320 rows",
        lambda: sweeps.topk(problem.hidden[:320], problem.weight, problem.bias, PLAIN, 10)[0],
    )


def trials(sweep: Sweep, device: torch.device) -> Iterator[tuple[str, float, float]]:
    """Each tiling, its microseconds, and how far its result lies from the first one's."""
    with mock.patch.object(tilings, "candidates", wraps=tilings.candidates) as asked:
        tilings.plan.cache_clear()
        first = sweep().double()
    for tiling in [*tilings.candidates(*asked.call_args_list[0].args), None]:
        with mock.patch.object(tilings, "candidates", return_value=[tiling] if tiling else []):
            tilings.plan.cache_clear()
            gap = checks.largest_error([sweep().double()], [first])
            seconds = timing.alone(lambda: [sweep().shape for _ in range(REPEATS)], device) / REPEATS
        yield str(tiling or "cuBLAS"), seconds * 1e6, gap
    tilings.plan.cache_clear()


@mock.patch.object(hopper, "plan", lambda *_: None)  # Its kernels have one tiling.
def main(device: torch.device) -> None:
    wrong = 0
    for name, sweep in passes(device):
        print(name)
        for tiling, microseconds, gap in trials(sweep, device):
            agrees = gap <= checks.ALLOWED[torch.bfloat16]
            wrong += not agrees
            print(f"  {tiling:62}{microseconds:9.1f} µs  {gap:.1e}{'' if agrees else '  WRONG'}", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(torch.device("cuda", 0))
