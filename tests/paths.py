"""Whether the CPU kernels' 8-bit paths ran. A test would otherwise pass on their fallback alone."""

import torch

from aelfast import kernels


def multiplies_bf16_and_int8():
    return kernels.uses_int8(torch.device("cpu"), torch.bfloat16) and kernels.native.multiplies_bf16()


def start_counting():
    if kernels.HAS_NATIVE:
        kernels.native.INT8.clear()
        kernels.native.FALLBACK.clear()


def int8_share(kernel):
    """The share of the kernel's work that took the path, since `start_counting`."""
    taken, left = kernels.native.INT8[kernel], kernels.native.FALLBACK[kernel]
    assert taken + left, f"{kernel} never tried its 8-bit path"
    return taken / (taken + left)


def assert_int8(kernel, suited=True):
    """The kernel tried the path, and on `suited` inputs took it."""
    assert int8_share(kernel) > 0 or not suited, f"{kernel} always fell back"
