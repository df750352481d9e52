"""What a record of JSON, YAML or Parquet holds: a pair, a message, a conversation, or many of them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat
from typing import Any

from aelfast.errors import UserError
from aelfast.text.readers.columns import Layout, listing
from aelfast.text.readers.dialogue import Dialogues, Log
from aelfast.text.readers.files import MAX_LINE, Input

_TURNS = {"messages", "conversation", "dialog", "dialogue", "turns", "utterances", "chat"}
_CONVERSATIONS = _TURNS | {"conversations"}
_MAYBE_TURNS = {"content", "log", "transcript", "thread"}  # if they hold objects, and not a message's parts
_COLLECTIONS = {"data", "pairs", "records", "rows", "items", "examples", "dialogs", "dialogues"}
_ID = re.compile(r"(?i)^(?:id|conv|dialog|chat|session|[a-z]?[\W_]?\d)|\d{3}")
_layout = lru_cache(Layout)


class Located(list[Any]):
    """A list that knows its items' lines."""

    lines: list[int]


def _label(value: Any) -> str:
    """A speaker, an id or a time as text."""
    if isinstance(value, dict):
        value = value.get("role") or value.get("name") or value.get("id")
    return "" if value is None else str(value)


def _contents(record: dict[str, Any], layout: Layout, key: str | None) -> list[tuple[str, Any]]:
    """The dialogues that `record` wraps, each with its key; nothing if it is a pair or a message itself."""
    fields = [(name.lower(), value) for name, value in record.items()]
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):  # pandas' "split"
        rows = (row for row in record["data"] if isinstance(row, list))
        return [("", [dict(zip(map(str, record["columns"]), row, strict=False)) for row in rows])]
    labels, known = fields[0][1], layout.is_pair or layout.is_message
    columns = all(isinstance(cell, dict) and cell.keys() == labels.keys() for _, cell in fields)
    if known and columns and not labels.keys() & {"content", "value", "text"}:  # pandas' default
        return [("", [{name: column[label] for name, column in fields} for label in labels])]
    lists: list[tuple[str, Any]] = [(name, value) for name, value in fields if isinstance(value, list)]
    objects = [f for f in lists if f[1] and all(type(item) is dict and "type" not in item for item in f[1])]
    who = layout.speaker and layout.text and fields[layout.speaker[0]][1]
    alone = who and (key in _TURNS or (len(who) == 1 if isinstance(who, list) else "speaker" in record))
    if (layout.is_pair and not layout.vague) or (alone and fields[layout.text[0]] not in objects):
        return []
    found = [f for f in lists if f[0] in _CONVERSATIONS] or [f for f in objects if f[0] in _MAYBE_TURNS]
    if not found and not known:
        nested = [(name, value) for name, value in fields if isinstance(value, list | dict)]
        if len(nested) == len(fields) and all(_ID.search(name) for name, _ in lists):
            return fields
        found = [field for field in nested if field[0] in _COLLECTIONS | _CONVERSATIONS]
    return found if len(found) == 1 else []


class Records:
    """Reads one file's records. One that cannot be read is an error if it is the first, and else dropped."""

    def __init__(self, file: Input) -> None:
        self.file, self.options, self._understood = file, file.options, False

    def read(self, records: Iterable[tuple[int, Any]], key: str | None = None) -> Dialogues:
        """The file's records, or the items of a list under `key`."""
        log = Log(self.file, enclosed=key is not None)
        for line, record in records:
            if isinstance(record, dict) and record:
                yield from self._object(line, record, key, log)
            elif isinstance(record, list) and record:
                yield from self._nested(line, "", record)
            else:
                self.file.drops.add("in a record that is not a pair or a conversation", line)
        yield from log.conversations()

    def _nested(self, line: int, key: str, items: Any) -> Dialogues:
        lines = getattr(items, "lines", repeat(line))
        if isinstance(items, dict):
            return self.read([(line, items)])
        if self.options.chosen and not any(isinstance(item, dict | list) for item in items):
            items = [{str(index): cell for index, cell in enumerate(items, 1)}]
        elif not any(isinstance(item, list) for item in items):
            items = [item if isinstance(item, dict) else {"text": item} for item in items]
        return self.read(zip(lines, items, strict=False), key)

    def _object(self, line: int, record: dict[str, Any], key: str | None, log: Log) -> Dialogues:
        if isinstance(record.get("instruction"), str) and "input" in record and not self.options.query_column:
            record["instruction"] += " " + self._text(line, record.pop("input"))  # as in Alpaca
        bare = key is not None and len(record) - ("id" in record) == 1
        layout = _layout(tuple(record), self.options, bare or (bool(key) and key not in _COLLECTIONS))
        cells = list(record.values())
        if {dict, list, Located} & set(map(type, cells)) and (contents := _contents(record, layout, key)):
            for name, items in contents:
                yield from self._nested(line, name, items)
        elif key is not None and "role" in record and not layout.text and not layout.query:  # a tool call
            yield from self._object(line, record | {"text": None}, key, log)
        elif layout.problem:
            if not self._understood and not _CONVERSATIONS & record.keys():
                raise self.file.error(line, layout.problem)
            self.file.drops.add("without the query's or the response's field", line)
        elif layout.is_pair:
            self._understood = True
            yield line, self._text(line, cells[layout.query[0]]), self._text(line, cells[layout.response[0]])
        else:
            self._understood, text, cells = True, cells[layout.text[0]], list(map(_label, cells))
            parts = text if isinstance(text, list) and all(isinstance(part, str) for part in text) else [text]
            wanted = record.get("weight") not in (0, "0")  # OpenAI's mark for a reply not to learn
            cells[layout.text[0]] = " ".join([self._text(line, part) for part in parts if wanted])
            log.add(line, layout, cells)

    def _text(self, line: int, value: Any) -> str:
        if isinstance(value, str):
            if len(value) > MAX_LINE:
                raise self.file.error(line, f"has a text over the limit of {MAX_LINE:,} characters")
            return value
        if isinstance(value, UserError):
            raise value
        if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
            return " ".join(self._text(line, part.get("text")) for part in value)  # OpenAI's text and images
        if isinstance(value, list) and (not value[1:] or all(type(v) is dict and "role" in v for v in value)):
            return self._text(line, value[-1])  # of a prompt given as messages, the last is what is answered
        if isinstance(value, dict) and (found := _layout(tuple(value), self.options).text):
            return self._text(line, list(value.values())[found[0]])
        if isinstance(value, dict | list | bytes):
            held = f"an object with {listing(list(value))}" if isinstance(value, dict) else "a list or bytes"
            raise self.file.error(line, f"has {held} where a text should be")
        return "" if value is None or value != value else str(value)  # pandas writes a missing cell as NaN
