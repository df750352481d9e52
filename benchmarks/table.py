"""`python -m benchmarks.table RECORD.json...` prints pytest-benchmark records as a Markdown table."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

HEADINGS = (
    "Work",
    "ms",
    "× best stock (quartiles)",
    "Target",
    "Best stock",
    "× plain",
    "Of floor",
    "MB",
    "Stock's MB",
)


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def setting(info: Mapping[str, Any]) -> str:
    """What a row ran on."""
    versions = ", ".join(f"{name} {number}" for name, number in info["versions"].items())
    pages = "huge pages" if info["huge_pages"] else "no huge pages"
    return f"{info['dtype']}, {info['back_end']}, {pages}, {versions}"


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|---" * len(headings) + "|"
    yield from (f"| {' | '.join(cells)} |" for cells in rows)


def lines(records: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    return markdown(HEADINGS, _rows(records))


def _rows(records: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[Sequence[str]]:
    for name, info in records:
        spread = info.get("spread")
        yield (
            name.removeprefix("test_").replace("_", " ").replace("[", ": ").removesuffix("]"),
            _cell(info["ms"], ".3g" if info["ms"] < 100 else ".0f"),
            f"**{info['speedup']:.2f}**" + (" ({:.2f}–{:.2f})".format(*spread) if spread else ""),
            f"{info['target']:g}" + (" missed" if info["speedup"] < info["target"] else ""),
            info["rival"],
            _cell(info.get("speedup_over_plain"), ".1f"),
            _cell(info.get("share_of_floor"), ".0%"),
            _cell(info.get("megabytes"), ".0f"),
            _cell(info.get("rival_megabytes"), ".0f"),
        )


if __name__ == "__main__":
    found = [entry for path in sys.argv[1:] for entry in json.loads(Path(path).read_text())["benchmarks"]]
    print("\n".join(lines((entry["name"], entry["extra_info"]) for entry in found)))
