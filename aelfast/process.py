"""Settings that act on the whole process. The command line makes them; importing aelfast never does."""

import ctypes
import os
import platform

GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # See mallopt(3).


def mallopt(option: int, value: int) -> None:
    if GLIBC:
        ctypes.CDLL(None).mallopt(option, value)


def tune_allocator() -> None:
    """Spare a training step the page faults of its temporary tensors, by keeping freed memory.

    Call it before the first tensor is made, when torch reads THP_MEM_ALLOC_ENABLE.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for tensors from 2 MiB.
    mallopt(M_MMAP_THRESHOLD, 32 << 20)  # Smaller blocks come from the heap,
    mallopt(M_TRIM_THRESHOLD, -1)  # which is never trimmed.
