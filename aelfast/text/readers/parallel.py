"""Parallel files: line n of a source file is answered by line n of its target file."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers.columns import NAMES, singular
from aelfast.text.readers.dialogue import Dialogues
from aelfast.text.readers.files import Input

SUFFIXES = ("src", "tgt", "trg", "source", "target")
_SOURCE_WORDS = {*NAMES["query"].split(), "from", "enc", "in", "x"}
_TARGET_WORDS = {*NAMES["response"].split(), "r", "to", "dec", "out", "y", "dst"}


def _words(path: Path) -> list[str]:
    name = str(path.absolute()).lower().removesuffix(".gz")
    return [singular(word) for word in re.findall(r"[^\W\d_]+|\d+", name)]


def _goes_before(source: Path, target: Path) -> bool:
    """Whether the paths differ only as train.src and train.tgt, or questions.txt and answers.txt, do."""
    changes = [(a, b) for a, b in zip_longest(_words(source), _words(target)) if a != b]
    return bool(changes) and all(a in _SOURCE_WORDS and b in _TARGET_WORDS for a, b in changes)


def with_partner(path: Path, others: Iterable[Path]) -> tuple[Path, Path] | None:
    """The source and the target, if the name of one of `others` makes it the other side of `path`."""
    found = [pair for other in others for pair in ((path, other), (other, path)) if _goes_before(*pair)]
    if len(set(found)) > 1:
        raise UserError(f"several files could go with {path}; pass --format parallel, with the files in twos")
    return found[0] if found else None


def in_twos(paths: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each source with the target after it, unless the names say otherwise, as after `*.src *.tgt`."""
    advice = "--format parallel takes files in twos, each source before its target"
    if len(paths) % 2:
        raise UserError(f"{advice}, but got {len(paths)}")
    pairs = list(zip(paths[0::2], paths[1::2], strict=True))
    for source, target in pairs:
        named = [other for other in paths if _goes_before(source, other)]
        if named and target not in named:
            raise UserError(f"{advice}, but {source} is followed by {target} and not by {named[0]}")
    return pairs


def read_parallel(source: Input, target: Input) -> Dialogues:
    for number, (query, response) in enumerate(zip_longest(source.lines(), target.lines()), 1):
        if query is None or response is None:
            one, two = (f"{file.path} has {sum(1 for _ in file.lines())}" for file in (source, target))
            raise UserError(f"{one} lines but {two}; parallel files must be equally long")
        yield number, query, response
