"""Settings that act on the whole process. The command line makes them; importing aelfast never does."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def tune_allocator() -> None:
    """Spare a training step the page faults of its temporary tensors, by keeping freed memory.

    Call it before importing torch, which reads THP_MEM_ALLOC_ENABLE once.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for tensors from 2 MiB.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Smaller blocks come from the heap,
        mallopt(_M_TRIM_THRESHOLD, -1)  # which is never trimmed.
