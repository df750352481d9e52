"""TSV, CSV and workbooks."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, dropwhile, repeat
from typing import Any
from zipfile import ZipFile

from aelfast.errors import UserError
from aelfast.text.readers.columns import Layout
from aelfast.text.readers.dialogue import Dialogues, Log
from aelfast.text.readers.files import MAX_LINE, Input, check_expansion, sample
from aelfast.text.readers.plain import holds_only_turns

Row = tuple[int, list[str]]  # the line where it starts, and its cells
_TITLE_ROWS = 20
_QUOTED_CELLS = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)[\t\n])*+')
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')


def _csv_rows(file: Input, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    reader, start = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise file.error(start, f"is not valid CSV ({error}): look for an unclosed quote") from error


def _width(cells: Sequence[str]) -> int:
    """The number of cells, but for the empty ones that spreadsheets add on the right."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _find_header(file: Input, rows: Sequence[Row]) -> Row | None:
    """The first row that names the columns to read. Any rows above it are a title."""
    unset: Any = {name: None for name, value in asdict(file.options).items() if str(value).isdecimal()}
    layouts = ((row, Layout(row[1], replace(file.options, **unset))) for row in rows[:_TITLE_ROWS])
    return next((row for row, layout in layouts if layout.is_pair or layout.is_message), None)


def find_delimiter(file: Input) -> tuple[str, bool]:
    """The delimiter that gives a header, or else the most regular rows; and whether there is a header."""
    ranks = []
    for mark in "\t,;|":
        rows: list[Row] = []
        with suppress(UserError):  # the head may end inside a quoted cell; real faults show on the full read
            rows.extend(row for row in _csv_rows(file, file.head, mark) if _width(row[1]))
        header, widths = _find_header(file, rows), Counter(len(cells) for _, cells in rows if len(cells) > 1)
        ranks.append((not header, header[0] if header else -max(widths.values(), default=0), mark))
    headless, _, mark = min(ranks)
    return mark, not headless


def is_quoted(file: Input) -> bool:
    """Whether a TSV is quoted as pandas and spreadsheets do it. In any other, a quote is text.

    From the first quote on, all must be well formed, and something must have called for them.
    """
    numbered = dropwhile(lambda item: '"' not in item[1], enumerate(file.lines()))
    start, first = next(numbered, (0, ""))
    text = "\n".join(sample(chain([first], (line for _, line in numbered)))) + "\n"
    rest = _QUOTED_CELLS.sub("", text, count=1)
    if not first or (rest and not (_OPEN_CELL.fullmatch(rest) and next(numbered, None))):
        return False
    rows = [line.split("\t") for line in text.removesuffix(rest).split("\n") if line.strip()]
    cells = [cell for row in rows for cell in row if cell]
    doubled = any('""' in cell and cell != '""' for cell in cells)
    broken = len({len(row) for row in rows}) > 1 and any(cell.count('"') % 2 for cell in cells)
    return doubled or broken or (not start and len(rows) > 1 and all(cell[0] == '"' for cell in cells))


def _first_rows(rows: Iterator[Row]) -> list[Row]:
    return sample((row for row in rows if _width(row[1])), lambda row: sum(map(len, row[1])))


def _layout(file: Input, head: list[Row], tsv: bool) -> tuple[int, Layout]:
    """The header's line, or 0, and the columns. Only a TSV of two columns needs no header and no option."""
    widths = Counter(_width(cells) for _, cells in head if _width(cells) > 1)
    width = min(widths, key=lambda width: (-widths[width], width), default=2)
    header, bare = _find_header(file, head), tsv and width == 2
    if bare and header and any(_width(row[1]) >= _width(header[1]) for row in head if row < header):
        header = None  # below other pairs, "question<TAB>answer" is one more pair
    line, cells = header or next((row for row in head if _width(row[1]) == width), head[0])
    if tsv and all(len(cells) < 2 for _, cells in head):
        raise file.error(line, "has no tab between a query and a response; for one side, see --format")
    unnamed = bare and not header and not file.options.chosen
    layout = Layout(["query", "response"] if unnamed else cells[: _width(cells)], file.options)
    if layout.problem:
        turns = "; if it is a conversation, pass --format conversations" * (tsv and holds_only_turns(file))
        raise file.error(line, layout.problem + turns)
    return line if header else 0, layout


def _read_table(file: Input, head: list[Row], rest: Iterator[Row], tsv: bool = False) -> Dialogues:
    start, layout = _layout(file, head, tsv)
    names, width, log = list(layout.names) if start else None, len(layout.names), Log(file)
    query, response = layout.text[:1] * 2 if layout.is_message else layout.query + layout.response
    needed, paired = max(query, response) + 1, not layout.is_message
    fits = [len(cells) >= needed and _width(cells) <= width for line, cells in head if line > start]
    if (wrong := fits.count(False)) > len(fits) / 2:
        raise UserError(f"{file.path}: {wrong} of the first {len(fits)} rows do not have {width} columns")
    for line, cells in chain(head, rest):
        if line == start or not "".join(cells).strip():
            continue
        if line < start or (names and cells[:width] == names):
            file.drops.add("in a title or a repeated header", line)
        elif len(cells) < needed or (len(cells) > width and _width(cells) > width):
            file.drops.add(f"without exactly {width} columns", line)
        elif paired:
            yield line, cells[query], cells[response]
        else:
            log.add(line, layout, cells + [""] * (width - len(cells)))
    yield from log.conversations()


def read_delimited(file: Input, tsv: bool = False) -> Dialogues:
    rows: Iterator[Row] = enumerate(map(str.split, file.lines(), repeat("\t")), 1)
    if not tsv or (file.options.format is None and is_quoted(file)):
        rows = _csv_rows(file, file.lines(), "\t" if tsv else find_delimiter(file)[0])
    return _read_table(file, head, rows, tsv) if (head := _first_rows(rows)) else iter(())


def _cell_text(cell: Any) -> str:
    if cell.value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    percent = cell.data_type == "n" and cell.number_format.endswith("%")
    return f"{100 * cell.value:g}%" if percent else str(cell.value).replace("_x000D_", " ")  # an escaped CR


def read_workbook(file: Input) -> Dialogues:
    """Every visible sheet with a header, a row at a time: loading a sheet whole fills in its empty cells."""
    import openpyxl

    stored, expanded = file.path.stat().st_size, 0

    def rows_of(sheet: Any) -> Iterator[Row]:
        nonlocal expanded
        sheet.reset_dimensions()  # some programs write wrong ones
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = list(map(_cell_text, row))
            expanded += 30 * (len(cells) + 1) + sum(map(len, cells))  # one shared string can fill every cell
            check_expansion(file.path, stored, expanded)
            yield number, cells

    try:
        with file.path.open("rb") as stream:
            check_expansion(file.path, stored, sum(part.file_size for part in ZipFile(stream).infolist()))
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            visible = (rows_of(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible")
            sheets = [(head, rows) for rows in visible if (head := _first_rows(rows))]
            headed = [sheet for sheet in sheets if _find_header(file, sheet[0])] or sheets
            for head, rows in sheets:
                if (head, rows) in headed:
                    yield from _read_table(file, head, rows)
                else:
                    file.drops.add("in a sheet without a header", 1, len(head) + sum(1 for _ in rows))
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile, zlib and its XML parser raise
        raise UserError(f"{file.path} is not a readable .xlsx workbook ({error}); save it as CSV") from error
