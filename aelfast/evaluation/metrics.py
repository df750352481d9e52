"""The metrics, as functions of tokenised replies. A token is a word or an id; every result is a `Score`.

An empty reply scores 0 and is never left out. A pair whose reference gives nothing to compare with is left
out, for every system alike.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from aelfast.evaluation.intervals import UNDEFINED, Score, mean, of_sums, ratio

Sentence = Sequence[Any]
Sentences = Sequence[Sentence]
Vectors = Mapping[Any, np.ndarray]

_BLOCK_FLOATS = 1 << 20


def length(replies: Sentences) -> Score:
    """Tokens per reply."""
    return mean([len(reply) for reply in replies])


def distinct(replies: Sentences, n: int) -> Score:
    """dist-n: distinct n-grams over n-grams, pooled over all replies. No n-gram spans two replies."""
    grams = [set(_ngrams(reply, n)) for reply in replies]
    holders = Counter(chain.from_iterable(grams))
    held_once = {gram for gram, count in holders.items() if count == 1}
    lost_without = [len(own & held_once) for own in grams]
    return ratio(lost_without, [_ngram_count(reply, n) for reply in replies], total=len(holders))


def repetition(replies: Sentences) -> Score:
    """The share of bigrams that have already occurred in their own reply."""
    counts = [_ngram_count(reply, 2) for reply in replies]
    return ratio([n - len(set(_ngrams(reply, 2))) for reply, n in zip(replies, counts, strict=True)], counts)


def echo(replies: Sentences, queries: Sentences) -> Score:
    """The share of the replies' bigrams that their own query has."""
    asked = (set(_ngrams(query, 2)) for query in queries)
    shared = [sum(gram in own for gram in _ngrams(r, 2)) for r, own in zip(replies, asked, strict=True)]
    return ratio(shared, [_ngram_count(reply, 2) for reply in replies])


def novelty(replies: Sentences, common: Collection[Any]) -> Score:
    """The share of tokens outside `common`, the commonest training words."""
    common = set(common)
    rare = [sum(token not in common for token in reply) for reply in replies]
    return ratio(rare, [len(reply) for reply in replies])


def bleu(replies: Sentences, references: Sentences, max_order: int = 4) -> list[Score]:
    """Corpus BLEU-1 to BLEU-`max_order`, as sacrebleu gives them for these tokens, over 100."""
    from sacrebleu import BLEU

    if not any(references):
        return [UNDEFINED] * max_order
    pairs = zip(replies, references, strict=True)
    hits = np.array([_overlaps(reply, reference, max_order) for reply, reference in pairs])
    lengths = np.array([(len(r), len(t)) for r, t in zip(replies, references, strict=True)])
    totals = np.maximum(lengths[:, :1] - np.arange(max_order), 0)

    def formula(sums: list[int]) -> float:
        order = (len(sums) - 2) // 2
        result = BLEU.compute_bleu(sums[2::2], sums[3::2], sums[0], sums[1], "exp", max_ngram_order=order)
        return min(result.score / 100, 1.0)

    counts = np.hstack([lengths, np.stack([hits, totals], axis=2).reshape(len(hits), -1)])
    return [of_sums(formula, counts[:, : 2 + 2 * order]) for order in range(1, max_order + 1)]


def rouge_1(replies: Sentences, references: Sentences) -> Score:
    """The mean F1 of shared tokens."""
    pairs = zip(replies, references, strict=True)
    return mean([2 * _overlaps(r, t, 1)[0] / (len(r) + len(t)) for r, t in pairs if t])


def rouge_l(replies: Sentences, references: Sentences) -> Score:
    """The mean F1 of the longest common subsequence."""
    pairs = zip(replies, references, strict=True)
    return mean([2 * _longest_common_subsequence(r, t) / (len(r) + len(t)) for r, t in pairs if t])


class Similarity(NamedTuple):
    """The three embedding metrics of Liu et al. (2016)."""

    average: Score
    greedy: Score
    extrema: Score


def similarity(replies: Sentences, targets: Sentences, vectors: Vectors) -> Similarity:
    """Average, Greedy and Extrema against `targets`, the references or the queries."""
    table, left, right = _look_up(replies, targets, vectors)
    directions = _unit(table)
    scores = np.zeros((3, len(left)))
    for rows, a, b in _blocks(left, right, table.shape[1]):
        first, second = table[a], table[b]  # (B, S, D) and (B, T, D)
        cosines = directions[a] @ directions[b].transpose(0, 2, 1)
        scores[0, rows] = _cosine(first.sum(axis=1), second.sum(axis=1))
        scores[1, rows] = sum(cosines.max(axis=side).clip(min=0).mean(axis=1) for side in (1, 2)) / 2
        scores[2, rows] = _cosine(_extrema(first), _extrema(second))
    return Similarity(*(mean(values.clip(-1, 1)) for values in scores))


