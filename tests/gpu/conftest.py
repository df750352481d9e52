"""Tests that take `device` run on a GPU, or emulated in the processes that test_emulated.py starts."""

import importlib.util
import os

import pytest
import torch

EMULATED = "AELFAST_EMULATE" in os.environ
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]

if EMULATED:
    from tests.gpu import emulation

    emulation.install()


@pytest.fixture(params=["cpu"] if EMULATED else [pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """The device. Memory that nothing has written holds NaNs there, and stock float32 is not tf32."""
    torch.manual_seed(0)
    torch.set_deterministic_debug_mode("warn")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)
    torch.set_deterministic_debug_mode("default")
    torch.cuda.empty_cache()  # Several workers share the card.


@pytest.fixture
def pretend(device, monkeypatch):
    """Plan launches as if the card had other properties."""
    from aelfast.kernels.gpu import tilings
    from tests.gpu.compiler import pretend_card

    card = tilings.card(device.index)
    return lambda **changes: pretend_card(monkeypatch, card._replace(**changes))


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the Triton kernels that have been launched, after those of the first use's check."""
    from aelfast import kernels
    from aelfast.kernels.gpu import launch

    kernels.sweeps(torch.empty(0, device=device))
    names, load = set(), launch.load
    monkeypatch.setattr(
        launch, "load", lambda kernel, *args: names.add(kernel.fn.__name__) or load(kernel, *args)
    )
    return names
