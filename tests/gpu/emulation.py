"""Send CPU tensors through the GPU back end: Triton's interpreter, and csrc/cuda built for the host.

conftest.py installs this in the processes that test_emulated.py starts. AELFAST_EMULATE names the host's
build of the CUDA module, or is "triton" to go without.
"""

import ctypes
import importlib.util
import os
import sys
import traceback
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.gpu import interpreter  # noqa: F401

BUILD = os.environ["AELFAST_EMULATE"]
if BUILD != "triton":  # Before the package can load the real module.
    spec = importlib.util.spec_from_file_location("aelfast._cuda", BUILD)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

import triton  # noqa: E402

from aelfast import kernels  # noqa: E402
from aelfast.kernels.gpu import health, launch, tilings  # noqa: E402
from tests.gpu.compiler import Driver, send_the_cpu_to_triton  # noqa: E402

CARD = tilings.Card((9, 0), 3, 227 * 1024)  # An H100 with few processors, so that small shapes fill it.
WHOLE_GRID = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


class Function(ctypes.Structure):
    """`CUfunc_st` of host/cuda_runtime.h."""

    _fields_ = (("kernel", ctypes.c_void_p), ("whole_grid", WHOLE_GRID))


@cache
def runtime():
    return ctypes.CDLL(BUILD)


class Interpreted:
    """As much of Triton's CompiledKernel as `launch` and a rollout use."""

    packed_metadata, metadata = None, SimpleNamespace(shared=0)

    def __init__(self, kernel, arguments, warps):
        self.kernel, self.arguments = kernel, arguments
        self.whole_grid = Function(None, WHOLE_GRID(self.step))
        self.function = ctypes.addressof(self.whole_grid)

    def _init_handles(self):
        pass

    def run(self, x, y, z, stream, function, packed, launch_metadata, enter, leave, *values):
        pairs = zip(self.arguments, values, strict=True)
        self.kernel[x, y](
            *(pointer(value, kind) if isinstance(kind, torch.dtype) else value for kind, value in pairs)
        )

    def step(self, arguments, step, blocks):
        try:
            self.kernel[(blocks,)](pointer(arguments, torch.int64), step, *self.arguments[2:])
        except BaseException:  # ctypes would swallow it.
            traceback.print_exc()
            os._exit(1)


def pointer(address, dtype):
    """The interpreter follows a CPU tensor's address, whatever its size."""
    assert address % 16 == 0
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def queue(device):
    card = tilings.card(device)
    runtime().host_set_device(card.processors, card.shared_bytes)
    return {"device": 0, "stream": 0}


def install():
    triton.runtime.driver.set_active(Driver(CARD, None))
    tilings.card = lambda device: CARD
    launch._compile = Interpreted
    send_the_cpu_to_triton(pytest.MonkeyPatch())
    if BUILD != "triton":
        from aelfast.kernels.gpu import extension, recurrences

        extension.queue, kernels._works = queue, lambda part, device: part != health.HOPPER
        kernels.recurrences = lambda device: recurrences
