"""What a record of JSON, YAML or Parquet holds: a pair, a conversation, or many of either."""

import re
from collections.abc import Iterable
from typing import Any

from aelfast.errors import UserError
from aelfast.text.readers.columns import QUERY_NAMES, RESPONSE_NAMES, candidates, find_columns, listing
from aelfast.text.readers.dialogue import Pairs, Turn, pairs_of
from aelfast.text.readers.drops import Drops
from aelfast.text.readers.files import MAX_LINE, too_long
from aelfast.text.readers.options import ReadOptions

_CONVERSATION_KEYS = frozenset(
    ["messages", "conversations", "conversation", "dialog", "dialogue", "turns", "utterances", "chat"]
)
_COLLECTION_KEYS = frozenset(
    ["data", "pairs", "records", "rows", "items", "examples", "dialogs", "dialogues"]
)
_CONVERSATION_ID = re.compile(r"(?i)(conv(ersation)?|dialog(ue)?|session|thread|chat|channel)[ _-]?(id)?$")
_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author")
_TEXT_KEYS = ("content", "value", "text", "message", "utterance")


class Located(list[Any]):
    """A list that knows its line."""

    line: int


def _first(message: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((message[key] for key in keys if message.get(key) is not None), None)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return not isinstance(value, list)
    if candidates(list(value), RESPONSE_NAMES, None) or _CONVERSATION_KEYS.intersection(value):
        return False
    return any(key in value for key in _SPEAKER_KEYS) or value.keys() <= {"id", *_TEXT_KEYS}


def _is_conversation(items: list[Any]) -> bool:
    """Whether `items` are messages, and no field says that they are from different conversations."""
    keys = [key for key in items[0] if _CONVERSATION_ID.match(key)] if isinstance(items[0], dict) else []
    mixed = any(isinstance(item, dict) and item.get(key) != items[0][key] for key in keys for item in items)
    return not mixed and all(map(_is_message, items))


class Records:
    """Reads one file's records into pairs."""

    def __init__(self, place: str, options: ReadOptions, drops: Drops) -> None:
        self.place, self.options, self.drops = place, options, drops
        self.chosen = bool(options.query_column or options.response_column)
        self._understood = False
        self._columns: dict[tuple[str, ...], tuple[str, str]] = {}

    def read(self, records: Iterable[tuple[int, Any]]) -> Pairs:
        """A file of bare messages is one conversation; other fields might divide it, so those are refused."""
        messages: list[Turn] = []
        for line, record in records:
            if isinstance(record, dict) and record.keys() in ({"role", "content"}, {"from", "value"}):
                turn = self._turn(line, record)
                if turn.speaker == "system":
                    yield from pairs_of(messages, self.drops)
                    messages.clear()
                messages.append(turn)
            else:
                yield from self._pairs(line, record)
        yield from pairs_of(messages, self.drops)

    def _pairs(self, line: int, record: Any) -> Pairs:
        if isinstance(record, dict):
            yield from self._object(line, record)
        elif not isinstance(record, list):
            self.drops.add("in a record that is not a pair or a conversation", line)
        elif not record:
            self.drops.add("in an empty record", line)
        elif self.chosen and not any(isinstance(item, dict | list) for item in record):
            yield from self._object(line, {str(index): cell for index, cell in enumerate(record, 1)})
        elif not self.chosen and _is_conversation(record):
            line = getattr(record, "line", line)
            yield from pairs_of([self._turn(line, message) for message in record], self.drops)
        else:
            for item in record:
                yield from self._pairs(line, item)

    def _object(self, line: int, record: dict[str, Any]) -> Pairs:
        names = tuple(record)
        if names not in self._columns:
            if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
                for row in record["data"]:  # pandas' orient="split"
                    cells = row if isinstance(row, list) else [row]
                    yield from self._object(line, dict(zip(map(str, record["columns"]), cells, strict=False)))
                return
            if (inner := self._inner(record)) is not None:
                yield from self._pairs(line, inner)
                self._understood = True
                return
            if not self._learn_columns(line, names):
                return
        query, response = (record[name] for name in self._columns[names])
        if isinstance(query, dict) and isinstance(response, dict) and query.keys() == response.keys():
            if not _is_message(query):  # pandas' default: each column maps row labels to cells
                yield from (
                    (line, self._text(line, query[key]), self._text(line, response[key])) for key in query
                )
                return
        elif "instruction" in record and not self.options.query_column:  # Alpaca's task, and then its input
            query = f"{self._text(line, query)} {self._text(line, record.get('input'))}"
        yield line, self._text(line, query), self._text(line, response)

    def _inner(self, record: dict[str, Any]) -> Any:
        """The conversation or the collection that `record` wraps, unless it is a pair itself."""
        sides = ((QUERY_NAMES, self.options.query_column), (RESPONSE_NAMES, self.options.response_column))
        for keys in (_CONVERSATION_KEYS, _COLLECTION_KEYS):
            found = [
                value for key, value in record.items() if key.lower() in keys and isinstance(value, list)
            ]
            if len(found) == 1 and not all(candidates(list(record), *side) for side in sides):
                return found[0]
        if len(record) > 1 and all(key.isdecimal() and isinstance(row, dict) for key, row in record.items()):
            return list(record.values())  # pandas' orient="index"
        return None

    def _learn_columns(self, line: int, names: tuple[str, ...]) -> bool:
        """Whether records with these fields hold a pair. A fault in the first record is an error."""
        usable = [name for name in names if name != "input" or self.chosen or "instruction" not in names]
        try:
            query, response = find_columns(usable, self.options, f"{self.place} {line}")
        except UserError:
            if (
                names
                and not (self._columns or self._understood)
                and not _CONVERSATION_KEYS.intersection(names)
            ):
                raise
            self.drops.add("without the query's or the response's field", line)
            return False
        self._columns[names] = (usable[query], usable[response])
        return True

    def _turn(self, line: int, message: Any) -> Turn:
        if not isinstance(message, dict):
            return Turn(line, self._text(line, message))
        speaker = _first(message, _SPEAKER_KEYS)
        if isinstance(speaker, dict):
            speaker = _first(speaker, ("role", "name", "id"))
        unwanted = message.get("weight") in (0, "0")  # OpenAI's mark for a reply not to learn
        text = "" if unwanted else self._text(line, _first(message, _TEXT_KEYS))
        return Turn(line, text, None if speaker is None else str(speaker).strip().lower())

    def _text(self, line: int, value: Any) -> str:
        if isinstance(value, str):
            if len(value) > MAX_LINE:
                raise too_long(f"a text at {self.place} {line}")
            return value
        if value is None or value != value:  # pandas writes a missing cell as NaN
            return ""
        if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
            return " ".join(self._text(line, part.get("text")) for part in value)  # OpenAI's text and images
        if isinstance(value, list) and (
            len(value) == 1 or all(isinstance(item, dict) and "role" in item for item in value)
        ):
            return self._text(line, value[-1])  # of a prompt given as messages, the last is what is answered
        if isinstance(value, dict) and any(key in value for key in _TEXT_KEYS):
            return self._text(line, _first(value, _TEXT_KEYS))
        if isinstance(value, dict | list | bytes):
            held = f"an object with {listing(list(value))}" if isinstance(value, dict) else "a list or bytes"
            raise UserError(f"{self.place} {line} has {held} where a text should be")
        return str(value)
