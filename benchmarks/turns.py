"""Lets several processes share the benchmarks. They set their rows up together, and time them one by one.

On a GPU, compiling a row's rivals takes ten times as long as timing them. While one process times, all the
others wait on a lock, so the machine is as quiet as with one process.
"""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Turns:
    """One process's part. All have the same `folder`, which starts empty."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Those that set up share `machine`. Those that wait to time share `queue`, which keeps new work out.
        self.machine, self.queue = ((folder / name).open("w") for name in ("machine", "queue"))
        self._resume()

    def claim(self, row: str) -> bool:
        """Whether `row` falls to this process, which it does to the first that asks."""
        try:
            (self.folder / hashlib.sha256(row.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until every other process has reached its own turn, or has ended."""
        fcntl.flock(self.queue, fcntl.LOCK_SH)
        fcntl.flock(self.machine, fcntl.LOCK_UN)
        fcntl.flock(self.machine, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.queue, fcntl.LOCK_UN)
            fcntl.flock(self.machine, fcntl.LOCK_UN)
        self._resume()

    def _resume(self) -> None:
        fcntl.flock(self.queue, fcntl.LOCK_EX)
        fcntl.flock(self.machine, fcntl.LOCK_SH)
        fcntl.flock(self.queue, fcntl.LOCK_UN)
