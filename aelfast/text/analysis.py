"""A source's words, found once and kept on disk. No vocabulary or length limit enters here."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from aelfast.errors import UserError
from aelfast.text.analysers import analyser
from aelfast.text.cache import cached, digest, digest_code, digest_files, load_array
from aelfast.text.numbering import Numbering
from aelfast.text.ragged import Ragged
from aelfast.text.readers.files import Drops
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.sources import Source

MAX_UTTERANCE = 20_000  # characters; a longer one is dropped without being analysed

_BLOCK = 500_000  # characters analysed at once
_EXAMPLES = 3  # pairs that the report shows


def _blocks(source: Source, options: ReadOptions, drops: Drops) -> Iterator[tuple[list[int], list[str]]]:
    """The pairs' lines, and their utterances in turn."""
    lines: list[int] = []
    texts: list[str] = []
    size, paired = 0, source.format != "sentences"
    for line, query, response in source.pairs(options, drops):
        if len(query) > MAX_UTTERANCE or len(response) > MAX_UTTERANCE:
            drops.add(f"over {MAX_UTTERANCE:,} characters", line)
            continue
        lines.append(line)
        texts += (query, response) if paired else (query,)
        size += len(query) + len(response)
        if size > _BLOCK:
            yield lines, texts
            lines, texts, size = [], [], 0
    yield lines, texts


def _write(folder: Path, source: Source, options: ReadOptions, language: str) -> None:
    numbering, drops, total = Numbering(language), Drops(), 0
    examples: list[str] = []
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / name).open("wb")) for name in ("values", "offsets", "lines")
        }
        bar = stack.enter_context(tqdm(desc="Tokenising", unit=" lines", delay=2, leave=False, disable=None))
        files["offsets"].write(bytes(8))
        for lines, texts in _blocks(source, options, drops):
            examples += [text[:200] for text in texts[: 2 * _EXAMPLES - len(examples)]]
            block = numbering(texts)
            files["values"].write(block.values.tobytes())
            files["offsets"].write((block.offsets[1:] + total).tobytes())
            files["lines"].write(np.array(lines, np.int64).tobytes())
            total += len(block.values)
            bar.update(len(lines))
    if not total:
        raise UserError(
            f"nothing is left of {source.name}: dropped {'; '.join(drops.describe(source.place))}"
        )
    (folder / "words.json").write_text(json.dumps(list(zip(*numbering.words, strict=True))))
    contents = digest_files(folder / name for name in ("values", "offsets", "words.json"))
    summary = {
        "contents": contents,
        "words": len(numbering.words),
        "drops": drops.reasons,
        "examples": examples,
    }
    (folder / "summary.json").write_text(json.dumps(summary))


class Analysis:
    """`utterances` holds indices into `word_columns`; a pair's query and response are adjacent rows."""

    def __init__(self, source: Source, options: ReadOptions, language: str) -> None:
        def stamps() -> list[tuple[int, int]]:
            return [(path.stat().st_size, path.stat().st_mtime_ns) for path in source.paths]

        def write(folder: Path) -> None:
            _write(folder, source, options, language)
            if stamps() != before:
                raise UserError(f"{source.name} changed while it was being read; try again")

        self.source, self.sides = source, 1 if source.format == "sentences" else 2
        before = stamps()
        readers = "readers/*.py" if self.sides == 2 else "readers/files.py"
        code = digest_code("analysis.py", "numbering.py", "words.py", "analysers/*.py", readers)
        reading = astuple(options) if self.sides == 2 else options.encoding
        tools = (language, analyser(language).version(), code)
        self.folder = cached(digest(digest_files(source.paths), source.format, reading, tools), write)
        summary = json.loads((self.folder / "summary.json").read_bytes())
        self.contents: str = summary["contents"]
        self.word_count: int = summary["words"]
        self.drops = Drops(summary["drops"])
        texts = summary["examples"] if self.sides == 2 else []
        self.examples = [texts[start : start + 2] for start in range(0, len(texts), 2)]
        values, offsets = (
            load_array(self.folder / "values", np.int32),
            load_array(self.folder / "offsets", np.int64),
        )
        self.utterances = Ragged(values, offsets)
        self.lines = load_array(self.folder / "lines", np.int64)

    def word_columns(self) -> list[list[Any]]:
        """The words' texts, glues and kinds."""
        return json.loads((self.folder / "words.json").read_bytes())
