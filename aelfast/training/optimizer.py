"""A fused optimiser with gradient clipping, arranged to pass over the large tables as seldom as it can."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from aelfast.runs.config import StageConfig


class Optimizer:
    """Adam or SGD on one network's parameters. `tables` are embeddings that every step uses."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        rate: float,
        settings: StageConfig,
        tables: Iterable[nn.Embedding] = (),
    ) -> None:
        self.parameters = list(parameters)
        self.rate, self.clip = rate, settings.clip
        kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.SGD
        self.inner = kind(self.parameters, lr=rate, fused=True)
        # A sparse gradient is added into a dense one that stays, in place of a new table at every step.
        self._kept = set()
        for table in tables:
            table.sparse, table.weight.grad = True, torch.zeros_like(table.weight)
            self._kept.add(table.weight)

    def gradient_norm(self) -> float:
        gradients = [p.grad.reshape(-1) for p in self.parameters if p.grad is not None]
        return math.sqrt(sum(torch.dot(gradient, gradient) for gradient in gradients))

    def step(self, norm: float, rate_share: float) -> None:
        """Update the parameters that have a gradient, whose norm is `norm`."""
        # A fused step divides by `grad_scale` as it reads the gradient, so clipping costs no pass of its own.
        scale = (
            torch.tensor(norm / self.clip, device=self.parameters[0].device) if 0 < self.clip < norm else None
        )
        vars(self.inner)["grad_scale"] = scale
        self.inner.param_groups[0]["lr"] = self.rate * rate_share
        self.inner.step()
        # The momentum of a word that stays unused decays into denormal numbers, which CPUs handle slowly.
        for state in map(self.inner.state.get, self._kept):
            if state and "exp_avg" in state and state["step"] % 100 == 0:
                torch.hardshrink(state["exp_avg"], 1e-25, out=state["exp_avg"])

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = (
                parameter.grad.zero_() if parameter in self._kept and parameter.grad is not None else None
            )

    def state(self) -> dict[str, Tensor]:
        states = self.inner.state_dict()["state"]
        return {f"{index}.{name}": value for index, state in states.items() for name, value in state.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split(".")
            states.setdefault(int(index), {})[name] = value
        self.inner.load_state_dict(self.inner.state_dict() | {"state": states})
