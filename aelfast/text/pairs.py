"""Pairs on disk, served in batches."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from aelfast.text.analysers import spell_out
from aelfast.text.batches import Batch
from aelfast.text.codec import Codec
from aelfast.text.ragged import Ragged
from aelfast.text.survey import Survey
from aelfast.text.vocabulary import END

Indices = Sequence[int] | np.ndarray


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(size)


class PairSet:
    """One role of a corpus. In the role "text", each sentence is its own reply."""

    def __init__(self, survey: Survey, role: str, codec: Codec) -> None:
        self._store, self._lexicon, self._codec = survey.store, survey.lexicon, codec
        self._rows, self._to_reply = survey.rows[role], int(role != "text")

    def __len__(self) -> int:
        return len(self._rows)

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def indices(self, step: int, batch_size: int, seed: int) -> np.ndarray:
        """The pairs of a step, counted from 0 across epochs, as a pure function of the arguments.

        An epoch's last batch is filled up from its first, so all have min(batch_size, len(self)) pairs.
        """
        epoch, number = divmod(step, self.steps_per_epoch(batch_size))
        positions = number * batch_size + np.arange(min(batch_size, len(self)))
        return _order(len(self), seed, epoch)[positions % len(self)]

    def _words(self, indices: Indices) -> tuple[Ragged, Ragged]:
        rows = self._rows[np.asarray(indices, np.int64)]
        return self._store.take(rows), self._store.take(rows + self._to_reply)

    def batch(self, indices: Indices) -> Batch:
        queries, replies = self._words(indices)
        return Batch(self._codec.queries(queries, self._lexicon), self._codec.replies(replies, self._lexicon))

    def texts(self, indices: Indices) -> list[tuple[str, str]]:
        """The pairs as they were read, with their case and their unknown words."""
        words, language = self._store.words, self._codec.config.language
        queries, replies = (
            [spell_out((words[index] for index in row), language) for row in side.to_lists()]
            for side in self._words(indices)
        )
        return list(zip(queries, replies, strict=True))

    def reply_counts(self) -> np.ndarray:
        """How often each id occurs in the replies, their end words included; shape (V,)."""
        by_word = self._store.count(self._rows + self._to_reply, 1)
        counts = np.zeros(len(self._codec), np.int64)
        np.add.at(counts, self._lexicon.values, np.repeat(by_word, self._lexicon.lengths))
        counts[END] = len(self)
        return counts
