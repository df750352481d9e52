"""Text to tensors, and ids to text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from aelfast.text.analysers import analyse
from aelfast.text.batches import Spellings, Tokens
from aelfast.text.config import TextConfig
from aelfast.text.ragged import Ragged, offsets_of
from aelfast.text.selection import build_vocabulary, commonest_words, in_columns
from aelfast.text.vocabulary import END, FILE, SPECIALS, SPELLED, UNK, Vocabulary
from aelfast.text.words import Word

MAX_QUERY = 500  # words; of a longer query the encoder reads the end, unless text.max_length is higher


def _tokens(rows: Ragged, spellings: Spellings | None = None) -> Tokens:
    lengths = rows.lengths
    ids = rows.padded(int(lengths.max(initial=0)) + 1)
    ids[np.arange(len(rows)), lengths] = END
    return Tokens(torch.from_numpy(ids), torch.from_numpy(lengths + 1), spellings)


class Codec:
    """A vocabulary with its analyser."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.config = vocabulary.config
        self.common_words = vocabulary.common_words
        # A mixed vocabulary spells an open word as an opener and syllables. Others have neither.
        units = list(enumerate(vocabulary.units, SPECIALS))
        self.syllable_ids = [id_ for id_, unit in units if unit.mark == SPELLED]
        self.opener_ids = [id_ for id_, unit in units if not unit.text]

    @classmethod
    def from_texts(cls, texts: Iterable[str], config: TextConfig) -> "Codec":
        """A codec for a few texts in memory. `corpus.prepare` builds one from files."""
        counts = Counter(word for words in analyse(texts, config.language) for word in words).most_common()
        return cls(build_vocabulary(*in_columns(counts), commonest_words(counts), config))

    @classmethod
    def load(cls, folder: Path | str, config: TextConfig) -> "Codec":
        return cls(Vocabulary.load(Path(folder), config))

    def save(self, folder: Path | str) -> None:
        (Path(folder) / FILE).write_text(self.vocabulary.to_json(), encoding="utf-8")

    def __len__(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def words_by_id(self) -> list[str]:
        """Each id's text, for looking up word vectors; empty for special ids and spelling units."""
        return [""] * SPECIALS + ["" if mark == SPELLED else text for text, mark in self.vocabulary.units]

    def decode(self, ids: Iterable[int] | torch.Tensor) -> str:
        """Natural text, up to the first END."""
        return self.vocabulary.decode(ids.tolist() if isinstance(ids, torch.Tensor) else ids)

    def encode_queries(self, texts: Iterable[str]) -> Tokens:
        limit = max(MAX_QUERY, self.config.max_length)
        return self.queries(*self._look_up([row[-limit:] for row in analyse(texts, self.config.language)]))

    def encode_replies(self, texts: Iterable[str]) -> Tokens:
        return self.replies(*self._look_up(analyse(texts, self.config.language)))

    def _look_up(self, rows: Sequence[Sequence[Word]]) -> tuple[Ragged, Ragged]:
        lexicon = Ragged.from_lists([self.vocabulary.encode(word) for row in rows for word in row])
        return Ragged(np.arange(len(lexicon)), offsets_of([len(row) for row in rows])), lexicon

    def replies(self, words: Ragged, lexicon: Ragged) -> Tokens:
        """Replies whose `words` are row numbers of `lexicon`, which holds each word's ids."""
        return _tokens(words.expand(lexicon))

    def queries(self, words: Ragged, lexicon: Ragged) -> Tokens:
        """As `replies`, but an open word takes one position, with its syllables on the side."""
        if self.config.units != "mixed":
            return self.replies(words, lexicon)
        units = lexicon.take(words.values)
        is_open = units.lengths > 1
        ids = np.where(is_open, UNK, units.values[units.offsets[:-1]])
        positions = np.flatnonzero(is_open)
        rows = np.searchsorted(words.offsets, positions, side="right") - 1
        spelled = units.take(positions)
        syllables = spelled.padded(int(spelled.lengths.max(initial=2)))[:, 1:].copy()  # without the opener
        spellings = Spellings(*map(torch.from_numpy, (rows, positions - words.offsets[rows], syllables)))
        return _tokens(Ragged(ids, words.offsets), spellings)
