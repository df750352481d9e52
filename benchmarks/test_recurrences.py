"""The GRU and the attention decoder, forward and backward."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import aelfast
from aelfast.doctor.timing import Work
from benchmarks import inputs, stock
from benchmarks.harness import Contest
from benchmarks.inputs import forward_and_backward

STEPS = 30


def _outputs(module: nn.Module, sequences: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return module(sequences)[0]
    return module(pack_padded_sequence(sequences, lengths, enforce_sorted=False))[0].data


@pytest.mark.parametrize(
    ("rows", "steps", "width", "hidden", "uneven", "target"),
    [
        pytest.param(*case, id="{} rows of {} steps, {} to {}".format(*case) + ", packed" * case[4])
        for case in [
            (128, 30, 300, 200, False, 1.5),
            (128, 30, 300, 200, True, 0.95),
            (1, 1, 300, 200, False, 0.95),
            (1, 50, 77, 131, False, 0.95),
            (8, 20, 1024, 1024, False, 0.95),
            (512, 20, 512, 512, False, 0.95),
        ]
    ],
)
def test_gru(
    contest: Contest, rows: int, steps: int, width: int, hidden: int, uneven: bool, target: float
) -> None:
    lengths = inputs.lengths(rows, steps) if uneven else None

    def work(kind: type[nn.Module], dtype: torch.dtype) -> Work:
        module = kind(width, hidden, device=contest.device, dtype=dtype)
        sequences = torch.randn(steps, rows, width, device=contest.device, dtype=dtype)
        return forward_and_backward(_outputs, [module, sequences, lengths], [sequences, *module.parameters()])

    contest(
        work(aelfast.nn.GRU, contest.dtype),
        {"torch.nn.GRU": work(nn.GRU, contest.dtype)},
        plain=work(nn.GRU, torch.float32),
        target=target,
        gpu_target=2 if target > 1 else None,
        on_gpu=dict,
        flops=18 * (rows * steps if lengths is None else int(lengths.sum())) * hidden * (width + hidden),
    )


def stock_attention(
    step: Callable[..., tuple[Tensor, Tensor]],
    module: nn.Module,
    fed: Tensor,
    state: Tensor,
    encoded: Tensor,
    lengths: Tensor,
) -> Tensor:
    keys, padding = module.key(encoded), torch.arange(encoded.shape[1], device=fed.device) >= lengths[:, None]
    outputs = []
    for column in fed.unbind(1):
        state, context = step(module, column, state, keys, encoded, padding)
        outputs.append(torch.cat([state, context], 1))
    return torch.stack(outputs, 1)


def _our_attention(module: nn.Module, fed: Tensor, state: Tensor, encoded: Tensor, lengths: Tensor) -> Tensor:
    return torch.cat(module(fed, state, module.prepare(encoded, lengths)), 2)


@pytest.mark.parametrize(
    ("rows", "steps", "target"),
    [pytest.param(32, 24, 2, id="32 rows of 24 steps"), pytest.param(5, 61, 0.95, id="5 rows of 61 steps")],
)
def test_attention_decoder(contest: Contest, rows: int, steps: int, target: float) -> None:
    """Every row runs every step and attends to every position, so that neither side has work to skip."""

    def work(function: Callable[..., Tensor], dtype: torch.dtype = contest.dtype) -> Work:
        module = aelfast.nn.AttentionGRU(50, 256, 512, 256).to(contest.device, dtype)
        shapes = (rows, steps, 50), (rows, 256), (rows, steps, 512)
        tensors = [torch.randn(shape, device=contest.device, dtype=dtype) for shape in shapes]
        lengths = torch.full((rows,), steps, device=contest.device)
        return forward_and_backward(function, [module, *tensors, lengths], [*tensors, *module.parameters()])

    eager = partial(stock_attention, stock.attention_step)
    contest(
        work(_our_attention),
        {
            "eager": work(eager),
            "compiled": work(partial(stock_attention, torch.compile(stock.attention_step))),
        },
        plain=work(eager, torch.float32),
        target=target,
        on_gpu=dict,
        flops=6 * rows * steps * (768 * (50 + 512 + 256) + 256 * (256 + 512)),
    )
