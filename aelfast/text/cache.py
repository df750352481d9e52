"""A folder of finished results, safe between processes, after a kill and from damage."""

import hashlib
import json
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from xxhash import xxh3_128

from aelfast.errors import UserError
from aelfast.terminal import say

_MANIFEST = "checksums.json"
_MAPPED = 1 << 22  # bytes; each mapping holds a file open, so small arrays are read instead


def digest(*parts: object) -> str:
    """A name for plain values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    """A name for the files' contents. Times and sizes would miss an edit that keeps them."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(digests)


def digest_code(*patterns: str) -> str:
    """A name for the files of this package that match, so that no result outlives the code that made it."""
    return digest_files(path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern)))


def load_array(path: Path, dtype: type) -> np.ndarray:
    if path.stat().st_size < _MAPPED:
        return np.fromfile(path, dtype)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)


def release(array: np.ndarray) -> None:
    """Hand back the pages that reading a mapped array has brought in; a later read maps them again."""
    mapping = getattr(array.base, "obj", None)
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.name != _MANIFEST}


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _MANIFEST).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _build(entry: Path, write: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(".partial")
    for stale in (entry, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir(mode=0o700)  # the entry holds the user's text
    try:
        write(partial)
        (partial / _MANIFEST).write_text(json.dumps(_checksums(partial)))
        for path in partial.iterdir():
            path.chmod(0o600)
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def cached(key: str, write: Callable[[Path], None]) -> Path:
    """The folder named `key`, which `write` fills unless it is there and whole."""
    root = Path(os.environ.get("AELFAST_CACHE") or "~/.cache/aelfast").expanduser() / "text"
    entry = root / key
    if _is_whole(entry):
        return entry
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"), mode=0o600)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            say("Waiting for another process that is preparing the same data")
            lock.acquire()
        try:
            if not _is_whole(entry):
                _build(entry, write)
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"cannot fill the cache {root} ({error}); AELFAST_CACHE names another folder"
        ) from error
    return entry
