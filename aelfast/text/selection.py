"""Choosing a vocabulary's units from counts of words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from aelfast.text.config import TextConfig
from aelfast.text.vocabulary import SPECIALS, SPELLED, Unit, Vocabulary, spread_glue
from aelfast.text.wordlist import Interned, WordList
from aelfast.text.words import LEFT, NAME, RIGHT, Word, is_punctuation, syllables

Key = TypeVar("Key")
Counts = Sequence[tuple[Word, int]]  # a word may come more than once

COMMON_WORDS = 2_000
_RARE = 3
_SMALL_TEXT = 100_000  # words
_GLUES = (LEFT | RIGHT) + 1
_OPENERS = [Unit("", glue) for glue in range(_GLUES)]


def _summed(counts: Iterable[tuple[Key, int]]) -> Counter[Key]:
    totals: dict[Key, int] = {}
    for key, count in counts:
        totals[key] = totals.get(key, 0) + count
    return Counter(totals)


def _ranked(counts: Mapping[Key, int]) -> list[Key]:
    """Commonest first; ties keep their order."""
    return sorted(counts, key=counts.__getitem__, reverse=True)


def _ranked_totals(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `_ranked` on `_summed`, for whole numbers: the keys that have a count, and their totals."""
    keys, counts = keys[counts > 0], counts[counts > 0]
    distinct, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(groups, counts).astype(np.int64)
    order = np.lexsort((firsts, -totals))
    return distinct[order], totals[order]


def in_columns(counts: Counts) -> tuple[WordList, np.ndarray]:
    return WordList.of(word for word, _ in counts), np.array([count for _, count in counts], np.int64)


def commonest(words: WordList, counts: np.ndarray) -> list[str]:
    """The scoring tokens that Novelty counts as dull."""
    numbers, _ = _ranked_totals(words.folded.numbers, counts)
    return [words.folded.distinct[number] for number in numbers[:COMMON_WORDS]]


def commonest_words(counts: Counts) -> list[str]:
    return commonest(*in_columns(counts))


def _min_count(totals: np.ndarray, config: TextConfig) -> int:
    if config.min_count:
        return config.min_count
    total, rare = totals.sum(), totals[totals < _RARE].sum()
    if config.units == "mixed" or (rare < 0.01 * total and total > _SMALL_TEXT):
        return _RARE
    # A model that never meets the unknown word scores held-out text badly; a small text can spare no word.
    return 2 if total > _SMALL_TEXT else 1


def _word_units(words: WordList, counts: np.ndarray, config: TextConfig) -> list[Unit]:
    """Each frequent word in the spacings that it needs, in falling order of use.

    A word that is only now and then glued to its neighbour has mostly lost a space to a typing error, so
    those uses go to its usual spacing.
    """
    texts = words.lowered if config.lowercase else Interned.of(words.texts)
    totals = np.bincount(texts.numbers, counts)
    floor = _min_count(totals, config)
    spacings = texts.numbers * _GLUES + np.array(words.glues, np.int64)
    spacings, uses = _ranked_totals(spacings, counts * (totals[texts.numbers] >= floor))
    numbers, glues = np.divmod(spacings, _GLUES)
    _, firsts, groups = np.unique(numbers, return_index=True, return_inverse=True)
    usual = spacings[firsts][groups]
    rare = (
        (spacings != usual) & (glues > 0) & (uses < np.maximum(floor, np.minimum(100, totals[numbers] / 10)))
    )
    rare[rare] = [not is_punctuation(texts.distinct[number]) for number in numbers[rare]]
    kept, _ = _ranked_totals(np.where(rare, usual, spacings), uses)
    numbers, glues = np.divmod(kept[: config.max_vocabulary - SPECIALS], _GLUES)
    return list(map(Unit, map(texts.distinct.__getitem__, numbers.tolist()), glues.tolist()))


def _syllable_units(counts: Counts, config: TextConfig) -> list[Unit]:
    """Every character, so that any word made of them can be spelled, and then the frequent syllables."""
    found: Counter[Unit] = Counter()
    for word, count in counts:
        for unit in spread_glue(syllables(word.text), word.glue, config.language):
            found[Unit(unit.text, SPELLED) if config.units == "mixed" else unit] += count
    characters = Counter({unit: count for unit, count in found.items() if len(unit.text) == 1})
    for unit, count in found.items():
        for character in unit.text:
            if config.units == "mixed":
                forms = [Unit(character, SPELLED)]
            else:
                forms = spread_glue([character, character], 0, config.language)  # first in a word, and later
            characters.update(dict.fromkeys(forms, count))
    floor = config.min_count or _RARE
    longer = {unit: count for unit, count in found.items() if len(unit.text) > 1 and count >= floor}
    return _ranked(characters) + _ranked(longer)


def build_vocabulary(
    words: WordList, word_counts: np.ndarray, common_words: list[str], config: TextConfig
) -> Vocabulary:
    """The vocabulary of a text that has `words` this often, in falling order of use."""
    if config.units == "word":
        return Vocabulary(_word_units(words, word_counts, config), common_words, config)
    seen = ((word, count) for word, count in zip(words, word_counts.tolist(), strict=True) if count)
    if config.lowercase:
        seen = ((Word(text.lower(), glue, kind), count) for (text, glue, kind), count in seen)
    counts = list(_summed(seen).items())
    room, units = config.max_vocabulary - SPECIALS, _syllable_units(counts, config)
    if config.units == "mixed":
        closed = _word_units(
            *in_columns([(word, count) for word, count in counts if word.kind != NAME]), config
        )
        units = (_OPENERS + units)[: max(room - len(closed), room // 2)] + closed
    draft = Vocabulary(units[:room], [], config)
    uses = _summed((id_, count) for word, count in counts for id_ in draft.encode(word))
    by_unit = {unit: uses[id_] for id_, unit in enumerate(draft.units, SPECIALS)}
    return Vocabulary(_ranked(by_unit), common_words, config)
