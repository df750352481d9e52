"""Adam for models with large tables."""

import math
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from aelfast.kernels.adam import Moments
from aelfast.optim import rows
from aelfast.optim.rows import Betas, State

BETAS, EPS = (0.9, 0.999), 1e-8


def step_parameters(
    states: dict[Tensor, State],
    rate: float | Tensor,
    betas: Betas,
    eps: float,
    scale: Tensor | None = None,
    skip: Tensor | None = None,
    on_kernel: Collection[Tensor] = (),
) -> None:
    """One step on each parameter's gradient over `scale`, unless `skip` is 1. An empty state is filled in.

    With dense gradients alone, it does not wait for a GPU. `kernels.takes_adam` has accepted `on_kernel`.
    """
    dense, ours = [], {}
    for parameter, state in states.items():
        gradient = parameter.grad
        if gradient is None:
            continue
        if not state:
            state |= rows.new_state(parameter) if gradient.is_sparse else _new_dense_state(parameter)
        if "last_step" not in state and parameter in on_kernel:
            ours[parameter] = state
        elif "last_step" not in state:
            dense.append(
                (parameter, gradient.to_dense(), state["exp_avg"], state["exp_avg_sq"], state["step"])
            )
        elif skip is None or not skip:
            factor = 1.0 if scale is None else 1 / float(scale)
            gradient = gradient if gradient.is_sparse else gradient.to_sparse(1)
            rows.update(parameter, gradient, state, float(rate), betas, eps, factor)
    if dense:
        parameters, gradients, means, squares, steps = map(list, zip(*dense, strict=True))
        adam(
            parameters, gradients, means, squares, [], steps, fused=True, grad_scale=scale, found_inf=skip,
            amsgrad=False, beta1=betas[0], beta2=betas[1], lr=rate, weight_decay=0.0, eps=eps, maximize=False,
        )  # fmt: skip
    if ours:
        _step_on_kernel(ours, rate, betas, eps, scale, skip)


def _step_on_kernel(
    states: dict[Tensor, State],
    rate: float | Tensor,
    betas: Betas,
    eps: float,
    scale: Tensor | None,
    skip: Tensor | None,
) -> None:
    from aelfast.kernels.gpu import adam as kernel  # Importing triton is slow.

    counters = [state["step"] for state in states.values()]
    steps = torch.stack(counters) + 1
    scale, skip = (
        torch.ones_like(steps) if scale is None else scale,
        torch.zeros_like(steps) if skip is None else skip,
    )
    first, second = (-(steps * math.log(beta)).expm1() for beta in betas)
    correction = second.sqrt()
    numbers = torch.stack(
        torch.broadcast_tensors(rate * correction / first, eps * correction, scale, skip), 1
    )
    torch._foreach_copy_(counters, (steps - skip).unbind())
    for (parameter, state), own in zip(states.items(), numbers, strict=True):
        table = Moments(parameter, state["exp_avg"], state["exp_avg_sq"])
        kernel.adam(table, cast(Tensor, parameter.grad).to_dense(), own, betas)


def catch_up_parameters(states: dict[Tensor, State], betas: Betas, eps: float) -> None:
    for parameter, state in states.items():
        if "last_step" in state:
            rows.catch_up(parameter, state, betas, eps)


def restore_state(parameter: Tensor, saved: State) -> State:
    """A `saved` state, on the devices where a step needs it."""
    lazy = "last_step" in saved
    return {
        name: value.to("cpu" if lazy and name == "step" else parameter.device)
        for name, value in saved.items()
    }


def _new_dense_state(parameter: Tensor) -> State:
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": parameter.new_zeros((), dtype=torch.float32), **moments}


class LazyAdam(torch.optim.Optimizer):
    """Adam that, given a sparse gradient, touches only its rows. Dense gradients get torch's fused Adam.

    A row first catches up on the movement that its momentum would have given it since it was last touched.
    Call `catch_up` before evaluating or saving the model, to do that for all rows.
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3, betas: Betas = BETAS, eps: float = EPS) -> None:
        if not (lr >= 0 and eps > 0):
            raise ValueError(f"lr must not be negative and eps must be positive, not {lr} and {eps}")
        if not (betas[0] >= 0 and betas[0] ** 2 < betas[1] < 1):
            raise ValueError(f"betas must satisfy 0 <= beta1 and beta1^2 < beta2 < 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                step_parameters(self._states(group), float(group["lr"]), tuple(group["betas"]), group["eps"])
        return loss

    @torch.no_grad()
    def catch_up(self) -> None:
        """Bring every row to where dense Adam would have moved it. This passes over the tables."""
        for group in self.param_groups:
            catch_up_parameters(self._states(group), tuple(group["betas"]), group["eps"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would cast step numbers and float32 moments to the parameter's dtype.
        super().load_state_dict(state_dict | {"state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                copies = {name: value.clone() for name, value in state_dict["state"].get(index, {}).items()}
                self.state[parameter] = restore_state(parameter, copies)

    def _states(self, group: dict[str, Any]) -> dict[Tensor, State]:
        return {parameter: self.state[parameter] for parameter in group["params"]}
