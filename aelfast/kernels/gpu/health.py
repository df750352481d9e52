"""Tries each part of the GPU back end on a device's first use, against the plain formula in float64."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import PLAIN, Cell, Tables

# The papers' widths, so that the kernels compiled here are those that most programs go on to use.
ROWS, WORDS, HIDDEN, WIDTH, STEPS = 5, 331, 200, 300, 2
TOO_WIDE = 320  # A loss of this width takes cuBLAS's products.
ALLOWED = (
    4e-2  # A relative error in bfloat16. Roundings stay several times below it, a wrong kernel far above.
)

Pairs = Iterator[tuple[Any, Tensor]]  # What a kernel gave, and what it should have.

FAULTS: dict[tuple[str, int], str | None] = {}  # By part and device.
_CHECKING = threading.Lock()
_TRIAL = threading.local()  # In a thread that tries a part, its name.


def works(part: str, device: int) -> bool:
    """Whether one of `PARTS` is right on `device`. It is not used before that is known."""
    if (part, device) not in FAULTS:
        if hasattr(_TRIAL, "part"):  # One part is tried at a time, beside those that have passed.
            return bool(part == _TRIAL.part)
        if torch.cuda.is_current_stream_capturing():
            return False
        # A new thread has none of the caller's state: autocast, tracers, hooks, grad mode or stream.
        with _CHECKING, ThreadPoolExecutor(1) as pool:
            if (part, device) not in FAULTS:
                fault = FAULTS[part, device] = pool.submit(_fault, part, device).result()
                if fault:
                    message = f"aelfast is not using its {part} on cuda:{device}, and will be slower: {fault}"
                    warnings.warn(message, stacklevel=2)
    return FAULTS[part, device] is None


def _fault(part: str, device: int) -> str | None:
    _TRIAL.part = part
    try:
        with _waiting_allowed():
            pairs = PARTS[part](_Inputs(torch.device("cuda", device)))
            errors = [(found.cpu().double() - exact).norm() / exact.norm() for found, exact in pairs]
    except torch.OutOfMemoryError:  # That says nothing of the kernels.
        raise
    except Exception as error:  # Whatever a driver or a compiler throws is a finding.
        return f"{type(error).__name__}: {error}"
    worst = float(torch.stack(errors).detach().max())
    return None if worst <= ALLOWED else f"a small problem came out with a relative error of {worst:.2g}"


@contextmanager
def _waiting_allowed() -> Iterator[None]:
    """A program may have asked torch to report every wait for the device."""
    with ExitStack() as stack:
        if mode := torch._C._cuda_get_sync_debug_mode():
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode("default")
        yield


class _Inputs:
    """Random bfloat16 tensors that leave torch's own generators alone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, torch.bfloat16)

    def layer(self, outputs: int, inputs: int) -> Tensor:
        return self.normal(outputs, inputs, scale=inputs**-0.5)

    def tables(self) -> Tables:
        return Tables(self.layer(WORDS, HIDDEN), self.normal(WORDS, WIDTH), self.normal(WORDS))


def _exact(
    formula: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor, wanted: int = 1
) -> Sequence[Tensor]:
    """The result, and the gradients of the first `wanted` inputs."""
    *leaves, grad = (each.cpu().double() for each in (*inputs, grad))
    result = formula(*(leaf.requires_grad_(place < wanted) for place, leaf in enumerate(leaves)))
    return result, *torch.autograd.grad(result, leaves[:wanted], grad)


def _sweeps(new: _Inputs, loss_width: int = TOO_WIDE) -> Pairs:
    from aelfast.kernels.gpu import sweeps

    hidden, tables, grad = new.normal(ROWS, HIDDEN), new.tables(), new.normal(ROWS, WIDTH)
    soft = sweeps.soft_embed(hidden, tables)
    found = (
        soft.expected,
        sweeps.soft_embed_backward(hidden, tables, soft, grad, [True, False, False, False])[0],
    )
    yield from zip(found, _exact(reference.approximate_embedding, (hidden, *tables[:3]), grad), strict=True)

    inputs = new.normal(ROWS, loss_width), new.layer(WORDS, loss_width), tables.bias
    target, weights = torch.arange(ROWS), grad[:, 0].float()
    loss, _, gradients = sweeps.cross_entropy(
        *inputs, PLAIN, target.to(new.device), weights, 0.0, [True, True, False]
    )
    formula = partial(reference.cross_entropy, target=target, smoothing=0.0)
    yield from zip((loss, *gradients[:2]), _exact(formula, inputs, weights, 2), strict=True)


def _scan(new: _Inputs) -> Pairs:
    from aelfast.kernels.gpu import recurrences

    sizes, grad = torch.full((STEPS,), ROWS), new.normal(STEPS * ROWS, HIDDEN)
    projected, state = new.normal(STEPS * ROWS, 3 * HIDDEN), new.normal(ROWS, HIDDEN)
    weight, bias = new.layer(3 * HIDDEN, HIDDEN), new.normal(3 * HIDDEN)
    scan = recurrences.scan(projected, sizes, state, weight, bias, False, None)
    back = recurrences.scan_backward(scan, sizes, weight, False, None, grad, 0 * state, scan.weights)

    def formula(projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.scan(projected, sizes.tolist(), state, weight, bias, False, None)[0]

    exact = _exact(formula, (projected, state, weight, bias), grad)
    yield from zip((scan.outputs, back.projected), exact, strict=True)


def _rollout(new: _Inputs) -> Pairs:
    from aelfast.kernels.gpu import recurrences

    state, first_input, tables = new.normal(ROWS, HIDDEN), new.normal(ROWS, WIDTH), new.tables()
    cell = Cell(new.layer(3 * HIDDEN, WIDTH), new.layer(3 * HIDDEN, HIDDEN), *new.normal(2, 3 * HIDDEN))
    noise, grad, lengths = (
        new.normal(STEPS, ROWS, HIDDEN),
        new.normal(STEPS, ROWS, WIDTH),
        torch.full((ROWS,), STEPS),
    )
    trace = recurrences.rollout(first_input, state, cell, tables, noise, lengths, False, -1, (), noise)
    back = recurrences.rollout_backward(trace, state, cell, tables, grad, (), noise)

    def formula(state: Tensor, first_input: Tensor, noise: Tensor, *parameters: Tensor) -> Tensor:
        def embed(hidden: Tensor, _: int) -> tuple[Tensor, Tensor]:
            return reference.approximate_embedding(
                hidden, parameters[4], parameters[5], parameters[6]
            ), lengths

        step = partial(reference.gru_cell, Cell(*parameters[:4]))
        return reference.rollout(first_input, state, step, embed, noise, lengths, -1)[0]

    exact = _exact(formula, (state, first_input, noise, *cell, *tables[:3]), grad)
    yield from zip((trace.outputs, back.state), exact, strict=True)


def _hopper(new: _Inputs) -> Pairs:
    yield from _sweeps(new, HIDDEN)
    yield from _rollout(new)


SWEEPS, SCAN, ROLLOUT, HOPPER = "Triton kernels", "CUDA kernels", "fused rollout", "Hopper kernels"
PARTS: dict[str, Callable[[_Inputs], Pairs]] = {
    SWEEPS: _sweeps,
    SCAN: _scan,
    ROLLOUT: _rollout,
    HOPPER: _hopper,
}
