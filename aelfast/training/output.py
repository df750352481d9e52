"""Writing a run folder: claiming it, deciding whether to resume, and surviving a full disk."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from aelfast.errors import UserError
from aelfast.runs import FORMAT_VERSION, Config, Run
from aelfast.runs.files import PARTIAL, write_atomically, write_tensors
from aelfast.runs.folder import LOG, MANIFEST, WEIGHTS, Manifest
from aelfast.text.codec import Codec
from aelfast.text.vocabulary import FILE as VOCABULARY
from aelfast.training.checkpoints import Checkpoint, Checkpoints, Progress
from aelfast.training.logs import Log
from aelfast.training.stages.mmi import TUNED

LOCK = ".lock"


class Output:
    """The run folder at `path`, for the one process that writes it."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path, self.say = path, say
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock = FileLock(path / LOCK, blocking=False)
        self._log_failed = False

    def version(self) -> int:
        """The format version whose defaults and recipes a command on this folder is read with."""
        return (
            Run.open(self.path).summary().began_under if (self.path / MANIFEST).is_file() else FORMAT_VERSION
        )

    def check(self, config: Config, overwrite: bool) -> None:
        """Refuse a folder that is someone else's, or another config's. Nothing is created or changed."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file, not a folder")
        if not self.path.exists() or {file.name for file in self.path.iterdir()} <= {LOCK, PARTIAL}:
            return
        if not (self.path / MANIFEST).exists():
            raise UserError(f"{self.path} is not empty and is not a run folder; choose another --out")
        old = Run.open(self.path)
        if not overwrite:
            self._refuse(old, _differences(old.config, config))

    def claim(self, manifest: Manifest, codec: Codec, overwrite: bool) -> Checkpoint | Run | None:
        """Lock the folder. Returns the checkpoint to resume from, the run if it has finished, or None."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"another trainer is writing {self.path}") from None
        self.check(manifest.config, overwrite)
        self.manifest = manifest
        checkpoint = None
        if (self.path / MANIFEST).exists():
            old = Run.open(self.path)
            differences = _differences(old.config, manifest.config) + _other_inputs(old, manifest)
            if not overwrite:
                self._refuse(old, differences)
                if old.summary().finished:
                    return old
            # A command with --overwrite resumes its own unfinished work, like any other.
            if not differences and not old.summary().finished:
                checkpoint = self.checkpoints.load()
            if checkpoint is None and (self.path / WEIGHTS).exists() and not overwrite:
                raise UserError(
                    f"{self.path} has no checkpoint that can be read; train from its best weights with "
                    "--from and another --out, or start again with --overwrite"
                )
        if checkpoint is None:
            # Only what a trainer wrote is removed.
            for file in (*self.checkpoints.files(), self.path / WEIGHTS):
                file.unlink(missing_ok=True)
            self._write_manifest(manifest)
        write_atomically(self.path / VOCABULARY, codec.vocabulary.to_json().encode())
        self._log = Log(self.path, checkpoint.progress.log_size if checkpoint else 0)
        return checkpoint

    def release(self) -> None:
        self._lock.release()

    def log(self, stage: str, step: int, split: str, values: dict[str, float]) -> None:
        try:
            self._log.write(stage, step, split, values)
        except OSError as error:
            if not self._log_failed:
                self.say(f"could not write {self.path / LOG} ({error.strerror}); training goes on")
            self._log_failed = True

    def save(self, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint was written. If not, the one before it stays, and training can go on."""
        checkpoint.progress.log_size = self._log.size
        try:
            self.checkpoints.save(checkpoint)
            self.record(checkpoint.progress)
        except OSError as error:
            self.say(f"could not save a checkpoint ({error.strerror}); the one before it is kept")
            return False
        return True

    def publish(self, weights: dict[str, Tensor]) -> None:
        """Make `weights` the ones that the run answers with, if the disk allows."""
        try:
            write_tensors(self.path / WEIGHTS, weights)
        except OSError as error:
            self.say(f"could not write {self.path / WEIGHTS} ({error.strerror}); training goes on")

    def finish(self, weights: dict[str, Tensor], progress: Progress) -> Run:
        try:
            write_tensors(self.path / WEIGHTS, weights)
            self.record(progress, finished=True)
        except OSError as error:
            raise UserError(
                f"could not write {error.filename} ({error.strerror}); "
                "once that is mended, the same command resumes from the last checkpoint"
            ) from None
        shutil.rmtree(self.checkpoints.folder, ignore_errors=True)
        return Run.open(self.path)

    def record(self, progress: Progress, finished: bool = False) -> None:
        config = self.manifest.config
        summary = replace(
            self.manifest.summary,
            finished=finished,
            ended=tuple(progress.outcomes),  # type: ignore[arg-type]
            outcomes=tuple(progress.outcomes.values()),
            seconds=round(progress.seconds, 3),
        )
        decoding = replace(config.decoding, **progress.tuned)  # type: ignore[arg-type]
        self._write_manifest(Manifest(summary=summary, config=replace(config, decoding=decoding)))

    def _write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(asdict(manifest), indent=1).encode() + b"\n")

    def _refuse(self, old: Run, differences: list[str]) -> None:
        if differences:
            state = "a finished run" if old.summary().finished else "a run that cannot be resumed like this"
            more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
            raise UserError(
                f"{self.path} holds {state}: {'; '.join(differences[:4])}{more}. "
                "Choose another --out, or replace it with --overwrite"
            )


def _differences(old: Config, new: Config) -> list[str]:
    free = ("machine.", *(f"decoding.{name}" for name in TUNED if "tune_mmi" in old.stages))
    before = old.flat()
    return [
        f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
        for key, value in new.flat().items()
        if value != before[key] and not key.startswith(free)
    ]


def _other_inputs(old: Run, new: Manifest) -> list[str]:
    before, now = old.summary(), new.summary
    changes = {
        "the data (DATA, --valid, --text or how they are read) differs": before.data != now.data,
        f"the vocabulary had {before.vocabulary_size} units and now has {now.vocabulary_size}": (
            before.vocabulary_size != now.vocabulary_size
        ),
        "the weights given by --from differ": before.origin != now.origin,
    }
    return [change for change, found in changes.items() if found]
