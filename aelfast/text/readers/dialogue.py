"""From one conversation to its pairs."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from aelfast.text.readers.drops import Drops

Pairs = Iterator[tuple[int, str, str]]  # the line, the query and the response

USERS = frozenset(["user", "human", "customer", "client", "prompter", "q", "question", "질문", "问"])
ASSISTANTS = frozenset(
    ["assistant", "gpt", "chatgpt", "bot", "ai", "model", "agent", "a", "answer", "답변", "答"]
)
MACHINERY = frozenset(["system", "developer", "tool", "function", "function_call", "observation", "ipython"])


class Turn(NamedTuple):
    line: int
    text: str
    speaker: str | None = None  # lower-cased


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """One turn for each run of messages from one speaker."""
    runs = [list(run) for _, run in groupby(turns, key=lambda turn: turn.speaker)]
    return [run[0]._replace(text=" ".join(turn.text for turn in run)) for run in runs]


def pairs_of(turns: Sequence[Turn], drops: Drops) -> Pairs:
    """Each turn with the next. Between a user and an assistant, only the assistant's turns are responses."""
    spoken = [turn for turn in turns if turn.speaker not in MACHINERY]
    speakers = {turn.speaker for turn in spoken}
    if None not in speakers:
        spoken = _merged(spoken)
    if len(spoken) < 2 and turns:
        drops.add("in a conversation of one turn", turns[0].line)
    served = bool(speakers & USERS and speakers & ASSISTANTS)
    for query, response in pairwise(spoken):
        if not served or response.speaker not in USERS:
            yield query.line, query.text, response.text
