"""The soft rollout, forward and backward, on plain and on packed tables."""

import copy
from collections.abc import Callable
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import aelfast
from aelfast import kernels
from aelfast.doctor.timing import Work
from benchmarks import gpu_rivals, inputs, stock
from benchmarks.harness import Contest
from benchmarks.inputs import Shape, cases, forward_and_backward

STEPS = 30


def stock_rollout(
    embed: Callable[..., Tensor], decoder: nn.Module, fed: Tensor, state: Tensor, steps: int
) -> Tensor:
    outputs = []
    for _ in range(steps):
        state = decoder.cell(fed, state)
        noisy = state + decoder.noise_std * torch.randn_like(state)
        fed = embed(noisy, decoder.projection.weight, decoder.embedding.weight, decoder.projection.bias)
        outputs.append(fed)
    return torch.stack(outputs, 1)


def frozen_decoder(shape: Shape, device: torch.device, dtype: torch.dtype) -> nn.Module:
    _, weight, embedding, bias = inputs.tables(shape, device, dtype)
    projection = nn.Linear(shape.hidden, shape.words, device="meta")
    projection.weight, projection.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    cell = nn.GRUCell(shape.width, shape.hidden, device=device, dtype=dtype)
    return aelfast.nn.AELDecoder(cell, projection, nn.Embedding.from_pretrained(embedding), 0.1**0.5)


def _race(
    contest: Contest, decoder: nn.Module, state: Tensor, packed: bool, target: float, steps: int = STEPS
) -> None:
    if packed and contest.device.type != "cpu":
        pytest.skip("only a CPU packs its tables")
    weight, embedding = decoder.projection.weight, decoder.embedding.weight

    def work(function: Callable[..., Tensor], decoder: nn.Module, steps: int = steps) -> Work:
        like = decoder.cell.weight_hh
        fed, start = (
            embedding[inputs.word_ids(len(embedding), len(state))].to(like),
            state.to(like, copy=True),
        )
        return forward_and_backward(
            function, [decoder, fed, start, steps], [start, *decoder.cell.parameters()]
        )

    def on_gpu() -> dict[str, Work]:
        return {
            name: work(partial(stock_rollout, gpu_rivals.on_padded_tables(embed, weight, embedding)), decoder)
            for name, embed in gpu_rivals.embedders().items()
        }

    rivals = {name: partial(stock_rollout, embed) for name, embed in stock.embedders(len(weight)).items()}
    finalists = contest.shortlist({name: work(rival, decoder, 3) for name, rival in rivals.items()})
    contest(
        work(
            nn.Module.__call__,
            decoder.packed(tolerance=kernels.tolerance(contest.device)) if packed else decoder,
        ),
        {name: work(rivals[name], decoder) for name in finalists},
        plain=work(rivals["eager"], copy.deepcopy(decoder).float()) if len(state) <= 64 else None,
        target=target,
        gpu_target=2 if target > 1 else None,
        on_gpu=on_gpu,
        flops=4 * steps * len(state) * (weight.numel() + embedding.numel()),
        traffic=2 * steps * (weight.nbytes + embedding.nbytes),
    )


@cases((Shape(64), 1.6), (Shape(256), 1.15), (Shape(9, 20_011, 131, 77), 0.95))
def test_rollout(contest: Contest, shape: Shape, target: float) -> None:
    decoder = frozen_decoder(shape, contest.device, contest.dtype)
    _race(contest, decoder, torch.randn(shape.rows, shape.hidden), False, target)


@cases((Shape(64), 4), (Shape(256), 3), (Shape(9, 20_011, 131, 77), 0.95))
def test_packed_rollout(contest: Contest, shape: Shape, target: float) -> None:
    decoder = frozen_decoder(shape, contest.device, contest.dtype)
    _race(contest, decoder, torch.randn(shape.rows, shape.hidden), True, target)


def _trained(contest: Contest, request: pytest.FixtureRequest) -> tuple[nn.Module, Tensor]:
    if not (path := request.config.getoption("--tables")):
        pytest.skip("--tables names no file from benchmarks/real_tables.py")
    tensors, decoder = load_file(path), frozen_decoder(Shape(64), contest.device, contest.dtype)
    state = tensors.pop("state")[:64]
    decoder.load_state_dict(tensors)
    return decoder, state


def test_packed_rollout_on_trained_tables(contest: Contest, request: pytest.FixtureRequest) -> None:
    _race(contest, *_trained(contest, request), True, 4)


@pytest.mark.usefixtures("without_bfloat16")
@pytest.mark.parametrize("tables", ["random tables", "trained tables"])
def test_packed_rollout_of_10_steps_without_bfloat16(
    contest: Contest, request: pytest.FixtureRequest, tables: str
) -> None:
    if tables == "trained tables":
        decoder, state = _trained(contest, request)
    else:
        decoder, state = frozen_decoder(Shape(64), contest.device, contest.dtype), torch.randn(64, 200).tanh()
    _race(contest, decoder, state, True, 3.5, steps=10)
