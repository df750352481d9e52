"""The trainer's Adam, where large tensors take our kernel."""

import pytest
import torch

from aelfast.optim.gradients import gradient_norm
from aelfast.runs.config import StageConfig
from aelfast.training.optimizer import Optimizer


@pytest.mark.parametrize("clip", [0.0, 100.0])
def test_adam_is_torchs_in_float64_and_skips_when_told(device, launched, clip):
    ours = [torch.zeros(shape, device=device) for shape in [(101, 84), (8193,), (2, 4096), (7,)]]
    exact = [each.double() for each in ours]
    optimizer, stock = Optimizer(ours, 0.1, StageConfig(clip=clip)), torch.optim.Adam(exact, lr=0.05)
    for size in 1e-7, torch.nan, 30, 0.1, 0:
        for parameter, twin in zip(ours, exact, strict=True):
            parameter.grad = size * torch.randn_like(parameter)
            twin.grad = parameter.grad.double()
        norm = gradient_norm(ours)
        optimizer.step(norm, 0.5, skip=norm.isnan())
        if not norm.isnan():
            torch.nn.utils.clip_grad_norm_(exact, clip or torch.inf)
            stock.step()
    assert "adam_pass" in launched and optimizer.on_kernel == {ours[0], ours[2]}
    torch.testing.assert_close([each.double() for each in ours], exact, rtol=1e-5, atol=1e-6)
