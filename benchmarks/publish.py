"""`python -m benchmarks.publish` rewrites the tables of docs/performance.md and the chart, from records/.

Each row comes from the newest record that has it.
"""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import chart, table

ROOT = Path(__file__).resolve().parents[1]
RECORDS, PAGE = ROOT / "benchmarks" / "records", ROOT / "docs" / "performance.md"
START, END = "<!-- From here, written by benchmarks/publish.py. -->\n", "<!-- To here. -->\n"


class Source(NamedTuple):
    name: str
    record: dict[str, Any]
    rows: dict[str, dict[str, Any]]  # Those that no newer record has.

    @property
    def processor(self) -> str:
        return self.record["machine_info"]["cpu"]["brand_raw"]


def sources(folder: Path) -> Iterator[Source]:
    """Newest first."""
    records = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    seen: set[str] = set()
    for name, record in sorted(records.items(), key=lambda item: item[1]["datetime"], reverse=True):
        rows = {row["name"]: row["extra_info"] for row in record["benchmarks"] if row["name"] not in seen}
        seen.update(rows)
        if rows:
            yield Source(name, record, rows)


def section(source: Source) -> str:
    commit, first = source.record["commit_info"], next(iter(source.rows.values()))
    caption = (
        f"From [{source.name}](../benchmarks/records/{source.name}), of commit {commit['id'][:7]}"
        f"{' with changes' if commit.get('dirty') else ''}: {source.processor}, {table.setting(first)}. "
        + source.record.get("note", "")
    )
    lines = textwrap.wrap(caption, 120, break_long_words=False, break_on_hyphens=False)
    return "\n".join(["", *lines, "", *table.lines(source.rows.items()), "", ""])


def rewritten(page: str, found: list[Source]) -> str:
    return page[: page.index(START)] + START + "".join(map(section, found)) + page[page.index(END) :]


def main() -> None:
    found = list(sources(RECORDS))
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8"), found), encoding="utf-8")
    rows = {name: info for source in found for name, info in source.rows.items()}
    chart.draw(rows, found[0].processor, PAGE.with_name("speed.svg"))


if __name__ == "__main__":
    main()
