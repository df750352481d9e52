"""`python -m benchmarks.publish` rewrites the tables of docs/performance.md and the charts, from records/.

Each kind of machine has a folder of records, and a row comes from the newest record there that has it.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import chart, table
from benchmarks.training import report

ROOT = Path(__file__).resolve().parents[1]
RECORDS, PAGE = ROOT / "benchmarks" / "records", ROOT / "docs" / "performance.md"
TRAINING, GPU, AVX512, AVX2 = (RECORDS / name for name in ("training", "gpu", "avx512", "avx2"))
START, END = "<!-- From here, written by benchmarks/publish.py. -->\n", "<!-- To here. -->\n"


class Source(NamedTuple):
    path: Path
    record: dict[str, Any]
    rows: dict[str, dict[str, Any]]  # Those that no newer record has.

    @property
    def processor(self) -> str:
        device = next(iter(self.rows.values()))["device"]
        return self.record["machine_info"]["cpu"]["brand_raw"] if device == "cpu" else device


def sources(folder: Path) -> Iterator[Source]:
    """Newest first."""
    records = {path: json.loads(path.read_text()) for path in folder.glob("*.json")}
    seen: set[str] = set()
    for path, record in sorted(records.items(), key=lambda item: item[1]["datetime"], reverse=True):
        rows = {row["name"]: row["extra_info"] for row in record["benchmarks"] if row["name"] not in seen}
        seen.update(rows)
        if rows:
            yield Source(path, record, rows)


def section(source: Source) -> str:
    commit, first = source.record["commit_info"], next(iter(source.rows.values()))
    caption = (
        f"From [{source.path.name}](../{source.path.relative_to(ROOT).as_posix()}), "
        f"of commit {commit['id'][:7]}"
        f"{' with changes' if commit.get('dirty') else ''}: {source.processor}, {table.setting(first)}. "
        + source.record.get("note", "")
    )
    return _paragraphs(caption, table.lines(source.rows.items()))


def _paragraphs(caption: str, rows: Iterable[str]) -> str:
    lines = textwrap.wrap(caption, 120, break_long_words=False, break_on_hyphens=False)
    return "\n".join(["", *lines, "", *rows, "", ""])


def training() -> dict[str, Any]:
    """The records of `python -m benchmarks.training` as one, with the largest vocabulary first."""
    first, *others = records = [json.loads(path.read_text()) for path in TRAINING.glob("*.json")]
    if any((other["commit"], other["setting"]) != (first["commit"], first["setting"]) for other in others):
        raise ValueError(f"the records in {TRAINING} are of different commits or machines")
    corpora = [item for record in records for item in record["corpora"].items()]
    return first | {"corpora": dict(sorted(corpora, key=lambda item: -item[1]["ours"][0]["words"]))}


def training_section(record: dict[str, Any]) -> str:
    caption = (
        f"From [these records](../benchmarks/records/{TRAINING.name}), of commit {record['commit']} "
        f"against {record['released']}: {record['setting']}."
    )
    return _paragraphs(caption, report.lines(record))


def rewritten(page: str) -> str:
    """The page has a marked stretch for each folder of records."""
    gpu, *cpus = ("".join(map(section, sources(folder))) for folder in (GPU, AVX512, AVX2))
    texts = iter([gpu, training_section(training()), *cpus])
    return re.sub(f"(?s){re.escape(START)}.*?{re.escape(END)}", lambda _: START + next(texts) + END, page)


def main() -> None:
    found = list(sources(AVX512))
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    rows = {name: info for source in found for name, info in source.rows.items()}
    chart.draw(rows, found[0].processor, PAGE.with_name("speed.svg"))
    report.draw(training(), PAGE.with_name("training.svg"))


if __name__ == "__main__":
    main()
