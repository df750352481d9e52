"""From messages to conversations, and from conversations to pairs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from aelfast.text.readers.columns import Layout, listing
from aelfast.text.readers.files import Drops, Input

MAX_MESSAGES = 5_000_000  # in a log, which is held in memory
USERS = {"user", "human", "customer", "client", "prompter", "q", "question", "질문", "问"}
ASSISTANTS = {"assistant", "gpt", "chatgpt", "bot", "ai", "model", "agent", "a", "answer", "답변", "答"}
MACHINERY = {"system", "developer", "tool", "function", "function_call", "observation", "ipython"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_LOCAL_TIME = re.compile(r"(?i)(\d+[/.-]\d+[/.-]\d+),? (\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?")


class Turn(NamedTuple):
    line: int
    text: str
    speaker: str | None = None  # lower-cased
    time: tuple[str, float] | None = None  # a scale, and a place on it


Pair = tuple[int, str, str]  # the line, the query and the response
Dialogues = Iterator[Pair | list[Turn]]  # what a reader yields: rows that are pairs, and conversations


def _time(text: str) -> tuple[str, float] | None:
    """A number or a time. 1/2/24 may be in either month, so each such day is a scale of its own."""
    if match := _LOCAL_TIME.fullmatch(text):
        day, hour, minute, second, half = match.groups("0")
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.lower() == "pm")
        return day, 3600 * hours + 60 * int(minute) + int(second)
    with suppress(ValueError, OverflowError):
        return "", datetime.fromisoformat(text).timestamp() if text[4:5] == "-" else float(text)
    return None


class Log:
    """The messages of a file, or of one list in it if `enclosed`: that is a conversation even without ids."""

    def __init__(self, file: Input, enclosed: bool = False) -> None:
        self.file, self.enclosed, self.count, self.prompts = file, enclosed, 0, 0
        self.turns: dict[object, list[Turn]] = defaultdict(list)

    def add(self, line: int, layout: Layout, cells: Sequence[str]) -> None:
        self.count += 1
        if self.count > MAX_MESSAGES:
            raise self.file.error(line, f"is past the limit of {MAX_MESSAGES:,} messages in a log; split it")
        speaker = (cells[layout.speaker[0]].strip().lower() or None) if layout.speaker else None
        key = [cells[index].strip() for index in layout.conversation]
        time = _time(cells[layout.order[0]].strip()) if key and layout.order else None
        if not any(key) and not self.enclosed:
            if len(cells) > 2 or key:  # another column might divide the file
                raise self.file.error(line, f"has no conversation_id, among {listing(layout.names)}")
            self.prompts += speaker == "system"
        self.turns[self.prompts, *key].append(Turn(line, cells[layout.text[0]], speaker, time))

    def conversations(self) -> Dialogues:
        """Each in order of time, if its times are on one scale. Many exports put the newest first."""
        spans = [(turns[0].time, turns[-1].time) for turns in self.turns.values()]
        trend = sum((a < b) - (a > b) for a, b in spans if a and b and a[0] == b[0])
        for turns in self.turns.values():
            timed = len({turn.time and turn.time[0] for turn in turns}) == 1
            yield sorted(turns[:: -1 if trend < 0 else 1], key=lambda turn: (timed and turn.time) or ())


def _adjacent(turns: list[Turn], drops: Drops) -> Iterator[Pair]:
    """Each turn with the next. Between a user and an assistant, only the assistant's turns are responses."""
    spoken = [turn for turn in turns if turn.speaker not in MACHINERY]
    speakers = {turn.speaker for turn in spoken}
    if None not in speakers:
        runs = (list(run) for _, run in groupby(spoken, key=lambda turn: turn.speaker))
        spoken = [Turn(run[0].line, " ".join([turn.text for turn in run]), run[0].speaker) for run in runs]
    if len(spoken) < 2 and turns:
        drops.add("in a conversation of one turn", turns[0].line)
    served = bool(speakers & USERS and speakers & ASSISTANTS)
    for query, response in pairwise(spoken):
        if not served or response.speaker not in USERS:
            yield query.line, query.text, response.text


def pairs_of(dialogues: Dialogues, drops: Drops) -> Iterator[Pair]:
    """Every pair with text on both sides."""
    for dialogue in dialogues:
        for pair in (dialogue,) if isinstance(dialogue, tuple) else _adjacent(dialogue, drops):
            if not pair[1].strip() or not pair[2].strip():
                drops.add("with an empty side", pair[0])
            elif not (pair[1].isascii() and pair[2].isascii()) and _SURROGATE.search(pair[1] + pair[2]):
                drops.add("with half a character", pair[0])  # an escaped emoji that was cut in two
            else:
                yield pair