def match(replies: Sentences, references: Sentences, vectors: Vectors) -> Score:
    """On centred vectors, a reply's Average against its own reference less its mean against all of them.

    Any constant reply scores 0, however well it does on plain Average.
    """
    table, left, right = _look_up(replies, references, vectors)
    if not right:
        return UNDEFINED
    counts = np.bincount(list(chain.from_iterable(right)), minlength=len(table))
    table = (table - counts @ table / counts.sum()).astype(np.float32)
    return relevance(_sums(table, left), _sums(table, right))


def relevance(replies: np.ndarray, references: np.ndarray) -> Score:
    """From sentence vectors (N, D): a reply's cosine with its own reference, less its mean with all."""
    said, wanted = _unit(replies), _unit(references)
    # Centring the replies too leaves the mean as it is, and makes the terms' spread that of the estimate.
    said -= said.mean(axis=0, dtype=np.float64)
    wanted -= wanted.mean(axis=0, dtype=np.float64)
    return mean(np.einsum("nd,nd->n", said, wanted))


def _ngrams(tokens: Sentence, n: int) -> Any:
    return tokens if n == 1 else zip(*(tokens[start:] for start in range(n)), strict=False)


def _ngram_count(tokens: Sentence, n: int) -> int:
    return max(len(tokens) - n + 1, 0)


def _overlaps(reply: Sentence, reference: Sentence, max_order: int) -> list[int]:
    """For each order, the n-grams that both hold, each as often as it occurs in both."""
    hits = [0] * max_order
    for n in range(1, max_order + 1):
        said, wanted = list(_ngrams(reply, n)), list(_ngrams(reference, n))
        shared = set(said).intersection(wanted)
        if not shared:
            break
        hits[n - 1] = sum(min(said.count(gram), wanted.count(gram)) for gram in shared)
    return hits


def _longest_common_subsequence(first: Sentence, second: Sentence) -> int:
    """Its length, with a row of the usual table in the bits of one integer (Hyyrö 2004)."""
    places: dict[Any, int] = {}
    for place, token in enumerate(first):
        places[token] = places.get(token, 0) | 1 << place
    row = ones = (1 << len(first)) - 1
    for token in second:
        if matches := row & places.get(token, 0):
            row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()


def _look_up(
    replies: Sentences, targets: Sentences, vectors: Vectors
) -> tuple[np.ndarray, list[list[int]], list[list[int]]]:
    """A table (W, D) and both sides as its row numbers, less words and targets that have no vector."""
    words = [word for word in dict.fromkeys(chain(*replies, *targets)) if word in vectors]
    rows = {word: row for row, word in enumerate(words)}
    left, right = [], []
    for reply, target in zip(replies, targets, strict=True):
        if known := [rows[word] for word in target if word in rows]:
            left.append([rows[word] for word in reply if word in rows])
            right.append(known)
    return np.array([vectors[word] for word in words], dtype=np.float32, ndmin=2), left, right


def _blocks(
    left: list[list[int]], right: list[list[int]], width: int
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Pairs of the same two lengths, stacked without padding: their positions and ids (B, S) and (B, T)."""
    by_lengths = defaultdict(list)
    for position, (a, b) in enumerate(zip(left, right, strict=True)):
        if a and b:
            by_lengths[len(a), len(b)].append(position)
    for (s, t), positions in by_lengths.items():
        size = max(1, _BLOCK_FLOATS // (s * t + (s + t) * width))
        for start in range(0, len(positions), size):
            rows = positions[start : start + size]
            yield rows, np.array([left[row] for row in rows]), np.array([right[row] for row in rows])


def _sums(table: np.ndarray, sentences: list[list[int]]) -> np.ndarray:
    sums = np.zeros((len(sentences), table.shape[1]), dtype=table.dtype)
    for rows, ids, _ in _blocks(sentences, sentences, table.shape[1]):
        sums[rows] = table[ids].sum(axis=1)
    return sums


def _extrema(vectors: np.ndarray) -> np.ndarray:
    """Each dimension's value of largest magnitude: (B, T, D) to (B, D)."""
    highest, lowest = vectors.max(axis=1), vectors.min(axis=1)
    return np.where(highest >= -lowest, highest, lowest)


def _unit(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def _cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (_unit(first) * _unit(second)).sum(axis=-1)
