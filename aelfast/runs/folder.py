"""Reading a run folder. It holds JSON and safetensors only, so opening a stranger's runs no code."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from aelfast import schema
from aelfast.errors import UserError
from aelfast.runs.config import Config, StageName
from aelfast.runs.files import read_tensors
from aelfast.runs.migration import FORMAT_VERSION, VERSIONS, upgrade
from aelfast.text.codec import Codec
from aelfast.text.vocabulary import FILE as VOCABULARY

MANIFEST = "run.json"
WEIGHTS = "model.safetensors"
LOG = "log.jsonl"
# The subfolder in which a run that is to replace this one begins.
REPLACEMENT = ".replacement"


@dataclass(frozen=True)
class Summary:
    """What a run was trained on, and how far it has come."""

    finished: bool = False
    # The stages, their time and a sentence on how each ended include those of the run given by --from.
    ended: tuple[StageName, ...] = ()
    seconds: float = 0.0
    outcomes: tuple[str, ...] = ()
    vocabulary_size: int = 0
    unknown_rate: float = 0.0
    # The fingerprints of the prepared data and of the weights given by --from.
    data: str = ""
    origin: str = ""
    # Runs that start from this one hold out the same pairs, whatever their own seed.
    split_seed: int = 0
    # A command to resume the run is read with the defaults and recipes of this format version.
    began_under: Annotated[int, schema.Range(1, FORMAT_VERSION)] = FORMAT_VERSION


@dataclass(frozen=True)
class Manifest:
    """The content of run.json."""

    format_version: int = FORMAT_VERSION
    summary: Summary = field(default_factory=Summary)
    config: Config = field(default_factory=Config)


@dataclass(frozen=True)
class Run:
    """A run folder, finished or still in training."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        folder = Path(path)
        file = locate(folder, MANIFEST)
        if not file.is_file():
            reason = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
            raise UserError(f"{folder} is not a run folder: {reason}")
        try:
            content = json.loads(file.read_bytes())
            if not isinstance(content, dict) or not {"format_version", "config"} <= content.keys():
                raise ValueError("it has no format_version and config")
            if (version := content["format_version"]) in VERSIONS:
                return cls(folder, schema.build(Manifest, upgrade(schema.flatten(content), version)))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is damaged, or not aelfast's: {error}") from None
        raise UserError(
            f"{folder} has format version {version!r}, and this aelfast reads versions up to "
            f"{FORMAT_VERSION}; upgrade aelfast"
        )

    @property
    def config(self) -> Config:
        return self.manifest.config

    def summary(self) -> Summary:
        return self.manifest.summary

    def codec(self) -> Codec:
        return Codec.load(locate(self.path, VOCABULARY).parent, self.config.text)

    def weights(self) -> dict[str, Tensor]:
        """The best weights by validation, as a state dict for `aelfast.models.build`'s networks."""
        file = locate(self.path, WEIGHTS)
        if not file.is_file():
            reason = "it is missing" if self.summary().finished else "no validation has ended yet"
            raise UserError(f"{self.path} has no {WEIGHTS}: {reason}")
        return read_tensors(file)[0]

    def log(self) -> list[dict[str, Any]]:
        """The records of log.jsonl: `stage`, `step`, `split` ("train" or "valid"), and numbers."""
        file = locate(self.path, LOG)
        return parse_log(file.read_bytes()) if file.is_file() else []


def locate(folder: Path, name: str) -> Path:
    """A run's file. A replacement that has weights is the run, even if a kill has cut its move short."""
    new = folder / REPLACEMENT
    return new / name if (new / WEIGHTS).exists() and (new / name).exists() else folder / name


def parse_log(content: bytes) -> list[dict[str, Any]]:
    """The whole records in `content`. A trainer that is running, or was killed, may have left half of one."""
    records = []
    for line in content.splitlines():
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
            if isinstance(record, dict) and {"stage", "step", "split"} <= record.keys():
                records.append(record)
    return records
