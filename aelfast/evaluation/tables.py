"""Tables of text, for the terminal and the HTML report alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from aelfast.evaluation.intervals import Score
from aelfast.terminal import printable

MISSING = "-"


class Table(NamedTuple):
    """The first column names the rows; the others hold figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        grid = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        lines = []
        for row in grid:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            figures = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
            lines.append("  ".join([row[0] + gaps[0], *figures]).rstrip())
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes)])


def number(value: float, spec: str) -> str:
    """`value` in the format `spec`, or a dash where it is undefined."""
    return format(value, spec) if math.isfinite(value) else MISSING


def with_margin(score: Score, digits: int) -> str:
    """Such as `0.123 ±0.004`."""
    value, margin = (number(part, f"z.{digits}f") for part in score)
    return value if margin == MISSING else f"{value} ±{margin}"


def json_ready(data: Any) -> Any:
    """`data` with None for every undefined number, since JSON has no NaN."""
    if isinstance(data, dict):
        return {key: json_ready(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [json_ready(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
