"""The memory that a race gives both sides, so that neither is timed on page faults.

This changes the whole process and its children. It is for programs that do nothing but time.
"""

import os
import re
from pathlib import Path

import torch

from aelfast.process import GLIBC, M_MMAP_MAX, mallopt, tune_allocator


def arrange() -> None:
    """Huge pages, and one heap that is never trimmed. torch reads its setting at its first allocation."""
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40))
    tune_allocator()
    mallopt(M_MMAP_MAX, 0)


def grow_heap(size: int = 2 << 30) -> None:
    """Faults in `size` bytes. A heap left to grow by itself takes several calls of a rival to settle."""
    torch.zeros(size, dtype=torch.uint8)


def has_huge_pages() -> bool:
    """Whether most of this process's memory is in huge pages. Linux may refuse them."""
    if not GLIBC:
        return False
    sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/smaps_rollup").read_text()))
    return 2 * int(sizes["AnonHugePages"]) > int(sizes["Anonymous"])
