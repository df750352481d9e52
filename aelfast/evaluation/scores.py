"""Every metric at once, on plain text. One tokeniser cuts it, so systems with different units compare."""

import gc
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from aelfast.errors import UserError
from aelfast.evaluation import metrics
from aelfast.evaluation.encoder import embed
from aelfast.evaluation.intervals import UNDEFINED, Score, ratio
from aelfast.evaluation.tables import Table, json_ready, number, with_margin
from aelfast.text.scoring import Tokenized, tokenize_both
from aelfast.text.vectors import read_vectors
from aelfast.text.words import is_punctuation

MAX_TOKENS = 2_000  # in one text; Greedy and the overlaps take time as the square of this

SIMILARITY = {"average": "Average", "greedy": "Greedy", "extrema": "Extrema"}
OVERLAP = {**{f"bleu_{n}": f"BLEU-{n}" for n in (1, 2, 3, 4)}, "rouge_1": "ROUGE-1", "rouge_l": "ROUGE-L"}
LABELS = {
    "perplexity": "Perplexity",
    "relevance": "Relevance",
    "echo": "Echo",
    "repetition": "Repetition",
    "length": "Length",
    "dist_1": "dist-1",
    "dist_2": "dist-2",
    "novelty": "Novelty",
    **SIMILARITY,
    "match": "Match",
    **{f"{key}_query": f"{label}, to the query" for key, label in SIMILARITY.items()},
    **OVERLAP,
    **{f"{key}_content": f"{label}, content words" for key, label in OVERLAP.items()},
}


@dataclass
class Scores:
    """One system's scores. `values` holds those that its inputs allow, by the keys of `LABELS`."""

    values: dict[str, Score]
    replies: int
    empty_replies: int
    # The share of the words of the replies, the references and the queries that have a vector.
    coverage: dict[str, float] = field(default_factory=dict)
    # For a run: what it is, and how it decoded.
    facts: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Score:
        return self.values.get(key, UNDEFINED) if key in LABELS else self.values[key]

    def cell(self, key: str) -> str:
        return with_margin(self[key], 2 if key in ("perplexity", "length") else 4)

    def as_dict(self) -> dict[str, Any]:
        """For JSON: every key of `LABELS`, None where undefined, and the 95% intervals as [low, high]."""
        intervals = {
            key: [value - margin, value + margin] if math.isfinite(margin) else None
            for key, (value, margin) in self.values.items()
        }
        counts = {"replies": self.replies, "empty_replies": self.empty_replies, "coverage": self.coverage}
        values = {key: self[key].value for key in LABELS}
        return json_ready(values | counts | self.facts | {"intervals": intervals})

    def table(self) -> Table:
        rows = [
            [label, *(number(part, "z.4f") for part in self[key])]
            for key, label in LABELS.items()
            if key in self.values
        ]
        title = f"Replies: {self.replies:,}, of which {self.empty_replies:,} empty"
        return Table(title, ["Metric", "Score", "95% ±"], rows, [*self.encoder_notes(), self.coverage_note()])

    def encoder_notes(self) -> list[str]:
        return (
            [] if "relevance" in self.values else ["Relevance needs a sentence encoder: give --encoder NAME."]
        )

    def coverage_note(self, sides: Collection[str] = ("replies", "references", "queries")) -> str:
        if not self.coverage:
            return "Average, Greedy, Extrema and Match need word vectors: give --vectors FILE."
        shares = (f"{side} {number(share, '.1%')}" for side, share in self.coverage.items() if side in sides)
        return f"Words that have a vector: {', '.join(shares)}."


def score(replies: Sequence[str], references: Sequence[str], **options: Any) -> Scores:
    """One system's scores. The `options` are those of `score_systems`."""
    return score_systems({"": replies}, references, **options)[""]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Searching millions of token lists for cycles, which they never form, would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def score_systems(
    systems: Mapping[str, Sequence[str]],
    references: Sequence[str],
    *,
    queries: Sequence[str] | None = None,
    language: str = "en",
    vectors: str | os.PathLike[str] | None = None,
    encoder: str | None = None,
    common_words: Collection[str] | None = None,
) -> dict[str, Scores]:
    """The scores of each system's replies.

    `vectors` names a word2vec or GloVe file, and `encoder` a sentence-transformers model or its folder.
    """
    said = {name: _cut(replies, "replies", len(references), language) for name, replies in systems.items()}
    wanted = _cut(references, "references", len(references), language)
    targets = {"references": wanted.words}
    results = {name: _word_scores(replies, wanted, common_words) for name, replies in said.items()}
    if queries is not None:
        targets["queries"] = _cut(queries, "queries", len(references), language).words
        for name, scores in results.items():
            scores.values["echo"] = metrics.echo(said[name].words, targets["queries"])
    if encoder is not None and references:
        expected, *given = embed(encoder, [references, *systems.values()])
        rows = expected.any(axis=1)
        for scores, own in zip(results.values(), given, strict=True):
            scores.values["relevance"] = metrics.relevance(own[rows], expected[rows])
    if vectors is not None:
        texts = chain(*targets.values(), *(replies.words for replies in said.values()))
        table = read_vectors(os.fspath(vectors), wanted=set(chain.from_iterable(texts)))
        covered = {side: _coverage(words, table) for side, words in targets.items()}
        for name, scores in results.items():
            scores.values |= _vector_scores(said[name].words, targets, table)
            scores.coverage = {"replies": _coverage(said[name].words, table), **covered}
    return results


def _cut(texts: Sequence[str], what: str, count: int, language: str) -> Tokenized:
    if isinstance(texts, str):
        raise TypeError(f"the {what} must be a list of strings, not one string")
    if len(texts) != count:
        raise UserError(f"there are {len(texts):,} {what} but {count:,} references")
    cut = tokenize_both(texts, language)
    for position, words in enumerate(cut.words, 1):
        if len(words) > MAX_TOKENS:
            raise UserError(
                f"number {position:,} of the {what} has {len(words):,} tokens; the limit is {MAX_TOKENS:,}"
            )
    return cut


def _word_scores(replies: Tokenized, references: Tokenized, common_words: Collection[str] | None) -> Scores:
    words = replies.words
    values = {"length": metrics.length(words), **{f"dist_{n}": metrics.distinct(words, n) for n in (1, 2)}}
    values["repetition"] = metrics.repetition(words)
    if common_words is not None:
        values["novelty"] = metrics.novelty(words, common_words)
    for suffix, *pair in zip(("", "_content"), replies, references, strict=True):
        overlaps = [*metrics.bleu(pair[0], pair[1]), metrics.rouge_1(*pair), metrics.rouge_l(*pair)]
        values |= {key + suffix: value for key, value in zip(OVERLAP, overlaps, strict=True)}
    return Scores(values, len(words), sum(not reply for reply in words))


def _vector_scores(
    replies: metrics.Sentences, targets: Mapping[str, metrics.Sentences], vectors: metrics.Vectors
) -> dict[str, Score]:
    values = {"match": metrics.match(replies, targets["references"], vectors)}
    for suffix, words in zip(("", "_query"), targets.values(), strict=False):
        found = metrics.similarity(replies, words, vectors)._asdict()
        values |= {key + suffix: value for key, value in found.items()}
    return values


def _coverage(sentences: metrics.Sentences, vectors: metrics.Vectors) -> float:
    """The share of words that have a vector. Punctuation does not count, since many files have none."""
    counts = {
        word: n for word, n in Counter(chain.from_iterable(sentences)).items() if not is_punctuation(word)
    }
    return ratio([n * (word in vectors) for word, n in counts.items()], list(counts.values())).value
