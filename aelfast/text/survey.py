"""From files to the rows, vocabulary and report of a corpus, all cached. Needs no torch."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
import regex

from aelfast.errors import UserError
from aelfast.text.analysers.english import find_names
from aelfast.text.analysis import MAX_UTTERANCE, Analysis
from aelfast.text.cache import cached, digest, digest_code, digest_files, load_array
from aelfast.text.config import TextConfig
from aelfast.text.ragged import Ragged
from aelfast.text.readers.files import Drops
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.sources import Paths, Source, as_list, existing_file, find_sources
from aelfast.text.report import Report, length_summary
from aelfast.text.selection import build_vocabulary, commonest
from aelfast.text.split import among, hold_out, pair_keys
from aelfast.text.store import Store
from aelfast.text.vocabulary import FILE, UNK, Vocabulary
from aelfast.text.wordlist import WordList
from aelfast.text.words import NAME, Word, fold

ROLES = ("train", "valid", "text")
_SCRIPTS = {"zh": ("Chinese", r"\p{Han}"), "ko": ("Korean", r"\p{Hangul}")}


def _within_limits(analysis: Analysis, config: TextConfig) -> tuple[np.ndarray, Drops]:
    """The numbers of the pairs of allowed length, and all that the file has lost."""
    lengths = analysis.utterances.lengths.reshape(-1, analysis.sides)
    long = (lengths > config.max_length).any(axis=1)
    short = (lengths < config.min_length).any(axis=1) & ~long
    drops = Drops(dict(analysis.drops.reasons))
    for mask, reason in (
        (long, f"over text.max_length, {config.max_length} words"),
        (short, f"under text.min_length, {config.min_length} words"),
    ):
        if mask.any():
            drops.add(reason, int(analysis.lines[mask.argmax()]), int(mask.sum()))
    return np.flatnonzero(~(long | short)), drops


def _select(
    store: Store, roles: list[str], config: TextConfig
) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
    """Each role's kept pairs, as their queries' rows in `store`, and each file's entry in the report."""
    parts: dict[str, list[np.ndarray]] = {role: [np.empty(0, np.int64)] for role in ROLES}
    files: list[dict[str, Any]] = []
    losses: dict[str, list[str]] = {role: [] for role in roles}
    for analysis, first_row, role in zip(store.analyses, store.first_rows, roles, strict=False):
        source = analysis.source
        kept, drops = _within_limits(analysis, config)
        parts[role].append(first_row + analysis.sides * kept)
        dropped = [
            {"reason": reason, "count": count, "first": f"{source.place} {line}"}
            for reason, (count, line) in drops.reasons.items()
        ]
        files.append(
            {
                "name": source.name,
                "role": role,
                "format": source.format,
                "kept": len(kept),
                "dropped": dropped,
                "examples": analysis.examples,
            }
        )
        losses[role].append(f"{source.name}: dropped {'; '.join(drops.describe(source.place))}")
    rows = {role: np.concatenate(arrays) for role, arrays in parts.items()}
    for role, reasons in losses.items():
        if not len(rows[role]):
            raise UserError(f"nothing is left of {', and of '.join(reasons[:3])}")
    return rows, files


def _learn(
    store: Store, rows: dict[str, np.ndarray], pair_counts: np.ndarray, config: TextConfig
) -> Vocabulary:
    """The vocabulary of the training pairs and the non-dialogue text; validation pairs have no say."""
    words = store.words
    if config.language == "en" and config.units == "mixed":
        parts = (store.blocks(rows["train"], 2), store.blocks(rows["text"], 1))
        names = find_names(list(words), (block for blocks in parts for block in blocks))
        words = WordList.of(word._replace(kind=NAME) if fold(word.text) in names else word for word in words)
    counts = pair_counts + store.count(rows["text"], 1)
    return build_vocabulary(words, counts, commonest(store.words, pair_counts), config)


def language_warnings(words: list[Word] | WordList, counts: np.ndarray, language: str) -> list[str]:
    common = np.argsort(-counts)[:2_000]
    warnings = []
    for code, (name, script) in _SCRIPTS.items():
        share = (
            sum(counts[index] for index in common if regex.match(script, words[index].text)) / counts.sum()
        )
        if code != language and share > 0.25:
            warnings.append(
                f"much of this text is {name}, which is cut into words only with --language {code}"
            )
    return warnings


