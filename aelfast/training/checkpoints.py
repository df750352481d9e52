"""Everything needed to go on from a step, in one safetensors file."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from aelfast.errors import UserError
from aelfast.runs.files import PARTIAL, read_tensors, write_tensors
from aelfast.terminal import say

Scores = dict[str, float]


@dataclass
class Progress:
    """The place in a run. Batches and random numbers follow from the stage and the step."""

    # These span the stages. `stage` is an index into the config's.
    stage: int = 0
    seconds: float = 0.0
    log_size: int = 0
    outcomes: dict[str, str] = field(default_factory=dict)
    tuned: dict[str, float] = field(default_factory=dict)

    step: int = 0
    # The validation scores before the stage's first step, and those of the weights to keep.
    start: Scores = field(default_factory=dict)
    best: Scores = field(default_factory=dict)
    best_step: int = 0
    # Validations in a row that were no better, and steps in a row that were not finite.
    stalls: int = 0
    skips: int = 0
    # Why the guard last refused weights that were more diverse than the first.
    refusal: str = ""
    # Why the stage ended before its last step.
    halted: str = ""
    # Whether the stage began with the sampled softmax, which it then keeps on any device.
    sampled: bool = False

    def at_stage(self, stage: int) -> "Progress":
        return Progress(stage, self.seconds, self.log_size, self.outcomes, self.tuned)


class Checkpoint(NamedTuple):
    progress: Progress
    # "weights", "best" (those trained, at `best_step`), the stage's "memory", and each optimiser's state.
    parts: dict[str, dict[str, Tensor]]


class Checkpoints:
    """The numbered checkpoints of the run folder `run`, of which the newest two are kept."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def files(self) -> list[Path]:
        """Oldest first. The leading zero spares a file that a user has named by its date."""
        return sorted(self.folder.glob("0" + "[0-9]" * 7 + ".safetensors"))

    def clear(self) -> None:
        """Remove what a trainer wrote, and the folder unless it holds anything else."""
        for file in (*self.files(), self.folder / PARTIAL):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def save(self, checkpoint: Checkpoint) -> None:
        self.folder.mkdir(exist_ok=True)
        older = self.files()
        number = int(older[-1].stem) + 1 if older else 1
        tensors = {f"{part}/{k}": v for part, content in checkpoint.parts.items() for k, v in content.items()}
        metadata = {"progress": json.dumps(asdict(checkpoint.progress))}
        write_tensors(self.folder / f"{number:08}.safetensors", tensors, metadata)
        for file in older[:-1]:
            file.unlink()

    def load(self) -> Checkpoint | None:
        """The newest that can be read. Damaged ones after it are removed, lest they displace it."""
        damaged: list[Path] = []
        for file in reversed(self.files()):
            try:
                tensors, metadata = read_tensors(file)
                progress = Progress(**json.loads(metadata["progress"]))
            except (UserError, KeyError, TypeError, ValueError):
                say(f"the checkpoint {file} is damaged; trying the one before it")
                damaged.append(file)
                continue
            parts: dict[str, dict[str, Tensor]] = {}
            for key, tensor in tensors.items():
                part, _, name = key.partition("/")
                parts.setdefault(part, {})[name] = tensor
            for newer in damaged:
                newer.unlink()
            return Checkpoint(progress, parts)
        return None
