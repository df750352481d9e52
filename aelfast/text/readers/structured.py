"""Parsing JSON, JSON Lines, YAML and Parquet into records."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, cast

import yaml

from aelfast.errors import UserError
from aelfast.text.extras import require
from aelfast.text.readers.files import MAX_DEPTH, MAX_RECORD, Input, check_expansion, read_text
from aelfast.text.readers.records import Located

MAX_NODES = 500_000  # texts, lists and mappings in a YAML file; PyYAML holds about 500 bytes for each
_MAX_ALIASED = 1_000_000
_TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels"
_ONE_ARRAY = re.compile(r"(?!\s*\[.*]\s*[\r\n]\s*\[)\s*\[(?=\s*[][{])")  # of records; not an array a line
_TOKEN = re.compile(r"[^\s,\ufeff]")
_COMMENT = re.compile(r" #(\S)?.*")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # every scalar is text, so the reply No is not False


def _mapping(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(items)) < len(items):
        key = Counter(key for key, _ in items).most_common(1)[0][0]
        raise KeyError(f"starts a record that repeats the key {key[:40]!r}; pass joined files one by one")
    return mapping


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0) if isinstance(value, dict | list) else 0


def json_records(file: Input) -> Iterator[tuple[int, Any]]:
    """The elements of a file that is one array, or else its values in turn, from a window on the text.

    Streaming parsers refuse the NaN that Python writes, and turn half an emoji into a question mark.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_mapping, parse_int=str, parse_float=str, strict=False)
    pieces = filter(None, read_text(file.path, file.options.encoding))
    text, line = "".join(islice(pieces, 8)), 1
    array = _ONE_ARRAY.match(text)
    start, at = 0, array.end() if array else 0
    while True:
        at = token.start() if (token := _TOKEN.search(text, at)) else len(text)
        line, start = line + text.count("\n", start, at), at
        if array and text.startswith("]", at):
            array, at = None, at + 1
            continue
        try:
            value, at = decoder.raw_decode(text, at)
            if text.count("[", start, at) + text.count("{", start, at) > MAX_DEPTH < _depth(value):
                raise RecursionError
        except (RecursionError, KeyError) as error:
            raise file.error(line, error.args[0] if isinstance(error, KeyError) else _TOO_DEEP) from None
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if cut_off and len(text) - at > MAX_RECORD:
                raise file.error(line, f"has a record over the limit of {MAX_RECORD:,} characters") from None
            if cut_off and (more := "".join(islice(pieces, 1 + (len(text) - at) // 500_000))):
                text, start, at = text[at:] + more, 0, 0  # it grows by half, so parsing stays linear
                continue
            if not token and not array:
                return
            line += text.count("\n", at, error.pos)
            raise file.error(line, f"is not valid JSON ({error.msg.removesuffix(' at')})") from None
        yield line, value


def _yaml_text(file: Input, source: str, aliases: set[str], node: Any) -> str | UserError:
    """A scalar with what only looks like a tag, an anchor or a comment; or the error, should it be used."""
    written = source[node.start_mark.index : node.end_mark.index]
    marked = re.match(r"!(?!!(str|int|float|bool|null)\s)|&(\S+)", written)
    text = written if marked and marked[2] not in aliases and not node.style else node.value
    if node.style or not (comment := _COMMENT.match(source, node.end_mark.index)):
        return text
    if comment[1] or text.endswith((".", "?", "!")):
        return text + comment[0] if comment[1] else text
    problem = "has a # that may be text or a comment; quote the turn, or put two spaces before a comment"
    return file.error(node.end_mark.line + 1, problem)


def yaml_records(file: Input) -> Iterator[tuple[int, Any]]:
    source = file.text()
    aliases = set(re.findall(r"\*([\w-]+)", source))
    room, line, nodes, depth = len(source) + _MAX_ALIASED, 1, 0, 0

    def build(node: Any, level: int = 1, key: str = "conversations") -> Any:
        nonlocal room, line
        room, line = room - len(node.value), node.start_mark.line + 1
        if room < 0:
            raise file.error(line, f"is what aliases repeat over the limit of {_MAX_ALIASED:,} characters")
        if isinstance(node, yaml.ScalarNode):
            return _yaml_text(file, source, aliases, node)
        if level > MAX_DEPTH:
            raise file.error(line, _TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            fields = [(str(name.value), build(value, level + 1, name.value)) for name, value in node.value]
            line = node.start_mark.line + 1
            return _mapping(fields)
        items = Located(build(child, level + 1, "") for child in node.value)
        items.lines = [child.start_mark.line + 1 for child in node.value]
        for index, child in enumerate(node.value if str in map(type, items) else ()):
            if getattr(child, "flow_style", False) and key != "conversations":  # the turn `[small, large]`
                items[index] = source[child.start_mark.index : child.end_mark.index]
            elif isinstance(item := items[index], dict) and list(map(type, item.values())) == [str]:
                items[index] = ": ".join(*item.items())  # the turn `Note: it rains`
        return items

    try:
        for event in cast(Any, yaml.parse(source, _LOADER)):  # before any node is built
            nodes += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or nodes > MAX_NODES:
                problem = f"is past the limit of {MAX_NODES:,} values in YAML; split it, or save it as JSON"
                raise file.error(event.start_mark.line + 1, _TOO_DEEP if depth > MAX_DEPTH else problem)
        for document in yaml.compose_all(source, _LOADER):
            yield document.start_mark.line + 1, build(document)
    except KeyError as error:
        raise file.error(line, error.args[0]) from None
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise file.error(line, f"is not valid YAML ({cause}); quote any turn with such signs") from error


def parquet_records(file: Input) -> Iterator[tuple[int, Any]]:
    arrow, parquet = (require(module, "parquet", "Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    expanded, stored, rows = 0, file.path.stat().st_size, count(1)
    try:
        with parquet.ParquetFile(file.path) as table:
            groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
            check_expansion(file.path, stored, sum(group.total_byte_size for group in groups))
            for batch in table.iter_batches(batch_size=256):  # a dictionary's one value can fill every row
                expanded += batch.nbytes
                check_expansion(file.path, stored, expanded)
                yield from ((next(rows), record) for record in batch.to_pylist())
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{file.path} is not a readable Parquet file ({error})") from error
