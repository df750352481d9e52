"""Conversations in plain text."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise
from pathlib import Path

from aelfast.text.readers.dialogue import Pairs, Turn, pairs_of
from aelfast.text.readers.drops import Drops
from aelfast.text.readers.files import read_lines
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.tables import first_lines

END_OF_TURN = "__eou__"  # DailyDialog's, in place of a tab
_TIME = r"\[?\d[\d/.:, -]{3,24}(?:\s?[AaPp][Mm])?\]?[ -]{0,3}"
_SPEAKER = re.compile(rf"\s*(?:{_TIME})?" + r"([^\W\d_][\w .#-]{0,23}?)\s*(?::\s|:$|：|:(?=[^\x00-\x7f]))")
_RULE = re.compile(r"\s*(?:[-=*#_]{3,}\s*)?")


def is_break(line: str) -> bool:
    """Whether `line` is empty or a rule such as ---, either of which ends a conversation."""
    return bool(_RULE.fullmatch(line))


def has_speakers(lines: Sequence[str]) -> bool:
    """Whether nearly every line starts with a label such as `User:`, of which there are few."""
    matches = [_SPEAKER.match(line) for line in lines if not is_break(line)]
    labels = [match[1] for match in matches if match]
    return len(labels) >= 0.8 * len(matches) and 2 <= len(set(labels)) <= max(2, len(labels) / 2)


def shows_conversations(path: Path, options: ReadOptions, *, alone: bool) -> bool:
    """Whether a file without tabs is plainly made of conversations.

    Parallel files have empty lines too, so those count only where no second such file was given.
    """
    lines = first_lines(read_lines(path, options.encoding))
    blocks = sum(not between for between, _ in groupby(lines, key=is_break))
    return has_speakers(lines) or (alone and blocks > max(1, len(lines) / 200))


def read_conversations(path: Path, options: ReadOptions, drops: Drops) -> Pairs:
    """One conversation a line."""
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if line.strip():
            texts = line.replace(END_OF_TURN, "\t").rstrip().split("\t")
            yield from pairs_of([Turn(number, text) for text in texts], drops)


def read_turns(path: Path, options: ReadOptions, drops: Drops) -> Pairs:
    """One turn a line, with or without its speaker."""
    sample = first_lines(read_lines(path, options.encoding))
    labelled = has_speakers(sample)
    numbered: Iterable[tuple[int, str]] = enumerate(read_lines(path, options.encoding), 1)
    if labelled and not any(_SPEAKER.match(one) and _SPEAKER.match(two) for one, two in pairwise(sample)):
        # An empty line follows every turn, so it takes a second one to end a conversation.
        both = pairwise(chain([(0, "")], numbered))
        numbered = (this for (_, above), this in both if this[1].strip() or not above.strip())
    for between, lines in groupby(numbered, key=lambda item: is_break(item[1])):
        turns: list[Turn] = []
        for number, line in () if between else lines:
            if labelled and (match := _SPEAKER.match(line)):
                turns.append(Turn(number, line[match.end() :], match[1].lower()))
            elif labelled and not turns:
                drops.add("without a speaker", number)
            else:  # among labelled lines, this one continues the turn above
                turns.append(Turn(number, line, turns[-1].speaker if turns else None))
        yield from pairs_of(turns, drops)
