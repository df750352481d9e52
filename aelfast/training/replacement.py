"""Putting a new run in the place of an old one, so that a kill at any moment leaves one of them whole.

The new run begins in the subfolder `REPLACEMENT`. From the moment that it has weights there, `Run` reads it
in preference to the old, and its files move up one by one, the weights last.
"""

import shutil
from pathlib import Path

from aelfast.runs.folder import LOG, MANIFEST, REPLACEMENT, VOCABULARY, WEIGHTS
from aelfast.training.checkpoints import Checkpoints


def begin_replacement(path: Path) -> Path:
    """An empty folder for a run that is to replace the one at `path`."""
    new = path / REPLACEMENT
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir()
    return new


def complete_replacement(path: Path) -> None:
    """Move up a replacement that has weights, or the rest of one whose move was cut short."""
    new = path / REPLACEMENT
    if not (new / WEIGHTS).exists():
        return
    checkpoints = Checkpoints(path)
    # The vocabulary moves first, so while it is there, all the checkpoints above are the old run's.
    if (new / VOCABULARY).exists():
        checkpoints.clear()
        (new / VOCABULARY).replace(path / VOCABULARY)
    for file in Checkpoints(new).files():
        checkpoints.folder.mkdir(exist_ok=True)
        shutil.move(file, checkpoints.folder / file.name)  # that folder may be a link to another disk
    for name in (LOG, MANIFEST, WEIGHTS):
        if (new / name).exists():
            (new / name).replace(path / name)
    shutil.rmtree(new)
