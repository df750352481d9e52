"""Compile Triton's kernels for a named card, without one."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from aelfast.kernels.gpu import launch
from aelfast.kernels.gpu.launch import Card

CARDS = {
    "sm_80": Card((8, 0), 108, 163 * 1024),
    "sm_86": Card((8, 6), 82, 99 * 1024),
    "sm_90": Card((9, 0), 132, 227 * 1024),
}


class Driver(NamedTuple):
    card: Card

    def get_current_device(self):
        return self.card  # Triton keeps a cache of kernels for each.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        major, minor = self.card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)


@contextmanager
def compiling(card):
    """Turn every launch into a compilation for `card`. Yields the list that the compiled kernels join."""
    kernels = []
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", Driver(card))
        patch.setattr(JITFunction, "run", compile_only)
        patch.setattr(launch, "card", lambda device: card)
        yield kernels


def resources(binary):
    """For each kernel in a cubin or a library: its name, registers, and bytes of stack, where spills go."""
    report = subprocess.run(
        [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary],
        capture_output=True, text=True, check=True,
    ).stdout  # fmt: skip
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", report)
    return [(name, int(registers), int(stack)) for name, registers, stack in found]


def registers_and_stack(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        ((_, registers, stack),) = resources(cubin)
    return registers, stack
