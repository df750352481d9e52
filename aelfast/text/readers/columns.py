"""Finding the query's and the response's column among a table's or a record's names."""

import re
import unicodedata
from collections.abc import Sequence

from aelfast.errors import UserError
from aelfast.text.readers.options import ReadOptions

QUERY_NAMES = frozenset(
    """q query question prompt input instruction context source src post utterance request message user human
    customer text userinput usermessage inputtext sourcetext questiontext 질문 问题 问 提问""".split()  # noqa: SIM905
)
RESPONSE_NAMES = frozenset(
    """a response reply answer completion output target tgt trg assistant bot chatbot agent gpt botresponse
    outputtext targettext answertext responsetext 답변 대답 응답 回答 答案 答 回复""".split()  # noqa: SIM905
)
# These often name a third column, such as a passage or an author, so any other name wins over them.
_VAGUE = frozenset(["context", "text", "source", "user", "customer", "agent", "bot", "target"])

ADVICE = "choose two with --query-column and --response-column"


def plain_name(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).lower())


def singular(name: str) -> str:
    return name if len(name) < 4 else re.sub("ies$", "y", name).removesuffix("s")


def candidates(names: Sequence[str], usual: frozenset[str], chosen: str | None) -> list[int]:
    """The columns that the user's choice, or else a usual name, could mean."""
    if chosen is not None:
        exact = [index for index, name in enumerate(names) if name == chosen]
        wanted = plain_name(chosen)
        return exact or [index for index, name in enumerate(names) if wanted and plain_name(name) == wanted]
    keys = [singular(plain_name(name)) for name in names]
    found = [index for index, key in enumerate(keys) if key in usual]
    return [index for index in found if keys[index] not in _VAGUE] or found


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return f"{shown}, ..." if len(names) > 20 else shown


def find_columns(names: Sequence[str], options: ReadOptions, place: str) -> tuple[int, int]:
    """The positions of the query and the response, or an error that lists `names`."""
    sides = (
        ("query", QUERY_NAMES, options.query_column),
        ("response", RESPONSE_NAMES, options.response_column),
    )
    positions = []
    for side, usual, chosen in sides:
        if chosen and chosen.isdecimal() and len(chosen) < 9:
            found = [int(chosen) - 1] if 1 <= int(chosen) <= len(names) else []
        else:
            found = candidates(names, usual, chosen)
        if len(found) != 1:
            what = f"{side} column" if chosen is None else f"column {chosen!r}"
            raise UserError(
                f"{place} has {'more than one' if found else 'no'} {what} among {listing(names)}; {ADVICE}"
            )
        positions += found
    if positions[0] == positions[1]:
        raise UserError(
            f"{place}: {names[positions[0]]!r} is both the query's and the response's column; {ADVICE}"
        )
    return positions[0], positions[1]
