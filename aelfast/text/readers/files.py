"""A file as its reader sees it: bytes and lines within limits, and the count of what is left out."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, cast

from aelfast.errors import UserError
from aelfast.text.readers.options import ReadOptions

MAX_LINE = 1_000_000  # characters in a line, a cell or a turn
MAX_RECORD = 64_000_000  # characters in a JSON record
MAX_DOCUMENT = 16_000_000  # characters in a file of YAML or subtitles
MAX_DEPTH = 100  # of nested lists and objects
MAX_EXPANSION = 200  # times a compressed file's size, once past MAX_RECORD; real text expands under 20 times
SAMPLE = 1_000  # lines, rows or pairs by which a file is judged

_CHUNK = 1 << 18
_EDGES = "\r\ufeff"  # files that were joined with `cat` have byte-order marks inside


def check_expansion(name: object, stored: int, expanded: int) -> None:
    if expanded > max(MAX_RECORD, MAX_EXPANSION * stored):
        raise UserError(f"{name} expands to over {MAX_EXPANSION} times its size; pass it as plain text")


def too_long(place: str) -> UserError:
    return UserError(f"{place} is over the limit of {MAX_LINE:,} characters")


def read_bytes(path: Path | None) -> Iterator[bytes]:
    """The file or standard input in pieces, as they arrive, through gzip if it is compressed."""
    with path.open("rb") if path else nullcontext(cast(io.BufferedReader, sys.stdin.buffer)) as raw:
        if path is None or not raw.peek(2).startswith(b"\x1f\x8b"):
            yield from iter(lambda: raw.read1(_CHUNK), b"")
            return
        stream, stored, expanded = gzip.GzipFile(fileobj=raw), path.stat().st_size, 0
        try:
            while chunk := stream.read(_CHUNK):
                expanded += len(chunk)
                check_expansion(path, stored, expanded)
                yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is cut short or damaged ({error})") from error


def read_text(path: Path | None, encoding: str) -> Iterator[str]:
    """The text in pieces, without a byte-order mark."""
    try:
        "a".encode(encoding)  # refuses the codecs that are not for text, such as zlib
    except (LookupError, UnicodeError) as error:
        raise UserError(f"--encoding {encoding} is not a known text encoding") from error
    decoder, line, first = codecs.getincrementaldecoder(encoding)(), 1, True
    advice = "name its encoding with --encoding, such as cp949, gbk, cp1252 or utf-16"
    try:
        for chunk in read_bytes(path):
            text = decoder.decode(chunk)
            if first and text:
                if text.count("\0") > len(text) / 10:
                    raise UnicodeError("it is full of zero bytes")
                text, first = text.removeprefix("\ufeff"), False
            line += text.count("\n")
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, errors="replace").count("\n")
        raise UserError(f"{path or 'standard input'} line {line} is not {encoding} text; {advice}") from error


def read_line_blocks(path: Path | str | None, encoding: str = "utf-8") -> Iterator[list[str]]:
    """The lines of a file, or of standard input for None, without their ends; a list as each piece arrives.

    Only a newline ends a line: U+2028 or a stray carriage return would shift one of two parallel files.
    A file with no newline at all has the carriage returns of Excel for Mac.
    """
    rest, count, end = "", 0, ""
    for text in read_text(None if path is None else Path(path), encoding):
        rest += text
        end = end or ("\n" if "\n" in rest else "\r" if path and "\r" in rest[:-1] else "")
        *lines, rest = rest.split(end or "\n")
        if len(lines[0] if lines else rest) > MAX_LINE:  # a later line is shorter than one piece
            raise too_long(f"{path or 'standard input'} line {count + 1}")
        count += len(lines)
        if lines:
            yield list(map(str.strip, lines, repeat(_EDGES)))
    if rest:
        yield [rest.strip(_EDGES)]


def read_lines(path: Path | str | None, encoding: str = "utf-8") -> Iterator[str]:
    """As `read_line_blocks`, a line at a time."""
    return chain.from_iterable(read_line_blocks(path, encoding))


def sample(items: Iterable[Any], length: Callable[[Any], int] = len) -> list[Any]:
    """The first items, or fewer if they are long."""
    taken, size = [], 0
    for item in islice(items, SAMPLE):
        taken.append(item)
        if (size := size + length(item)) > MAX_LINE:
            break
    return taken


@dataclass
class Drops:
    """For each reason, how many pairs were dropped and the line of the first."""

    reasons: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, reason: str, line: int, count: int = 1) -> None:
        before, first = self.reasons.get(reason, (0, line))
        self.reasons[reason] = (before + count, first)

    def describe(self, place: str = "line") -> list[str]:
        return [f"{n:,} {reason} (first at {place} {line})" for reason, (n, line) in self.reasons.items()]


@dataclass
class Input:
    """What a reader is given: a file, the user's options, and the count of what has been left out."""

    path: Path
    options: ReadOptions
    drops: Drops
    place: str = "line"  # what the numbers in messages count

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.options.encoding)

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())

    @cached_property
    def head(self) -> list[str]:
        return sample(self.lines())

    def text(self) -> str:
        """The whole text, for the formats that cannot be parsed in pieces."""
        text = ""
        for piece in read_text(self.path, self.options.encoding):
            if len(text := text + piece) > MAX_DOCUMENT:
                raise UserError(f"{self.path} is over the limit of {MAX_DOCUMENT:,} characters; split it")
        return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")

    def error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.path} {self.place} {line} {problem}")
