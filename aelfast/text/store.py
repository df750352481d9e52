"""The utterances of all of a corpus's files, under one numbering."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from aelfast.text.analysis import Analysis
from aelfast.text.cache import release
from aelfast.text.ragged import Ragged, offsets_of
from aelfast.text.wordlist import WordList


class Store:
    """Several analyses as one: their utterances, and their words, are numbered on from one to the next."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self.analyses = analyses
        self.first_rows = offsets_of([len(analysis.utterances) for analysis in analyses])
        self._first_words = offsets_of([analysis.word_count for analysis in analyses])

    @cached_property
    def words(self) -> WordList:
        columns = zip(*(analysis.word_columns() for analysis in self.analyses), strict=True)
        return WordList(*(list(chain.from_iterable(parts)) for parts in columns))

    def take(self, rows: np.ndarray) -> Ragged:
        homes = np.searchsorted(self.first_rows, rows, side="right") - 1
        parts = []
        for home in np.flatnonzero(np.bincount(homes)).tolist() or [0]:
            part = self.analyses[home].utterances.take(rows[homes == home] - self.first_rows[home])
            parts.append(Ragged(part.values + self._first_words[home], part.offsets))
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        by_home = Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))
        return by_home.take(np.argsort(np.argsort(homes, kind="stable")))

    def blocks(self, rows: np.ndarray, sides: int) -> Iterator[Ragged]:
        """The `sides` utterances that start at each of `rows`, a few thousand at a time."""
        for start in range(0, len(rows), 8192):
            yield self.take((rows[start : start + 8192, None] + np.arange(sides)).ravel())
            for analysis in self.analyses:  # or one pass would leave the whole corpus resident
                release(analysis.utterances.values)

    def count(self, rows: np.ndarray, sides: int) -> np.ndarray:
        """How often each word occurs in those utterances."""
        counts = np.zeros(self._first_words[-1], np.int64)
        for block in self.blocks(rows, sides):
            np.add.at(counts, block.values, 1)
        return counts
