"""The kernels before and after the loss's sweeps."""

import pytest
import torch

from aelfast.kernels.gpu import around_loss


@pytest.mark.parametrize(("rows", "every"), [(3, 1), (around_loss.BLOCK + 5, 3)])
@pytest.mark.parametrize("mean", [True, False])
def test_targets_are_weighed(device, rows, every, mean):
    target = torch.randint(9, (rows,), device=device)
    target[::every] = -100
    ids, row_weight, void = around_loss.weigh_targets(target, 9, -100, mean)
    kept = (target >= 0).float()
    assert ids.equal(target.clamp(min=-1))
    assert row_weight.equal(kept / kept.sum().clamp(min=1) if mean else kept)
    assert void.isnan() if mean and not kept.any() else void == 0


@pytest.mark.parametrize("stray", [-1, 9, 2**32])
def test_a_stray_target_is_reported(device, monkeypatch, stray):
    verdicts = []
    monkeypatch.setattr(torch, "_assert_async", lambda inside, message: verdicts.append(bool(inside)))
    for last in (8, stray):
        ids = around_loss.weigh_targets(torch.tensor([0, -100, last], device=device), 9, -100, True)[0]
        assert 0 <= ids[2] < 9
    assert verdicts == [True, False]


@pytest.mark.parametrize("size", [5, around_loss.BLOCK, 3 * around_loss.BLOCK + 1])
@pytest.mark.parametrize("factor", [1.0, -0.3])
def test_scaling(device, monkeypatch, size, factor):
    monkeypatch.setattr(around_loss, "MOST_PROGRAMS", 2)
    values, by = torch.randn(size + 1, device=device), torch.tensor(factor, device=device)
    wanted = torch.cat([values[:-1] * by, values[-1:]])
    half = torch.empty(size, dtype=torch.float16, device=device)
    assert around_loss.scale(values[:-1], by, half).equal(wanted[:-1].half())
    around_loss.scale(values[:-1], by)
    assert values.equal(wanted)
