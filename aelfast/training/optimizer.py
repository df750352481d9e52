"""One network's optimiser, with clipping. Making a torch.optim.Optimizer would import the compiler."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from aelfast import kernels
from aelfast.optim.lazy_adam import BETAS, EPS, catch_up_parameters, restore_state, step_parameters
from aelfast.optim.rows import State
from aelfast.runs.config import StageConfig


class Optimizer:
    """Adam or SGD on `parameters`. A sparse gradient gets a lazy step, which touches only its rows.

    The parameters in `kept` get dense steps all the same: their sparse gradients are added into dense ones
    that stay, in place of a new table at every step.
    """

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, settings: StageConfig, kept: Collection[Tensor] = ()
    ) -> None:
        self.parameters = list(parameters)
        self.rate, self.clip, self.adam = rate, settings.clip, settings.optimizer == "adam"
        self.states: dict[Tensor, State] = {parameter: {} for parameter in self.parameters}
        self.on_kernel = set(filter(kernels.takes_adam, self.parameters))
        self._kept = set(kept) & set(self.parameters)
        for table in self._kept:
            table.grad = torch.zeros_like(table)

    @torch.no_grad()
    def step(self, norm: Tensor, rate_share: float | Tensor, skip: Tensor) -> None:
        """Unless `skip`, update the parameters that have a gradient, whose norm is `norm`."""
        # A fused step divides by `scale` as it reads the gradient, so clipping costs no pass of its own.
        scale = (norm / self.clip).clamp(min=1.0) if self.clip else None
        if norm.is_cpu and scale == 1:  # It would also write the gradient back.
            scale = None
        if self.adam:
            step_parameters(
                self.states, self.rate * rate_share, BETAS, EPS, scale, skip.float(), self.on_kernel
            )
        else:
            self._sgd(self.rate * rate_share, scale, skip.float())
        # The momentum of a word that stays unused decays into denormal numbers, which CPUs handle slowly.
        for state in map(self.states.get, self._kept):
            if state and state["step"] % 100 == 0:
                torch.hardshrink(state["exp_avg"], 1e-25, out=state["exp_avg"])

    def _sgd(self, rate: float | Tensor, scale: Tensor | None, skip: Tensor) -> None:
        dense, gradients = [], []
        for parameter in self.parameters:
            if parameter.grad is None:
                continue
            if not parameter.grad.is_sparse:
                dense.append(parameter)
                gradients.append(parameter.grad)
            elif not skip:
                parameter.add_(parameter.grad, alpha=-float(rate if scale is None else rate / float(scale)))
        sgd(
            dense, gradients, [None] * len(dense), fused=True, grad_scale=scale, found_inf=skip,
            weight_decay=0.0, momentum=0.0, lr=rate, dampening=0.0, nesterov=False, maximize=False,
        )  # fmt: skip

    @torch.no_grad()
    def catch_up(self) -> None:
        catch_up_parameters(self.states, BETAS, EPS)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = (
                parameter.grad.zero_() if parameter in self._kept and parameter.grad is not None else None
            )

    def state(self) -> dict[str, Tensor]:
        states = enumerate(self.states.values())
        return {f"{index}.{name}": value for index, state in states for name, value in state.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        states: dict[int, State] = {}
        for key, value in tensors.items():
            index, name = key.split(".")
            states.setdefault(int(index), {})[name] = value
        for number, state in states.items():
            self.states[self.parameters[number]] = restore_state(self.parameters[number], state)
