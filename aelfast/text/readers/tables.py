"""TSV and CSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers.columns import (
    ADVICE,
    QUERY_NAMES,
    RESPONSE_NAMES,
    candidates,
    find_columns,
    listing,
)
from aelfast.text.readers.dialogue import Pairs
from aelfast.text.readers.drops import Drops
from aelfast.text.readers.files import MAX_LINE, read_lines
from aelfast.text.readers.options import ReadOptions

Row = tuple[int, list[str]]  # the line where it starts, and its cells

_SAMPLE = 1_000  # lines or rows that decide how a file is read
_TITLE_ROWS = 20
_QUOTED_CELLS = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)[\t\n])*+')
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')


def first_lines(lines: Iterable[str]) -> list[str]:
    """Enough of a file to tell its layout."""
    taken, size = [], 0
    for line in islice(lines, _SAMPLE):
        taken.append(line)
        size += len(line)
        if size > MAX_LINE:
            break
    return taken


def _csv_rows(lines: Iterable[str], delimiter: str, name: object) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name} line {start} is not valid CSV ({error}): look for an unclosed quote. "
            "With --format tsv, tabs separate the columns and a quote is text"
        ) from error


def _width(cells: Sequence[str]) -> int:
    """The number of cells, but for the empty ones that spreadsheets add on the right."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(_width(cells) for _, cells in rows if _width(cells) > 1)
    return min(
        widths,
        key=lambda width: (-widths[width], width),
        default=min(2, max(len(cells) for _, cells in rows)),
    )


def _find_header(rows: Sequence[Row], options: ReadOptions) -> Row | None:
    """The first row that names both columns. Any rows above it are a title."""
    sides = ((QUERY_NAMES, options.query_column), (RESPONSE_NAMES, options.response_column))
    named = [(usual, None if chosen and chosen.isdecimal() else chosen) for usual, chosen in sides]
    for line, cells in rows[:_TITLE_ROWS]:
        if all(candidates(cells, usual, chosen) for usual, chosen in named):
            return line, cells
    return None


