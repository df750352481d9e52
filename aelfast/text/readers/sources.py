"""Which format each argument has, and which arguments are the two sides of a parallel corpus."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers import demo, parallel, plain, structured, tables
from aelfast.text.readers.dialogue import Pairs
from aelfast.text.readers.drops import Drops
from aelfast.text.readers.files import read_bytes, read_lines, read_text
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.records import Records

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_SUFFIXES = {"csv": "csv", "json": "json", "jsonl": "json", "ndjson": "json", "yml": "yaml", "yaml": "yaml"}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"])')
_TEXT_READERS = {
    "tsv": tables.read_tsv,
    "csv": tables.read_csv,
    "conversations": plain.read_conversations,
    "turns": plain.read_turns,
}


@dataclass(frozen=True)
class Source:
    """One file, two parallel files, or the demo's files. The format "sentences" has no responses."""

    name: str
    format: str
    paths: tuple[Path, ...]

    @property
    def place(self) -> str:
        return "row" if self.format == "parquet" else "line"

    def pairs(self, options: ReadOptions, drops: Drops) -> Pairs:
        """Every pair with text on both sides; a sentence comes paired with itself."""
        for line, query, response in self._parse(options, drops):
            if not query.strip() or not response.strip():
                drops.add("with an empty side", line)
            elif self.format == "json" and re.search("[\ud800-\udfff]", query + response):
                drops.add("with half a character", line)  # an escaped emoji that was cut in two
            else:
                yield line, query, response

    def _parse(self, options: ReadOptions, drops: Drops) -> Pairs:
        path = self.paths[0]
        if self.format in _TEXT_READERS:
            return _TEXT_READERS[self.format](path, options, drops)
        if self.format == "parallel":
            return parallel.read_parallel(path, self.paths[1], options)
        if self.format == "sentences":
            lines = enumerate(read_lines(path, options.encoding), 1)
            return ((number, line, line) for number, line in lines if line.strip())
        if self.format == "demo":
            files = (Source(self.name, "yaml", (path,)).pairs(ReadOptions(), Drops()) for path in self.paths)
            return demo.small_talk(files)
        records = Records(f"{path} {self.place}", options, drops)
        if self.format == "parquet":
            return records.read(structured.parquet_records(path))
        parse = structured.json_records if self.format == "json" else structured.yaml_records
        return records.read(parse(path, options.encoding))


def as_list(data: Paths) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data or ())]


def existing_file(name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        raise UserError(f"{name} is a folder; name the files in it, as in {path / '*'}")
    if not path.exists():
        raise UserError(f"{name} does not exist")
    if not path.is_file():
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice; save it to a file first")
    return path


def _suffix(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def _detect(path: Path, options: ReadOptions) -> str:
    """A format, or "lines" for text with nothing to show what belongs together."""
    with closing(read_bytes(path)) as pieces:
        head = next(pieces, b"")
    suffix = _suffix(path)
    if head.startswith(_ARCHIVES):
        raise UserError(
            f"{path} is a workbook or an archive; save it as CSV, or unpack it (gzip is read as it is)"
        )
    if head.startswith(b"PAR1\x15") or suffix == "parquet":
        return "parquet"
    if suffix in parallel.SUFFIXES:
        return "lines"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix != "tsv" and _JSON.match(next(read_text(path, options.encoding), "")):
        return "json"
    lines = tables.first_lines(read_lines(path, options.encoding))
    filled = [line for line in lines if line.strip()]
    tabbed = sum("\t" in line for line in filled) >= len(filled) / 2
    if delimiter := tables.headed_delimiter(lines, options):
        return "tsv" if delimiter == "\t" or tabbed else "csv"
    if (
        suffix in ("tsv", "tab")
        or not filled
        or (tabbed and (options.query_column or options.response_column))
    ):
        return "tsv"
    if tabbed:
        return "conversations" if tables.holds_only_turns(filled) else "tsv"
    if plain.END_OF_TURN in filled[0]:
        return "conversations"
    return "yaml" if filled[0].rstrip() in ("categories:", "conversations:") else "lines"


def _parallel(source: Path, target: Path) -> Source:
    return Source(f"{source} + {target}", "parallel", (source, target))


def _pair_up(sources: list[Source], options: ReadOptions) -> list[Source]:
    """Settle each file of bare lines as one side of a parallel corpus, or as conversations."""
    given = [source.paths[0] for source in sources if source.format in ("lines", "tsv", "conversations")]
    pairs: dict[Path, Source] = {}
    unpaired = []
    for path in (source.paths[0] for source in sources if source.format == "lines"):
        one_side = options.format == "parallel" or _suffix(path) in parallel.SUFFIXES
        pair = parallel.with_partner(path, given)
        if pair is None and one_side:  # so that one argument, such as --valid dev.src, can name both
            pair = parallel.with_partner(path, filter(Path.is_file, path.parent.iterdir()))
        if pair:
            pairs.update(dict.fromkeys(map(Path.resolve, pair), _parallel(*pair)))
        else:
            unpaired.append((path, one_side))
    for path, one_side in unpaired:
        if one_side or not plain.shows_conversations(path, options, alone=len(unpaired) == 1):
            raise UserError(
                f"it is unclear what answers each line of {path}. If it is the same line of another file, "
                "pass both with --format parallel; if it is the next line, pass --format turns"
            )
    settled: list[Source] = []
    for source in sources:
        if (both := pairs.get(source.paths[0].resolve())) is None:
            settled.append(replace(source, format="turns") if source.format == "lines" else source)
        elif both not in settled:
            settled.append(both)
    return settled


def find_sources(data: Paths, options: ReadOptions, language: str = "en") -> list[Source]:
    names = as_list(data)
    if options.format == "parallel" and len(names) > 1:
        return [_parallel(*pair) for pair in parallel.in_twos([existing_file(name) for name in names])]
    sources = []
    for name in names:
        if name == "demo" and not Path(name).is_file():
            sources.append(Source(name, "demo", demo.demo_files(language)))
        else:
            path = existing_file(name)
            stated = None if options.format == "parallel" else options.format
            sources.append(Source(name, stated or _detect(path, options), (path,)))
    return _pair_up(sources, options)
