"""What each argument stands for: a file of some format, a side of a parallel corpus, or the demo."""

import heapq
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers import parallel, plain, structured, subtitles, tables
from aelfast.text.readers.dialogue import Dialogues, Pair, pairs_of
from aelfast.text.readers.files import SAMPLE, Drops, Input, read_bytes, read_text, sample
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.plausibility import implausible
from aelfast.text.readers.records import Records

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_SUFFIXES = {"csv": "csv", "json": "json", "jsonl": "json", "ndjson": "json", "yml": "yaml", "yaml": "yaml"}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"])')
_DEMO_FOLDERS = {"en": "english", "zh": "chinese", "ko": "korean"}


def _demo_files(language: str) -> tuple[Path, ...]:
    """The chatterbot-corpus package's topics but programming, whose answers are listings."""
    if language not in _DEMO_FOLDERS:
        raise UserError(f"demo has no dialogues in {language!r}; choose from {', '.join(_DEMO_FOLDERS)}")
    if not (package := find_spec("chatterbot_corpus")) or not package.origin:
        raise UserError("demo needs its dialogues: run pip install chatterbot-corpus")
    folder = Path(package.origin).parent / "data" / _DEMO_FOLDERS[language]
    return tuple(sorted(path for path in folder.glob("*.yml") if path.stem != "coding"))


def _read_demo(*topics: Input) -> Dialogues:
    """Each one-line pair once: one English topic repeats ten pairs a hundred times each."""
    lines: dict[tuple[str, str], int] = {}
    for topic in (Input(file.path, ReadOptions(), Drops()) for file in topics):
        for line, query, response in pairs_of(_READERS["yaml"](topic), topic.drops):
            lines.setdefault((query, response), line)
    return ((line, q, r) for (q, r), line in lines.items() if "\n" not in q.strip() + r.strip())


_READERS: dict[str, Callable[..., Dialogues]] = {
    "tsv": lambda file: tables.read_delimited(file, tsv=True),
    "csv": tables.read_delimited,
    "xlsx": tables.read_workbook,
    "json": lambda file: Records(file).read(structured.json_records(file)),
    "yaml": lambda file: Records(file).read(structured.yaml_records(file)),
    "parquet": lambda file: Records(file).read(structured.parquet_records(file)),
    "conversations": plain.read_conversations,
    "turns": plain.read_turns,
    "parlai": plain.read_parlai,
    "subtitles": subtitles.read_subtitles,
    "parallel": parallel.read_parallel,
    "demo": _read_demo,
    "sentences": lambda file: ((n, line, line) for n, line in file.filled_lines()),
}


@dataclass(frozen=True)
class Source:
    """One file, two parallel files, or the demo's files. The format "sentences" has no responses."""

    name: str
    format: str
    paths: tuple[Path, ...]

    @property
    def place(self) -> str:
        return {"parquet": "row", "xlsx": "row", "subtitles": "cue"}.get(self.format, "line")

    def pairs(self, options: ReadOptions, drops: Drops) -> Iterator[Pair]:
        """Every pair, unless they do not look like dialogue; a sentence comes paired with itself."""
        pairs = self._read(options, drops)
        head = sample(pairs, lambda pair: len(pair[1]) + len(pair[2]))
        if not head:
            why = "; ".join(f"dropped {loss}" for loss in drops.describe(self.place)) or "it is empty"
            raise UserError(f"{self.name} has no {'text' if self.format == 'sentences' else 'pairs'}: {why}")
        if options.check and self.format != "sentences" and implausible(head):
            draw = random.Random(0).random  # a sorted file may merely start oddly, so judge all of it
            if reason := implausible(heapq.nsmallest(SAMPLE, self._read(options, Drops()), lambda _: draw())):
                example = f"{self.place} {head[0][0]} gives {head[0][1][:40]!r} and {head[0][2][:40]!r}"
                raise UserError(f"{self.name} does not read as dialogue: {reason} ({example})")
        return chain(head, pairs)

    def _read(self, options: ReadOptions, drops: Drops) -> Iterator[Pair]:
        files = [Input(path, options, drops, self.place) for path in self.paths]
        return pairs_of(_READERS[self.format](*files), drops)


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


