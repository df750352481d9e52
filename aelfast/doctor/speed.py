"""The headline shapes, ours against stock eager PyTorch at one dtype: timed, and held to float64."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import aelfast
from aelfast import kernels
from aelfast.doctor import checks, timing
from aelfast.doctor.checks import Problem
from aelfast.kernels import reference
from aelfast.kernels.interface import FEW_ROWS

STEPS, SECONDS_A_CASE, HEAP_BYTES = 30, 2.0, 2 << 30
# Float64 is slow, so errors come from fewer rows and steps. These still take the kernels that are timed.
CHECKED_ROWS, CHECKED_STEPS = FEW_ROWS + 8, 3


class Shape(NamedTuple):
    words: int
    hidden: int
    width: int


PAPER, LANGUAGE_MODEL = Shape(150_000, 200, 300), Shape(50_257, 768, 8)

Program = Callable[[int, int], Tensor]  # It takes a number of rows and of steps.


def _embedding(p: Problem, stock: bool) -> Program:
    op = reference.approximate_embedding if stock else aelfast.approximate_embedding
    return lambda rows, _: op(p.hidden[:rows], p.weight, p.embedding.weight, p.bias)


def _decoder(p: Problem, stock: bool, packed: bool = False) -> Program:
    def loop(fed: Tensor, state: Tensor, steps: int) -> Tensor:
        outputs = []
        for _ in range(steps):
            state = p.decoder.cell(fed, state)
            outputs.append(
                fed := reference.approximate_embedding(state, p.weight, p.embedding.weight, p.bias)
            )
        return torch.stack(outputs, 1)

    decoder = loop if stock else p.decoder.packed() if packed else p.decoder
    return lambda rows, steps: decoder(p.sequences[:rows, 0], p.hidden[:rows], steps)


def _loss(p: Problem, stock: bool) -> Program:
    target = p.numbers()
    if stock:
        return lambda rows, _: F.cross_entropy(F.linear(p.hidden[:rows], p.weight, p.bias), target[:rows])
    return lambda rows, _: aelfast.linear_cross_entropy(
        p.hidden[:rows], p.weight, target[:rows], linear_bias=p.bias
    )


def _top_10(p: Problem, stock: bool) -> Program:
    if stock:
        return lambda rows, _: F.linear(p.hidden[:rows], p.weight, p.bias).log_softmax(1).topk(10).values
    return lambda rows, _: aelfast.linear_topk(p.hidden[:rows], p.weight, 10, p.bias)[0]


def _gru(p: Problem, stock: bool) -> Program:
    gru = partial(nn.GRU.forward, p.gru) if stock else p.gru
    return lambda rows, steps: gru(p.sequences[:rows, :steps])[0]


class Case(NamedTuple):
    name: str
    program: Callable[[Problem, bool], Program]
    rows: int
    learned: tuple[str, ...]  # The parameters that get gradients, by the start of their names.


CASES = {
    PAPER: [
        Case("approximate_embedding", _embedding, 64, ("hidden",)),
        Case(f"nn.AELDecoder, {STEPS} steps", _decoder, 64, ("hidden", "decoder.cell")),
        Case("the same, packed", partial(_decoder, packed=True), 64, ("hidden", "decoder.cell")),
        Case("linear_cross_entropy", _loss, 1024, ("hidden", "weight", "bias")),
        Case("linear_topk, k=10, forward", _top_10, 320, ()),
        Case(f"nn.GRU, {STEPS} steps", _gru, 128, ("gru",)),
    ],
    LANGUAGE_MODEL: [Case("linear_cross_entropy", _loss, 1024, ("hidden", "weight", "bias"))],
}


class Row(NamedTuple):
    case: Case
    error: float
    stock_error: float
    race: timing.Race

    @property
    def accurate(self) -> bool:
        return self.error <= max(2 * self.stock_error, 1e-5)


def measure(shape: Shape, device: torch.device) -> Iterator[Row]:
    """The cases of `shape`, in the precision that training takes on `device`."""
    problem = checks.seeded(max(case.rows for case in CASES[shape]), *shape, STEPS, zipf=1.0)
    problem = problem.to(device, kernels.precision(device))
    exact = copy.deepcopy(problem).double()
    for case in CASES[shape]:
        for each in (problem, exact):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(name.startswith(case.learned))
        ours, stock = (case.program(problem, is_stock) for is_stock in (False, True))
        small = min(case.rows, CHECKED_ROWS), CHECKED_STEPS
        truth = checks.results(case.program(exact, True)(*small), exact)
        errors = [
            checks.largest_error(checks.results(each(*small), problem), truth) for each in (ours, stock)
        ]
        works = [_work(partial(each, case.rows, STEPS), problem) for each in (ours, stock)]
        yield Row(
            case, errors[0], errors[1], timing.race(works[0], {"eager": works[1]}, device, SECONDS_A_CASE)
        )


def _work(forward: Callable[[], Tensor], problem: Problem) -> timing.Work:
    learned = [parameter for parameter in problem.parameters() if parameter.requires_grad]
    if not learned:
        return forward
    upstream = checks.upstream(forward())
    return lambda: torch.autograd.grad(forward(), learned, upstream)
