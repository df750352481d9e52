"""Choosing a vocabulary's units from counts of words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from aelfast.text.config import TextConfig
from aelfast.text.vocabulary import SPECIALS, SPELLED, Unit, Vocabulary, spread_glue
from aelfast.text.words import LEFT, NAME, RIGHT, Word, fold, is_punctuation, syllables

Key = TypeVar("Key")
Counts = Sequence[tuple[Word, int]]  # a word may come more than once

COMMON_WORDS = 2_000
_RARE = 3
_SMALL_TEXT = 100_000  # words
_OPENERS = [Unit("", glue) for glue in (0, LEFT, RIGHT, LEFT | RIGHT)]


def _summed(counts: Iterable[tuple[Key, int]]) -> Counter[Key]:
    totals: dict[Key, int] = {}
    for key, count in counts:
        totals[key] = totals.get(key, 0) + count
    return Counter(totals)


def _ranked(counts: Mapping[Key, int]) -> list[Key]:
    """Commonest first; ties keep their order."""
    return sorted(counts, key=counts.__getitem__, reverse=True)


def commonest_words(counts: Counts) -> list[str]:
    """The scoring tokens that Novelty counts as dull."""
    return _ranked(_summed((fold(word.text), count) for word, count in counts))[:COMMON_WORDS]


def _min_count(totals: Counter[str], config: TextConfig) -> int:
    if config.min_count:
        return config.min_count
    rare = sum(count for count in totals.values() if count < _RARE)
    if config.units == "mixed" or (rare < 0.01 * totals.total() and totals.total() > _SMALL_TEXT):
        return _RARE
    # A model that never meets the unknown word scores held-out text badly; a small text can spare no word.
    return 2 if totals.total() > _SMALL_TEXT else 1


def _word_units(counts: Counts, config: TextConfig) -> list[Unit]:
    """Each frequent word in the spacings that it needs, in falling order of use.

    A word that is only now and then glued to its neighbour has mostly lost a space to a typing error.
    """
    totals = _summed((word.text, count) for word, count in counts)
    floor = _min_count(totals, config)
    spacings = _summed(((text, glue), count) for (text, glue, _), count in counts if totals[text] >= floor)
    uses: dict[tuple[str, int], int] = {}
    usual: dict[str, tuple[str, int]] = {}
    for unit in _ranked(spacings):
        (text, glue), count = unit, spacings[unit]
        needed = usual.setdefault(text, unit) == unit or not glue or is_punctuation(text)
        if needed or count >= max(floor, min(100, totals[text] / 10)):
            uses[unit] = count
        else:
            uses[usual[text]] += count
    return [Unit(*unit) for unit in _ranked(uses)[: config.max_vocabulary - SPECIALS]]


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


def build_vocabulary(counts: Counts, common_words: list[str], config: TextConfig) -> Vocabulary:
    """The vocabulary of a text with these counts, in falling order of use."""
    if config.lowercase:
        counts = [(Word(text.lower(), glue, kind), count) for (text, glue, kind), count in counts]
    if config.units == "word":
        return Vocabulary(_word_units(counts, config), common_words, config)
    counts = list(_summed(counts).items())
    room, units = config.max_vocabulary - SPECIALS, _syllable_units(counts, config)
    if config.units == "mixed":
        closed = _word_units([(word, count) for word, count in counts if word.kind != NAME], config)
        units = (_OPENERS + units)[: max(room - len(closed), room // 2)] + closed
    draft = Vocabulary(units[:room], [], config)
    uses = _summed((id_, count) for word, count in counts for id_ in draft.encode(word))
    by_unit = {unit: uses[id_] for id_, unit in enumerate(draft.units, SPECIALS)}
    return Vocabulary(_ranked(by_unit), common_words, config)