def _write(
    folder: Path,
    store: Store,
    roles: list[str],
    config: TextConfig,
    seed: int,
    given: Vocabulary | None,
    grow: bool,
) -> None:
    rows, files = _select(store, roles, config)
    longest, held_out, kept = min(config.max_length, MAX_UTTERANCE), "valid" not in roles, len(rows["train"])
    keys = pair_keys(store, np.concatenate([rows["train"], rows["valid"]]), longest)
    keys, valid_keys = keys[:kept], keys[kept:]
    if held_out:
        chosen = hold_out(keys, seed)
        valid_keys, remaining = keys[chosen], ~among(keys, keys[chosen])
        rows["valid"], rows["train"], keys = rows["train"][chosen], rows["train"][remaining], keys[remaining]
    counts, valid_counts = store.count(rows["train"], 2), store.count(rows["valid"], 2)
    vocabulary = given or _learn(store, rows, counts, config)
    if given and grow:
        vocabulary = given.extended(_learn(store, rows, counts, config).units)
    lexicon = vocabulary.encode_all(store.words)
    unknown = np.logical_or.reduceat(lexicon.values == UNK, lexicon.offsets[:-1])
    lengths = np.concatenate([analysis.utterances.lengths.astype(np.int32) for analysis in store.analyses])
    report = Report(
        files=files,
        train_pairs=len(rows["train"]),
        valid_pairs=len(rows["valid"]),
        sentences=len(rows["text"]),
        held_out=held_out,
        copies_removed=kept - len(rows["train"]) - held_out * len(rows["valid"]),
        overlap=int(among(valid_keys, keys[among(keys, valid_keys)]).sum()),
        query_length=length_summary(lengths[rows["train"]]),
        response_length=length_summary(lengths[rows["train"] + 1]),
        vocabulary=len(vocabulary),
        units=config.units,
        unknown_rate=float(counts[unknown].sum() / counts.sum()),
        valid_unknown_rate=float(valid_counts[unknown].sum() / max(1, valid_counts.sum())),
        warnings=language_warnings(store.words, counts, config.language),
    )
    for name, values in {**rows, "values": lexicon.values, "offsets": lexicon.offsets}.items():
        values.tofile(folder / name)
    (folder / FILE).write_text(vocabulary.to_json(), encoding="utf-8")
    decided = digest_files(folder / name for name in (*ROLES, FILE))
    fingerprint = digest([analysis.contents for analysis in store.analyses], decided)
    (folder / "summary.json").write_text(json.dumps({"fingerprint": fingerprint, "report": asdict(report)}))


@contextmanager
def _without_gc() -> Iterator[None]:
    """Or a million small tuples would be searched for cycles again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Survey:
    """`rows[role]` are queries' rows in `store`; row w of `lexicon` holds the ids of the store's word w."""

    @_without_gc()
    def __init__(
        self,
        data: Paths,
        valid: Paths,
        text: Paths,
        config: TextConfig,
        options: ReadOptions,
        seed: int,
        vocabulary: Vocabulary | None = None,
        grow: bool = False,
    ) -> None:
        sources = [("train", source) for source in find_sources(data, options, config.language)]
        if not sources:
            raise UserError("no training data was given")
        sources += [("valid", source) for source in find_sources(valid, options, config.language)]
        sources += [("text", Source(name, "sentences", (existing_file(name),))) for name in as_list(text)]
        roles = [role for role, _ in sources]
        self.store = Store([Analysis(source, options, config.language) for _, source in sources])
        inputs = [(analysis.folder.name, analysis.source.name) for analysis in self.store.analyses]
        given = vocabulary and (vocabulary.to_json(), astuple(vocabulary.config), grow)
        key = digest(inputs, roles, astuple(config), seed, given, digest_code("*.py"))
        folder = cached(key, lambda folder: _write(folder, self.store, roles, config, seed, vocabulary, grow))
        summary = json.loads((folder / "summary.json").read_bytes())
        self.fingerprint: str = summary["fingerprint"]
        self.report = Report(**summary["report"])
        self.rows = {role: load_array(folder / role, np.int64) for role in ROLES}
        self.lexicon = Ragged(
            load_array(folder / "values", np.int32), load_array(folder / "offsets", np.int64)
        )
        self.vocabulary = vocabulary if vocabulary and not grow else Vocabulary.load(folder, config)