def _detect(file: Input) -> str:
    """A format, or "lines" for text with nothing to show what belongs together. A file's own marker wins."""
    start, suffix = next(read_bytes(file.path), b""), _suffix(file.path)
    stated = None if file.options.format == "parallel" else file.options.format
    if start.startswith(b"PK") and suffix in ("xlsx", "xlsm"):
        return "xlsx"
    if start.startswith(_ARCHIVES):
        raise UserError(f"{file.path} is an archive or an old workbook; unpack it, or save it as CSV")
    if start.startswith(b"PAR1\x15") or "parquet" in (stated, suffix):
        return "parquet"
    text = next(read_text(file.path, file.options.encoding), "")[:10_000].replace("\r", "\n").lstrip()
    if subtitles.MARKER.match(text) or suffix in ("srt", "vtt"):
        return "subtitles"
    if plain.PARLAI.search(text) or (plain.NUMBERED.match(text) and not stated):
        return "parlai"
    if stated or suffix in _SUFFIXES or suffix in parallel.SUFFIXES:
        return stated or _SUFFIXES.get(suffix, "lines")
    if suffix != "tsv" and _JSON.match(text):
        return "json"
    (delimiter, headed), filled = tables.find_delimiter(file), list(filter(str.strip, file.head))
    tabbed = sum("\t" in line for line in filled) >= len(filled) / 2
    if headed:
        return "tsv" if delimiter == "\t" or tabbed else "csv"
    if plain.marks_turns(file) and not file.options.chosen:
        return "conversations"
    if suffix in ("tsv", "tab") or tabbed:
        turns = suffix not in ("tsv", "tab") and not file.options.chosen and plain.holds_only_turns(file)
        return "conversations" if turns and not tables.is_quoted(file) else "tsv"
    return "yaml" if filled[0].rstrip() in ("categories:", "conversations:") else "lines"


def _pair_up(sources: list[Source], options: ReadOptions) -> list[Source]:
    """Settle each file of bare lines as one side of a parallel corpus, or as conversations."""
    given = [source.paths[0] for source in sources if source.format in ("lines", "tsv", "conversations")]
    bare = [source.paths[0] for source in sources if source.format == "lines"]
    sides = [path for path in bare if options.format == "parallel" or _suffix(path) in parallel.SUFFIXES]
    settled: dict[Path, Source] = {}
    for path in bare:  # a side's partner may be in its folder, so that `--valid dev.src` names both
        beside = filter(Path.is_file, path.parent.iterdir()) if path in sides else ()
        if pair := parallel.with_partner(path, given) or parallel.with_partner(path, beside):
            settled |= {side.resolve(): Source(" + ".join(map(str, pair)), "parallel", pair) for side in pair}
    unpaired = [path for path in bare if path.resolve() not in settled]
    for path in unpaired:
        settled[path.resolve()] = Source(str(path), "turns", (path,))
        if path in sides or not plain.shows_conversations(Input(path, options, Drops()), len(unpaired) == 1):
            if path not in sides and len(unpaired) == 1:
                settled[path.resolve()].pairs(options, Drops())  # raises if the advice below is unsound
            raise UserError(
                f"it is unclear what answers each line of {path}. If it is the same line of another file, "
                "pass both with --format parallel; if it is the next line, pass --format turns"
            )
    found = [settled.get(source.paths[0].resolve(), source) for source in sources]
    return [one for index, one in enumerate(found) if one.format != "parallel" or one not in found[:index]]


def find_sources(data: Paths, options: ReadOptions, language: str = "en") -> list[Source]:
    names = as_list(data)
    if options.format == "parallel" and len(names) > 1:
        pairs = parallel.in_twos([existing_file(name) for name in names])
        return [Source(" + ".join(map(str, pair)), "parallel", pair) for pair in pairs]
    sources = []
    for name in names:
        if name == "demo" and not Path(name).is_file():
            sources.append(Source(name, "demo", _demo_files(language)))
        else:
            path = existing_file(name)
            sources.append(Source(name, _detect(Input(path, options, Drops())), (path,)))
    return _pair_up(sources, options)
