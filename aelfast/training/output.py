"""Writing a run folder: claiming it, saving no more than is needed, and surviving a full disk."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from aelfast.errors import UserError
from aelfast.runs import Run
from aelfast.runs.files import write_atomically, write_tensors
from aelfast.runs.folder import LOG, MANIFEST, REPLACEMENT, VOCABULARY, WEIGHTS, Manifest
from aelfast.text.codec import Codec
from aelfast.training import resumption
from aelfast.training.checkpoints import Checkpoint, Checkpoints, Progress
from aelfast.training.logs import Log
from aelfast.training.replacement import begin_replacement, complete_replacement


class Output:
    """The run folder at `path`, for the one process that writes it."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path, self.say = path, say
        # Where files go: `path`, or its subfolder for as long as the run that this one replaces must stay.
        self.folder = path
        self._lock = FileLock(path / resumption.LOCK, blocking=False)
        self._log_failed = False
        self._at_start = True
        # The checksum of the weights last written, and better ones that wait for the next checkpoint.
        self._written = ""
        self._unwritten: dict[str, Tensor] = {}

    def claim(self, manifest: Manifest, codec: Codec, overwrite: bool) -> Checkpoint | Run | None:
        """Lock the folder. Returns the checkpoint to resume from, the run if it has finished, or None."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"another trainer is writing {self.path}") from None
        complete_replacement(self.path)
        self.manifest = manifest
        old = resumption.stored_run(self.path, overwrite)
        if old and not overwrite:
            resumption.refuse(old, resumption.differences(old, manifest))
            if old.summary().finished:
                resumption.check_whole(old)
                return old
        checkpoint = self._find_checkpoint()
        if checkpoint is None:
            # Time is first recorded with a checkpoint. A run that never had one has little to lose.
            if old and not overwrite and old.summary().seconds and (self.path / WEIGHTS).exists():
                raise UserError(
                    f"{self.path} has no checkpoint that can be read; train from its best weights with "
                    "--from and another --out, or start again with --overwrite"
                )
            self.folder = self.path if resumption.is_empty(self.path) else begin_replacement(self.path)
            self._write_manifest(manifest)
        write_atomically(self.folder / VOCABULARY, codec.vocabulary.to_json().encode())
        self._log = Log(self.folder, checkpoint.progress.log_size if checkpoint else 0)
        return checkpoint

    def _find_checkpoint(self) -> Checkpoint | None:
        """A command resumes its own unfinished work, with --overwrite or without."""
        for folder in (self.path / REPLACEMENT, self.path):
            if resumption.is_unfinished_work(folder, self.manifest) and (found := Checkpoints(folder).load()):
                self.folder = folder
                return found
        return None

    def release(self) -> None:
        """Unlock the folder. If training has failed, the best weights so far are written first."""
        try:
            self._flush()
        finally:
            self._lock.release()

    def log(self, stage: str, step: int, split: str, values: dict[str, float]) -> None:
        try:
            self._log.write(stage, step, split, values)
        except OSError as error:
            if not self._log_failed:
                self.say(f"could not write {self.folder / LOG} ({error.strerror}); training goes on")
            self._log_failed = True

    def save(self, checkpoint: Checkpoint) -> bool:
        """Whether training can be resumed from `checkpoint`. If not, the one before it stays."""
        at_start, self._at_start = self._at_start, False
        if at_start and not checkpoint.progress.step:
            return True  # The same command comes to this point again.
        self._flush()
        try:
            checkpoint.progress.log_size = self._log.size
            Checkpoints(self.folder).save(checkpoint)
            self.record(checkpoint.progress)
        except OSError as error:
            self.say(f"could not save a checkpoint ({error.strerror}); the one before it is kept")
            return False
        return True

    def publish(self, weights: dict[str, Tensor]) -> None:
        """Make `weights` the ones that the run answers with: the first at once, others with a checkpoint.

        Until then they are held by reference, so training must not change them.
        """
        self._unwritten = weights
        if not self._written:
            self._flush()

    def _flush(self) -> None:
        try:
            if self._unwritten:
                self._write_weights(self._unwritten)
        except OSError as error:
            self.say(f"could not write {self.folder / WEIGHTS} ({error.strerror})")

    def _write_weights(self, weights: dict[str, Tensor]) -> None:
        self._written = write_tensors(self.folder / WEIGHTS, weights, unless=self._written)
        self._unwritten = {}
        if self.folder != self.path:
            complete_replacement(self.path)
            self.folder = self.path
            self._log = Log(self.path, (self.path / LOG).stat().st_size)

    def finish(self, weights: dict[str, Tensor], progress: Progress) -> Run:
        self._unwritten = {}
        try:
            self._write_weights(weights)
            self.record(progress, finished=True)
        except OSError as error:
            raise UserError(
                f"could not write {error.filename} ({error.strerror}); "
                "once that is mended, the same command resumes from the last checkpoint"
            ) from None
        Checkpoints(self.path).clear()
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
        write_atomically(self.folder / MANIFEST, json.dumps(asdict(manifest), indent=1).encode() + b"\n")
