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

import torch

from tests.gpu import interpreter  # noqa: F401

BUILD = os.environ["AELFAST_EMULATE"]
if BUILD != "triton":  # Before the package can load the real module.
    spec = importlib.util.spec_from_file_location("aelfast._cuda", BUILD)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

from aelfast import kernels  # noqa: E402
from aelfast.kernels.gpu import launch  # noqa: E402

CARD = launch.Card((9, 0), 3, 227 * 1024)  # An H100 with few processors, so that small shapes fill it.
WHOLE_GRID = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


class Function(ctypes.Structure):
    """`CUfunc_st` of host/cuda_runtime.h."""

    _fields_ = (("kernel", ctypes.c_void_p), ("whole_grid", WHOLE_GRID))


@cache
def runtime():
    return ctypes.CDLL(BUILD)


@cache
def interpreted(kernel, constants, options):
    def run(arguments, step, blocks):
        try:
            slots = torch.frombuffer((ctypes.c_int64 * 16).from_address(arguments), dtype=torch.int64)
            kernel[(blocks,)](slots, step, *constants, **dict(options))
        except BaseException:  # ctypes would swallow it.
            traceback.print_exc()
            os._exit(1)

    return Function(None, WHOLE_GRID(run))


def load_kernel(kernel, _arguments, _step, *constants, **options):
    return launch.Loaded(ctypes.addressof(interpreted(kernel, constants, tuple(options.items()))), 128, 0)


def queue(device):
    card = launch.card(device)
    runtime().host_set_device(card.processors, card.shared_bytes)
    return {"device": 0, "stream": 0}


def install():
    launch.card = lambda device: CARD
    kernels._native = lambda device, dtype: False
    kernels._cuda = lambda device, dtype: kernels._fusing(dtype)
    kernels.HAS_CUDA = BUILD != "triton"
    if kernels.HAS_CUDA:
        from aelfast.kernels.gpu import extension, recurrences

        extension.queue, launch.load_kernel = queue, load_kernel
        kernels.recurrences = lambda device: recurrences
