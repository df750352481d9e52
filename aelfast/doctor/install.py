"""The optional parts of this install, and how to get those that are missing."""

import json
import platform
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import torch

from aelfast import kernels
from aelfast.kernels.parts import NOT_INSTALLED

REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir SOURCE"
_TOOLCHAIN = "install GCC and Python's headers (on Debian, apt install g++ python3-dev)"


class Part(NamedTuple):
    name: str
    state: str
    remedy: str = ""  # How to get the faster path, if this is not it.


def parts() -> Iterator[Part]:
    if kernels.NATIVE_FAULT:
        yield Part(
            "C++ kernels", _why("aelfast._cpu", kernels.NATIVE_FAULT), f"{_TOOLCHAIN}, then {REINSTALL}"
        )
    else:
        yield from _native_parts()

    if kernels.TRITON_FAULT:
        remedy = "pip install triton" if kernels.TRITON_FAULT == NOT_INSTALLED else _TOOLCHAIN
        yield Part("Triton kernels", f"missing: {kernels.TRITON_FAULT}", f"for an NVIDIA GPU, {remedy}")
    else:
        yield Part("Triton kernels", "present")

    if kernels.CUDA_FAULT:
        remedy = f"for an NVIDIA GPU, AELFAST_FETCH_NVCC=1 {REINSTALL}"
        yield Part("CUDA kernels", _why("aelfast._cuda", kernels.CUDA_FAULT), remedy)
    else:
        yield Part("CUDA kernels", "present")

    if torch.cuda.is_available():
        yield Part("GPU", f"{torch.cuda.get_device_name()}; the kernels are for NVIDIA cards from Ampere on")
    elif torch.version.cuda:
        yield Part("GPU", "torch finds none")
    else:
        yield Part(
            "GPU", "this torch was built without CUDA", "for an NVIDIA GPU, install a CUDA build of torch"
        )


def _native_parts() -> Iterator[Part]:
    sets = kernels.native.instruction_sets()
    state = f"{kernels.native.instruction_set()}, of {', '.join(sets)}"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine() == "x86_64" and capability in ("avx2", "avx512") and capability not in sets:
        yield Part(
            "C++ kernels", f"{state}; the compiler lacked {capability}", f"{_TOOLCHAIN}, then {REINSTALL}"
        )
    else:
        yield Part("C++ kernels", state)
    source = "torch's OpenMP team" if kernels.native.binding.module.OPENMP else "our own pool, without OpenMP"
    yield Part("Threads", f"{kernels.native.threads()}, from {source}")


def _why(module: str, fault: str) -> str:
    """setup.py leaves its reasons beside the modules."""
    record = files("aelfast") / "_unbuilt.json"
    if fault == NOT_INSTALLED and record.is_file() and (reason := json.loads(record.read_text()).get(module)):
        return f"missing: at install time, {reason}"
    return f"missing: {fault}"
