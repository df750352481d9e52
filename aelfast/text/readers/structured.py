"""Parsing JSON, JSON Lines, YAML and Parquet into records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from aelfast.errors import UserError
from aelfast.text.extras import require
from aelfast.text.readers.files import MAX_DEPTH, MAX_RECORD, check_expansion, read_text
from aelfast.text.readers.records import Located

Numbered = Iterator[tuple[int, Any]]

_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # the answer 1.50 stays as written
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # every scalar is text, so the reply No is not False
_MAX_ALIASED = 1_000_000
_LONGEST_CONVERSATION = 10_000


def _too_deep(path: Path, line: int) -> UserError:
    return UserError(f"{path} line {line} is nested over the limit of {MAX_DEPTH} levels")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


class _JsonStream:
    """One value at a time from a file, so that memory follows the largest record and not the file."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.pieces = path, read_text(path, encoding)
        self.text, self.at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        """At least double what is held, which keeps the parsing of a long record linear."""
        held = len(self.text) - self.at
        if held > MAX_RECORD:
            raise UserError(
                f"{self.path} line {self.line} starts a record over the limit of {MAX_RECORD:,} characters"
            )
        parts, added = [self.text[self.at :]], 0
        for piece in self.pieces:
            parts.append(piece)
            added += len(piece)
            if added > min(held, MAX_RECORD - held):
                break
        if added:
            self.text, self.at = "".join(parts), 0
        return added > 0

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            self.advance(space.end() if space else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def invalid(self, reason: str, position: int) -> UserError:
        line = self.line + self.text.count("\n", self.at, position)
        return UserError(
            f"{self.path} line {line} is not valid JSON ({reason}, in the record from line {self.line})"
        )

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise _too_deep(self.path, self.line) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_off and self._read_more():
                    continue
                raise self.invalid(error.msg.removesuffix(" at"), error.pos) from error
            if end < len(self.text) or not self._read_more():  # a number may go on in the next piece
                break
        line = self.line
        brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
        if brackets > MAX_DEPTH and _depth(value) > MAX_DEPTH:
            raise _too_deep(self.path, line)
        self.advance(end)
        return line, value

    def elements(self) -> Numbered:
        """The values of the array that starts here."""
        self.advance(self.at + 1)
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self.advance(self.at + 1)
            elif self.peek() != "]":
                raise self.invalid("Expecting ',' or ']'", self.at)
        self.advance(self.at + 1)


def _is_one_array(path: Path, encoding: str) -> bool:
    """Whether the file is an array of records, and not JSON Lines of arrays or a single list of turns."""
    stream = _JsonStream(path, encoding)
    if stream.peek() != "[":
        return False
    for count, (_, element) in enumerate(stream.elements()):
        if not isinstance(element, dict | list):
            return False
        if count == _LONGEST_CONVERSATION:
            return True
    return not stream.peek()


def json_records(path: Path, encoding: str) -> Numbered:
    """The elements of a file that is one array, or else the file's values in turn."""
    stream = _JsonStream(path, encoding)
    if _is_one_array(path, encoding):
        stream.peek()
        yield from stream.elements()
    while stream.peek():
        yield stream.value()


def _check_yaml(path: Path, text: str) -> None:
    """Measure nesting and what aliases repeat from the parser's events, before anything is built."""
    sizes: dict[str, tuple[int, int]] = {}  # each anchor's characters and depth
    open_: list[tuple[str | None, int, int]] = []  # anchor, the size at its start, the deepest level inside
    size = aliased = 0
    for event in yaml.parse(text, _LOADER):
        line = event.start_mark.line + 1 if event.start_mark else 1
        anchor, depth = getattr(event, "anchor", None), len(open_)
        if isinstance(event, yaml.AliasEvent):
            repeated, levels = sizes.get(anchor or "", (MAX_RECORD, 0))
            size, aliased, depth = size + repeated, aliased + repeated, depth + levels
            if aliased > _MAX_ALIASED:
                raise UserError(
                    f"{path} line {line}: the alias *{anchor} has no finished anchor, or aliases repeat over "
                    f"the limit of {_MAX_ALIASED:,} characters; quote any turn that starts with *"
                )
        elif isinstance(event, yaml.ScalarEvent):
            size += len(event.value) + 1
            sizes.update({anchor: (len(event.value) + 1, 0)} if anchor else {})
        elif isinstance(event, yaml.CollectionStartEvent):
            sizes.pop(anchor or "", None)  # an earlier document's
            open_.append((anchor, size, depth + 1))
            size, depth = size + 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, depth = open_.pop()
            sizes.update({anchor: (size - start, depth - len(open_))} if anchor else {})
        if depth > MAX_DEPTH:
            raise _too_deep(path, line)
        if open_:
            open_[-1] = (*open_[-1][:2], max(open_[-1][2], depth))


def _located(items: list[Any], node: yaml.Node) -> Located:
    located = Located(items)
    located.line = node.start_mark.line + 1
    return located


def _rejoined(turn: Any) -> Any:
    """YAML reads the unquoted turn `Note: it rains` as a mapping."""
    if isinstance(turn, dict) and len(turn) == 1 and all(isinstance(value, str) for value in turn.values()):
        return ": ".join(*turn.items())
    return turn


def _yaml_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {str(_yaml_value(key)): _yaml_value(value) for key, value in node.value}
    if not isinstance(node, yaml.SequenceNode):
        return node.value
    items = [_yaml_value(child) for child in node.value]
    if any(isinstance(item, list) for item in items):  # among conversations, bare text has lost a dash
        pairs = zip(items, node.value, strict=True)
        items = [_located([item], child) if isinstance(item, str) else item for item, child in pairs]
    elif any(isinstance(item, str) for item in items):
        items = [_rejoined(item) for item in items]
    return _located(items, node)


def yaml_records(path: Path, encoding: str) -> Numbered:
    pieces, size = [], 0
    for piece in read_text(path, encoding):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_RECORD:
            raise UserError(f"{path} is over the limit of {MAX_RECORD:,} characters for YAML; split it")
    text = "".join(pieces)
    try:
        _check_yaml(path, text)
        for document in yaml.compose_all(text, _LOADER):
            yield document.start_mark.line + 1, _yaml_value(document)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path} line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise UserError(f"{place} is not valid YAML ({problem})") from error


def parquet_records(path: Path) -> Numbered:
    arrow, parquet = (require(module, "parquet", "Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    row, expanded, stored = 1, 0, path.stat().st_size
    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            check_expansion(path, stored, sum(group.total_byte_size for group in groups))
            for batch in file.iter_batches(batch_size=256):  # a dictionary's one value can fill every row
                expanded += batch.nbytes
                check_expansion(path, stored, expanded)
                yield from enumerate(batch.to_pylist(), row)
                row += len(batch)
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error})") from error
