"""A Triton driver for a card that is not there. Kernels compile for it, and their launches are recorded."""

import contextlib
import io
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from aelfast import kernels
from aelfast.kernels.gpu import health, launch, tilings
from aelfast.kernels.gpu.tilings import Card
from tests.gpu import cublas  # noqa: F401

CACHE = Path(__file__).parents[2] / "build" / "triton-cache"
CARDS = {
    "sm_80": Card((8, 0), 108, 163 * 1024),
    "sm_86": Card((8, 6), 82, 99 * 1024),
    "sm_89": Card((8, 9), 128, 99 * 1024),
    "sm_90": Card((9, 0), 132, 227 * 1024),
    "sm_100": Card((10, 0), 148, 227 * 1024),
    "sm_120": Card((12, 0), 170, 99 * 1024),
}


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel, if `launch` loaded it
    grid: tuple[int, int, int]
    arguments: tuple


class Device(int):
    """-1, which is a CPU tensor's device. Its hash keeps the cards apart in Triton's caches."""

    def __new__(cls, card):
        device = super().__new__(cls, -1)
        device.card = card
        return device

    def __hash__(self):
        return hash(self.card)


class Driver:
    def __init__(self, card, run):
        self.card, self.device, self.run, self.utils = card, Device(card), run, self

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        major, minor = self.card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.card.shared_bytes}

    def load_binary(self, name, binary, shared, device):
        return None, 0, 0, 0, 1024  # Without a module, Triton has nothing to unload.

    def launcher_cls(self, source, metadata):
        def run(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            kernel = next((each for each in launch._LOADED.values() if each.src is source), None)
            self.run(Launch(kernel, (x, y, z), arguments))

        return run


_make_cubin = CUDABackend.make_cubin


def make_cubin(self, source, metadata, *args):
    """Keeps what ptxas says in the kernel's metadata, which Triton caches."""
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        cubin = _make_cubin(self, source, metadata, *args)
    metadata["ptxas"] = log.getvalue()
    return cubin


@contextlib.contextmanager
def compiling(card, run=lambda launched: None):
    """Compile each launch on CPU tensors for `card`, and hand it to `run`. Yields the kernels by key."""
    with pytest.MonkeyPatch.context() as patch, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(CACHE)
        patch.setattr(triton.runtime.driver, "_active", Driver(card, run))
        patch.setattr(CUDABackend, "make_cubin", make_cubin)
        patch.setattr(launch, "_LOADED", {})
        patch.setattr(kernels, "has_hopper_sweeps", lambda device: False)  # Those are not Triton's.
        pretend_card(patch, card)
        yield launch._LOADED


def send_the_cpu_to_triton(patch):
    patch.setattr(kernels, "_native", lambda device, dtype: False)
    patch.setattr(
        kernels, "_cuda", lambda device, dtype, part: kernels._fusing(dtype) and kernels._works(part, -1)
    )
    patch.setattr(kernels, "_works", lambda part, device: part == health.SWEEPS)


def pretend_card(patch, card):
    patch.setattr(tilings, "card", lambda device: card)
    patch.setattr(tilings, "plan", lru_cache(tilings.plan.__wrapped__))


def registers_and_spills(kernel):
    """A thread's registers, and the bytes of its stack."""
    registers = re.search(r"Used (\d+) registers", kernel.metadata.ptxas)
    return int(registers[1]), int(re.search(r"(\d+) bytes stack frame", kernel.metadata.ptxas)[1])
