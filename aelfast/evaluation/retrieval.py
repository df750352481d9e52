"""The baseline that needs no model: answer with the reply of the nearest training query."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from aelfast.text.scoring import tokenize

_TEXTS, _SIMILARITIES = 10_000, 1 << 24  # at a time


def retrieve(queries: Sequence[str], training: Iterable[tuple[str, str]], language: str) -> list[str]:
    """Nearness is the cosine of TF-IDF vectors with scikit-learn's default weights. Ties go to the first."""
    known, replies = zip(*training, strict=True)
    counts = _count([*known, *queries], language)
    holders = np.bincount(counts[: len(known)].indices, minlength=counts.shape[1])
    vectors = counts @ sparse.diags_array(np.log((1 + len(known)) / (1 + holders)) + 1).astype(np.float32)
    index, asked = vectors[: len(known)], vectors[len(known) :]
    # A query's own norm changes no order.
    index = (sparse.diags_array(1 / np.sqrt(index.power(2).sum(1).clip(min=1))) @ index).T.tocsr()
    size = max(1, _SIMILARITIES // len(known))
    blocks = (asked[start : start + size] @ index for start in range(0, len(queries), size))
    return [replies[row] for block in blocks for row in block.toarray().argmax(1)]


def _count(texts: Sequence[str], language: str) -> sparse.csr_array:
    """(N, words): how often each text has each word."""
    ids: dict[str, int] = {}
    columns, ends = [], [0]
    for start in range(0, len(texts), _TEXTS):
        for words in tokenize(texts[start : start + _TEXTS], language):
            columns += [ids.setdefault(word, len(ids)) for word in words]
            ends.append(len(columns))
    counts = sparse.csr_array((np.ones(len(columns), np.float32), columns, ends), (len(texts), len(ids) + 1))
    counts.sum_duplicates()
    return counts