def _sample(lines: Sequence[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(UserError):  # the sample may end inside a quoted cell; real faults show on the full read
        rows.extend(row for row in _csv_rows(lines, delimiter, "") if _width(row[1]))
    return rows


def headed_delimiter(lines: Sequence[str], options: ReadOptions) -> str | None:
    """The delimiter under which the file has a header, if any."""
    headers = {mark: _find_header(_sample(lines[: 5 * _TITLE_ROWS], mark), options) for mark in "\t,;|"}
    found = {mark: header[0] for mark, header in headers.items() if header}
    return min(found, key=found.__getitem__, default=None)


def _is_quoted(lines: Iterable[str]) -> bool:
    """Whether a TSV is quoted as pandas and spreadsheets do it. In any other, a quote is text.

    From the first quote on, all must be well formed, and something must have called for them.
    """
    numbered = dropwhile(lambda item: '"' not in item[1], enumerate(lines))
    start, first = next(numbered, (0, ""))
    text = "\n".join(first_lines(chain([first], (line for _, line in numbered)))) + "\n"
    rest = _QUOTED_CELLS.sub("", text, count=1)
    if not first or (rest and not (_OPEN_CELL.fullmatch(rest) and next(numbered, None))):
        return False
    rows = [line.split("\t") for line in text.removesuffix(rest).split("\n") if line.strip()]
    cells = [cell for row in rows for cell in row if cell]
    doubled = any('""' in cell and cell != '""' for cell in cells)
    widths = {len(row) for row in rows}
    broken = len(widths) > 1 and any(cell.count('"') % 2 for cell in cells)
    return doubled or broken or (not start and len(rows) > 1 and all(cell[0] == '"' for cell in cells))


def _pairs(
    rows: Iterable[Row], header: Row | None, width: int, columns: tuple[int, int], drops: Drops
) -> Pairs:
    query, response = columns
    needed = max(columns) + 1
    start, names = header or (0, None)
    for line, cells in rows:
        if line > start and needed <= len(cells) <= width and cells != names:
            if cells[query] or cells[response] or _width(cells):
                yield line, cells[query], cells[response]
        elif not _width(cells) or line == start:
            continue
        elif line < start or cells == names:
            drops.add("in a title or a repeated header", line)
        elif len(cells) >= needed and _width(cells) <= width:
            yield line, cells[query], cells[response]
        else:
            drops.add(f"without exactly {width} columns", line)


def _read(
    path: Path, rows: Iterable[Row], sample: list[Row], header: Row | None, options: ReadOptions, drops: Drops
) -> Pairs:
    width = _width(header[1]) if header else _usual_width(sample)
    line, names = header or next((row for row in sample if _width(row[1]) == width), sample[0])
    if header is None and not (options.query_column or options.response_column):
        columns = (0, 1)
    else:
        columns = find_columns(names[:width], options, f"{path} line {line}")
    body = [cells for start, cells in sample if not header or start > line]
    wrong = sum(len(cells) <= max(columns) or _width(cells) > width for cells in body)
    if wrong > len(body) / 2:
        raise UserError(
            f"{path}: {wrong} of the first {len(body)} rows do not have {width} columns; see --format"
        )
    return _pairs(rows, header, width, columns, drops)


def read_csv(path: Path, options: ReadOptions, drops: Drops) -> Pairs:
    lines = first_lines(read_lines(path, options.encoding))
    delimiter = headed_delimiter(lines, options) or max("\t,;|", key=lambda mark: _regularity(lines, mark))
    sample = _sample(lines, delimiter)
    rows = _csv_rows(read_lines(path, options.encoding), delimiter, path)
    if not sample:
        sample = list(islice((row for row in rows if _width(row[1])), 1))  # raises if the first row is broken
        if not sample:
            return iter(())
    header = _find_header(sample, options)
    if header is None and not (options.query_column and options.response_column):
        line, cells = max(sample[:3], key=lambda row: _width(row[1]))  # below a title, if there is one
        raise UserError(
            f"{path} has no header with usual names, such as query and response. Line {line} has "
            f"{listing(cells)}; {ADVICE}, by name, or by number if there is no header"
        )
    return _read(path, rows, sample, header, options, drops)


def _regularity(lines: Sequence[str], delimiter: str) -> int:
    """How many rows have the usual number of cells, if that is more than one."""
    widths = Counter(len(cells) for _, cells in _sample(lines, delimiter) if len(cells) > 1)
    return max(widths.values(), default=0)


def _is_numbered(lines: Sequence[str]) -> bool:
    """Whether the first of the tab-separated columns counts the rows."""
    firsts = [line.partition("\t")[0].strip() for line in lines if line.strip()][1:]
    numbers = [int(cell) for cell in firsts if cell.isdecimal() and len(cell) < 20]
    return len(numbers) == len(firsts) > 2 and all(a <= b for a, b in pairwise(numbers))


def holds_only_turns(lines: Sequence[str]) -> bool:
    """Whether tabbed lines are conversations: some have over two cells, and no column is an id or a label."""
    rows = [line.rstrip().split("\t") for line in lines]
    widths = {len(row) for row in rows}
    if max(widths) <= 2 or _is_quoted(lines) or _is_numbered(lines):
        return False
    columns = list(zip(*rows, strict=True)) if len(widths) == 1 else []
    numeric = any(not any(map(str.isalpha, "".join(column[1:] or column))) for column in columns)
    return not numeric and not any(len(set(column)) < min(20, len(rows) / 10) for column in columns)


def read_tsv(path: Path, options: ReadOptions, drops: Drops) -> Pairs:
    lines = first_lines(read_lines(path, options.encoding))
    rows: Iterable[Row]
    if options.format is None and _is_quoted(read_lines(path, options.encoding)):
        rows, sample = _csv_rows(read_lines(path, options.encoding), "\t", path), _sample(lines, "\t")
    else:
        rows = enumerate((line.split("\t") for line in read_lines(path, options.encoding)), 1)
        sample = [(number, line.split("\t")) for number, line in enumerate(lines, 1) if line.strip()]
    if not sample:
        return _pairs(rows, None, 2, (0, 1), drops)
    header, width = _find_header(sample, options), _usual_width(sample)
    if header and any(_width(cells) >= _width(header[1]) for line, cells in sample if line < header[0]):
        header = None if width == 2 else header  # below other pairs, "question<TAB>answer" is one more pair
    if width < 2:
        raise UserError(
            f"{path} line {sample[0][0]} has no tab between a query and a response; "
            "for a file of one side only, pass both with --format parallel"
        )
    if not (header or options.query_column or options.response_column) and (width > 2 or _is_numbered(lines)):
        line, cells = next(row for row in sample if _width(row[1]) == width)
        raise UserError(
            f"{path} has no header with usual names, and line {line} has {listing(cells)}; {ADVICE}, "
            "or pass --format conversations if each line is a conversation"
        )
    return _read(path, rows, sample, header, options, drops)
