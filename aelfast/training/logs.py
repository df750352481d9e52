"""The JSON Lines log, and the same records for TensorBoard."""

import io
import json
import math
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from aelfast.runs.folder import LOG, parse_log

EVENTS = "tensorboard"


class Log:
    """Each record is written at once. TensorBoard's own writer has a thread, which a full disk would kill."""

    def __init__(self, run: Path, size: int) -> None:
        """Keep the first `size` bytes of the log: the steps after a checkpoint are about to be redone."""
        self.lines = run / LOG
        with self.lines.open("a+b") as file:
            file.seek(0)
            kept = file.read(size)
            file.truncate(len(kept))
        (run / EVENTS).mkdir(exist_ok=True)
        for old in (run / EVENTS).glob("events.out.tfevents.*.aelfast"):
            old.unlink()
        self.events = run / EVENTS / f"events.out.tfevents.{time.time_ns()}.aelfast"
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        _append(self.events, _framed([header, *map(_event, parse_log(kept))]))

    @property
    def size(self) -> int:
        return self.lines.stat().st_size

    def write(self, stage: str, step: int, split: str, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        record = {"stage": stage, "step": step, "split": split, "time": round(time.time(), 3), **finite}
        _append(self.lines, json.dumps(record).encode() + b"\n")
        _append(self.events, _framed([_event(record)]))


def _event(record: dict[str, Any]) -> Event:
    values = [
        Summary.Value(tag=f"{record['stage']}/{record['split']}/{name}", simple_value=value)
        for name, value in record.items()
        if name not in ("stage", "step", "split", "time")
    ]
    return Event(wall_time=record.get("time"), step=record["step"], summary=Summary(value=values))


def _framed(events: list[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _append(path: Path, content: bytes) -> None:
    """All of `content` or, if the disk is full, none of it."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(size)
            raise
