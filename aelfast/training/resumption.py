"""Whether a command may go on with what a folder holds. Nothing here changes the folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import get_args

from aelfast.errors import UserError
from aelfast.runs import FORMAT_VERSION, Config, Run
from aelfast.runs.config import StageName
from aelfast.runs.files import PARTIAL
from aelfast.runs.folder import MANIFEST, VOCABULARY, Manifest
from aelfast.training.stages.mmi import TUNED

LOCK = ".lock"


def is_empty(path: Path) -> bool:
    return not path.exists() or {file.name for file in path.iterdir()} <= {LOCK, PARTIAL}


def stored_run(path: Path, overwrite: bool) -> Run | None:
    """The run in `path`; or None if there is none yet, or a damaged one to overwrite. Refuses all else."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file, not a folder")
    if is_empty(path):
        return None
    try:
        return Run.open(path)
    except UserError as error:
        if not _has_our_vocabulary(path):
            cause = f" ({error})" if (path / MANIFEST).exists() else ""
            raise UserError(
                f"{path} is not empty and is not a run folder{cause}; choose another --out"
            ) from None
        if not overwrite:
            raise UserError(f"{error}. --overwrite replaces the run") from None
        return None


def _has_our_vocabulary(path: Path) -> bool:
    with suppress(OSError), (path / VOCABULARY).open("rb") as file:
        return file.read(12) == b'{"units": [['
    return False


def defaults_version(run: Run | None, overwrite: bool) -> int:
    """The format version with whose defaults and recipes a command on `run` is read."""
    return FORMAT_VERSION if not run or (overwrite and run.summary().finished) else run.summary().began_under


def config_differences(run: Run, new: Config) -> list[str]:
    """Those that matter. The section of a stage that the run does not have has no effect on it."""
    stages = run.config.stages
    absent = (f"{name}." for name in get_args(StageName) if name not in stages)
    free = ("machine.", *absent, *(f"decoding.{name}" for name in TUNED if "tune_mmi" in stages))
    before = run.config.flat()
    return [
        f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
        for key, value in new.flat().items()
        if value != before[key] and not key.startswith(free)
    ]


def differences(run: Run, new: Manifest) -> list[str]:
    """In the config, the data, the vocabulary and the weights given by --from."""
    before, now = run.summary(), new.summary
    changes = {
        "the data (DATA, --valid, --text or how they are read) differs": before.data != now.data,
        f"the vocabulary had {before.vocabulary_size} units and now has {now.vocabulary_size}": (
            before.vocabulary_size != now.vocabulary_size
        ),
        "the weights given by --from differ": before.origin != now.origin,
    }
    return config_differences(run, new.config) + [change for change, found in changes.items() if found]


def is_unfinished_work(path: Path, manifest: Manifest) -> bool:
    """Whether `path` holds the run that `manifest` describes, part of the way through."""
    with suppress(UserError):
        run = Run.open(path)
        return not run.summary().finished and not differences(run, manifest)
    return False


def refuse(run: Run, differences: list[str]) -> None:
    """Raise an error if there are any `differences`."""
    if differences:
        state = "a finished run" if run.summary().finished else "a run that cannot be resumed like this"
        more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
        raise UserError(
            f"{run.path} holds {state}: {'; '.join(differences[:4])}{more}. "
            "Choose another --out, or replace it with --overwrite"
        )


def check_whole(run: Run) -> None:
    """Refuse a finished run that could not answer."""
    try:
        run.codec()
        run.weights()
    except (UserError, FileNotFoundError) as error:
        raise UserError(f"{error}. The run had finished; --overwrite trains it again") from None
