"""The check on a device's first use."""

import pytest
import torch

from aelfast.kernels.gpu import health, recurrences, sweeps
from tests.gpu.conftest import EMULATED


@pytest.fixture
def unchecked(device, monkeypatch):
    """The index of a device that has not been used yet."""
    monkeypatch.setattr(health, "FAULTS", {})
    if EMULATED:
        inputs = health._Inputs
        monkeypatch.setattr(health, "_Inputs", lambda _: inputs(device))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return device.index or 0


@pytest.mark.parametrize("part", health.PARTS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_right_kernels_pass_whatever_the_caller_is_doing(device, unchecked, part):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type, torch.float16), torch.device("meta"):
        assert health.works(part, unchecked)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("part", "module", "function", "spoil", "reason"),
    [
        (health.SWEEPS, sweeps, "soft_embed", lambda soft: soft.expected[0].fill_(torch.nan), "error of nan"),
        (health.SCAN, recurrences, "scan", lambda scan: 1 / 0, "ZeroDivisionError"),
        (
            health.ROLLOUT,
            recurrences,
            "rollout_backward",
            lambda found: found.state.mul_(1.25),
            "error of 0.2",
        ),
    ],
    ids=["nan", "raises", "wrong"],
)
def test_a_faulty_part_is_named_once(unchecked, monkeypatch, part, module, function, spoil, reason):
    right = getattr(module, function)

    def wrong(*arguments):
        spoil(result := right(*arguments))
        return result

    monkeypatch.setattr(module, function, wrong)
    with pytest.warns(UserWarning, match=f"not using its {part}.*{reason}") as caught:
        assert not health.works(part, unchecked) and not health.works(part, unchecked)
    assert sum("not using" in str(each.message) for each in caught) == 1


def test_nothing_is_checked_or_trusted_inside_a_capture(unchecked, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not health.works(health.SCAN, unchecked) and not health.FAULTS


def test_running_out_of_memory_is_no_verdict(unchecked, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(recurrences, "scan", full)
    with pytest.raises(torch.OutOfMemoryError):
        health.works(health.SCAN, unchecked)
    assert not health.FAULTS
