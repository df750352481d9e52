"""The distinct words of a corpus, kept in columns, since there may be millions of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from aelfast.text.words import Word, fold


@dataclass(frozen=True)
class Interned:
    """Text i is `distinct[numbers[i]]`. The distinct texts are in the order of their first occurrence."""

    distinct: list[str]
    numbers: np.ndarray

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Interned":
        known: dict[str, int] = defaultdict(count().__next__)
        numbers = np.fromiter(map(known.__getitem__, texts), np.int64)
        return cls(list(known), numbers)


@dataclass(frozen=True)
class WordList:
    """Word i is `Word(texts[i], glues[i], kinds[i])`. A word may come more than once."""

    texts: Sequence[str]
    glues: Sequence[int]
    kinds: Sequence[int]

    @classmethod
    def of(cls, words: Iterable[Word]) -> "WordList":
        return cls(*(list(zip(*words, strict=True)) or [(), (), ()]))

    def __getitem__(self, index: int) -> Word:
        return Word(self.texts[index], self.glues[index], self.kinds[index])

    def __iter__(self) -> Iterator[Word]:
        return map(Word, self.texts, self.glues, self.kinds)

    @cached_property
    def lowered(self) -> Interned:
        return Interned.of(map(str.lower, self.texts))

    @cached_property
    def folded(self) -> Interned:
        lowered = self.lowered
        texts = list(map(fold, lowered.distinct))
        if texts == lowered.distinct:
            return lowered
        merged = Interned.of(texts)
        return Interned(merged.distinct, merged.numbers[lowered.numbers])
