"""Another system's replies, for `aelfast score` and `compare`, and what it was trained on."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

import numpy as np

from aelfast.errors import UserError
from aelfast.terminal import say
from aelfast.text.analysers import analyse
from aelfast.text.readers import read_lines
from aelfast.text.selection import commonest_words
from aelfast.text.survey import language_warnings
from aelfast.text.words import Word

_BLOCK = 1_000  # texts analysed at a time


def read_aligned(names: Sequence[str], encoding: str, language: str) -> list[list[str]]:
    """The lines of the references' file and of those that go with it; "-" is standard input.

    An empty line is an empty reply, unless it is empty in every file, as the last often is.
    """
    files = [list(read_lines(None if name == "-" else name, encoding)) for name in names]
    for name, lines in zip(names, files, strict=True):
        if len(lines) != len(files[0]):
            raise UserError(
                f"{name} has {len(lines)} lines but {names[0]} has {len(files[0])}; "
                "they must match line for line, and an empty line counts"
            )
    if not any(map(str.strip, files[0])):
        raise UserError(f"{names[0]} has no references: it is empty")
    counts = _count_words(files[0][:_BLOCK], language)
    for warning in language_warnings(list(counts), np.array(list(counts.values())), language):
        say(f"Warning: {warning}")
    rows = [row for row in zip(*files, strict=True) if any(map(str.strip, row))]
    return [list(lines) for lines in zip(*rows, strict=True)]


def read_systems(
    names: Sequence[str], encoding: str, count: int, taken: Collection[str]
) -> dict[str, list[str]]:
    """The `count` replies in each file, by its name. Another row of the comparison has each `taken` name."""
    systems: dict[str, list[str]] = {}
    for name in names:
        if name in taken or name in systems:
            raise UserError(f"two rows would be named {name}; write this file as ./{name}, and give it once")
        lines = list(read_lines(None if name == "-" else name, encoding))
        if len(lines) < count or any(map(str.strip, lines[count:])):
            raise UserError(
                f"{name} has {len(lines):,} lines but --data has {count:,} pairs; "
                "it needs a reply to each, in their order, and an empty line counts"
            )
        systems[name] = lines[:count]
    return systems


def common_words(pairs: Iterable[tuple[str, str]], language: str) -> list[str]:
    """The words that Novelty counts as dull for a system trained on `pairs`."""
    return commonest_words(list(_count_words(chain.from_iterable(pairs), language).items()))


def _count_words(texts: Iterable[str], language: str) -> Counter[Word]:
    counts: Counter[Word] = Counter()
    source = iter(texts)
    while block := list(islice(source, _BLOCK)):
        counts.update(chain.from_iterable(analyse(block, language)))
    return counts
