"""Adam on a sparse gradient's rows, which first catch up on the steps that they missed.

Dense Adam goes on moving a row after its gradient has stopped. If the row was last updated at step t, then
at step s it moves by size[s] * r^(s - t) * mean / sqrt(square), where r = beta1 / sqrt(beta2) and the moments
are those of step t. Only the first two factors depend on s, so their sum over the steps since t is one number
for all such rows: `drift[t]`.

Beside Adam's usual entries, a table's state has `drift` and `last_step` (V,), each row's t.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels.adam import AdamStep, Moments, adam_rows
from aelfast.kernels.interface import wide
from aelfast.optim.gradients import coalesce

State = dict[str, Tensor]
Betas = tuple[float, float]


def new_state(parameter: Tensor) -> State:
    moments = {
        name: parameter.new_zeros(parameter.shape, dtype=wide(parameter.dtype))
        for name in ("exp_avg", "exp_avg_sq")
    }
    return {
        "step": torch.zeros((), dtype=torch.int64),
        "last_step": parameter.new_zeros(len(parameter), dtype=torch.int64),
        "drift": parameter.new_zeros(1024, dtype=torch.float64),
        **moments,
    }


def update(
    parameter: Tensor,
    gradient: Tensor,
    state: State,
    rate: float,
    betas: Betas,
    eps: float,
    factor: float = 1.0,
) -> None:
    """One step on `factor` times a `gradient` that is sparse in its rows."""
    gradient, count = coalesce(gradient), int(state["step"]) + 1
    ids, correction = gradient.indices()[0], math.sqrt(1 - betas[1] ** count)
    step = AdamStep(rate * correction / (1 - betas[0] ** count), *betas, eps * correction, factor)
    _apply(parameter, state, ids, gradient.values(), step)
    state["last_step"].index_fill_(0, ids, count)
    state["step"] += 1
    if count == len(state["drift"]):
        state["drift"] = torch.cat([state["drift"], torch.zeros_like(state["drift"])])
    powers = _powers(betas, parameter.device)[-count:]
    state["drift"][count - len(powers) : count].add_(powers, alpha=step.size)


def catch_up(parameter: Tensor, state: State, betas: Betas, eps: float) -> None:
    """Give every row the steps that it has missed."""
    count, last = int(state["step"]), state["last_step"]
    behind = ((last > 0) & (last < count)).nonzero()[:, 0]  # A row that was never updated has no momentum.
    step = AdamStep(0.0, *betas, eps * math.sqrt(1 - betas[1] ** count), 0.0)
    for ids in behind.split(1 << 15):
        _apply(parameter, state, ids, None, step)
    last.index_fill_(0, behind, count)


def _apply(parameter: Tensor, state: State, ids: Tensor, values: Tensor | None, step: AdamStep) -> None:
    if not len(ids):
        return
    # This also checks the ids, which the kernel does not.
    last = state["last_step"].index_select(0, ids)
    gap = (int(state["step"]) - last).double()
    missed = torch.stack([state["drift"].index_select(0, last), step.beta1**gap, step.beta2**gap], 1)
    table = Moments(*(_as_rows(x) for x in (parameter.detach(), state["exp_avg"], state["exp_avg_sq"])))
    gradient = None if values is None else values.reshape(len(ids), -1)
    run = kernels.native.adam_rows if kernels.takes_adam_rows(table.weight) else adam_rows
    run(table, ids, missed.to(table.mean.dtype), gradient, step)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.view(len(tensor), -1)


@lru_cache(maxsize=16)
def _powers(betas: Betas, device: torch.device) -> Tensor:
    """..., r^2, r, from the first power that float32 can tell from 0 beside 1."""
    ratio = betas[0] / math.sqrt(betas[1])
    count = math.ceil(math.log(1e-8) / math.log(ratio)) if ratio else 1
    return ratio ** torch.arange(count, 0, -1, dtype=torch.float64, device=device)
