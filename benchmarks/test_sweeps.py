"""The four ops that sweep the vocabulary."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import aelfast
from aelfast.doctor.timing import Work
from benchmarks import gpu_rivals, stock
from benchmarks.harness import Contest
from benchmarks.inputs import Shape, cases, forward_and_backward, tables, word_ids

CHINESE = {"words": 100_000, "width": 100}


def _embedding(contest: Contest, shape: Shape, target: float, learned: bool) -> None:
    def work(function: Callable[..., Tensor], inputs: list[Tensor]) -> Work:
        return forward_and_backward(function, inputs, inputs if learned else inputs[:1])

    def on_gpu() -> dict[str, Work]:
        padded = [*map(gpu_rivals.pad, inputs[:3]), inputs[3]]
        return {name: work(rival, padded) for name, rival in gpu_rivals.embedders().items()}

    inputs = tables(shape, contest.device, contest.dtype)
    contest(
        work(aelfast.approximate_embedding, inputs),
        {name: work(rival, inputs) for name, rival in stock.embedders(shape.words).items()},
        plain=work(stock.embed, [tensor.detach().float() for tensor in inputs]),
        target=target,
        gpu_target=2 if target == 1.6 else 1.3,
        on_gpu=on_gpu,
        flops=2 * (2 + learned) * shape.rows * shape.words * (shape.hidden + shape.width),
        traffic=(2 + learned) * (inputs[1].nbytes + inputs[2].nbytes),
    )


@cases(
    (Shape(64), 1.6),
    (Shape(64, **CHINESE), 1.6),
    (Shape(1), 1.2),
    (Shape(23, 50_021, 131, 77), 1.2),
    (Shape(100, 260_000, 384, 256), 1.2),
    (Shape(256), 1.1),
    (Shape(256, 50_257, 768, 768), 0.95),
    (Shape(1024, 32_000, 768, 768), 0.95),
    (Shape(8, 2000), 0.95),
)
def test_embedding(contest: Contest, shape: Shape, target: float) -> None:
    _embedding(contest, shape, target, learned=False)


@cases((Shape(64), 1.2), (Shape(500, 30_011, 256, 128), 1.1))
def test_embedding_with_table_gradients(contest: Contest, shape: Shape, target: float) -> None:
    _embedding(contest, shape, target, learned=True)


def _our_loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias)


@cases(
    (Shape(1024), 1.8),
    (Shape(4096, **CHINESE), 1.8),
    (Shape(777, 30_011, 333), 0.95),
    (Shape(1024, 32_000, 2048, 1), 0.95),
    (Shape(16), 0.95),
)
def test_loss(contest: Contest, shape: Shape, target: float) -> None:
    hidden, weight, _, bias = tables(shape, contest.device, contest.dtype)
    inputs, words = [hidden, weight, bias], word_ids(shape.words, shape.rows).to(contest.device)

    def work(function: Callable[..., Tensor], inputs: list[Tensor]) -> Work:
        return forward_and_backward(function, [*inputs, words], inputs)

    contest(
        work(_our_loss, inputs),
        {name: work(rival, inputs) for name, rival in stock.losses(shape.rows, shape.words).items()},
        plain=work(stock.loss, [tensor.detach().float() for tensor in inputs])
        if shape.rows <= 4096
        else None,
        target=target,
        gpu_target=min(target, 1.7),
        on_gpu=lambda: {name: work(*rival) for name, rival in gpu_rivals.losses(*inputs).items()},
        flops=6 * shape.rows * shape.words * shape.hidden,
        traffic=3 * weight.nbytes,
    )


def _choosing(
    contest: Contest, shape: Shape, target: float, ours: Callable[..., object], rivals: stock.Rivals
) -> None:
    hidden, weight, _, bias = tables(shape, contest.device, contest.dtype)

    def on_gpu() -> dict[str, Work]:
        padded = gpu_rivals.pad(hidden), gpu_rivals.pad(weight), bias
        return {f"padded, {name}": partial(rivals[name], *padded) for name in ("eager", "compiled")}

    contest(
        partial(ours, hidden, weight, bias=bias),
        {name: partial(rival, hidden, weight, bias) for name, rival in rivals.items()},
        plain=partial(rivals["eager"], hidden.float(), weight.float(), bias.float()),
        target=target,
        gpu_target=3 if target >= 2 else None,
        on_gpu=on_gpu,
        flops=2 * shape.rows * shape.words * shape.hidden,
        traffic=weight.nbytes,
    )


@cases((Shape(320), 2.5), (Shape(1), 0.95), (Shape(37, 20_011, 131), 0.95))
def test_top_10(contest: Contest, shape: Shape, target: float) -> None:
    rivals = {name: partial(rival, k=10) for name, rival in stock.topks(shape.words).items()}
    _choosing(contest, shape, target, partial(aelfast.linear_topk, k=10), rivals)


@cases((Shape(320), 2), (Shape(1), 0.95), (Shape(37, 20_011, 131), 0.95))
def test_sample(contest: Contest, shape: Shape, target: float) -> None:
    _choosing(contest, shape, target, aelfast.linear_sample, stock.samplers(shape.words))
