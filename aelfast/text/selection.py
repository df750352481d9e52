"""Choosing a vocabulary's units from counts of words."""

from collections import Counter
from collections.abc import Mapping

from aelfast.text.config import TextConfig
from aelfast.text.vocabulary import SPECIALS, SPELLED, Unit, Vocabulary, spread_glue
from aelfast.text.words import LEFT, NAME, RIGHT, Word, fold, is_punctuation, syllables

COMMON_WORDS = 2_000
_RARE = 3
_OPENERS = [Unit("", glue) for glue in (0, LEFT, RIGHT, LEFT | RIGHT)]


def commonest_words(counts: Mapping[Word, int]) -> list[str]:
    """The scoring tokens that Novelty counts as dull."""
    totals: Counter[str] = Counter()
    for word, count in counts.items():
        totals[fold(word.text)] += count
    return sorted(totals, key=lambda text: (-totals[text], text))[:COMMON_WORDS]


def _ranked(counts: Mapping[Unit, int]) -> list[Unit]:
    return sorted(counts, key=lambda unit: (-counts[unit], unit))


def _min_count(totals: Counter[str], config: TextConfig) -> int:
    if config.min_count:
        return config.min_count
    rare = sum(count for count in totals.values() if count < _RARE)
    return _RARE if config.units == "mixed" or rare < 0.01 * totals.total() else 1


def _word_units(counts: Mapping[Word, int], config: TextConfig) -> list[Unit]:
    """Each frequent word in the spacings that it needs, commonest first.

    A word that is only now and then glued to its neighbour has mostly lost a space to a typing error.
    """
    totals: Counter[str] = Counter()
    spacings: Counter[Unit] = Counter()
    for word, count in counts.items():
        totals[word.text] += count
        spacings[Unit(word.text, word.glue)] += count
    floor = _min_count(totals, config)
    chosen: dict[Unit, int] = {}
    seen: set[str] = set()
    for unit in _ranked({unit: count for unit, count in spacings.items() if totals[unit.text] >= floor}):
        count = spacings[unit]
        if unit.text not in seen:
            chosen[unit] = totals[unit.text]
        elif (
            not unit.mark
            or is_punctuation(unit.text)
            or count >= max(floor, min(100, totals[unit.text] / 10))
        ):
            chosen[unit] = count
        seen.add(unit.text)
    return _ranked(chosen)


def _syllable_units(counts: Mapping[Word, int], config: TextConfig) -> list[Unit]:
    """Every character, so that any word made of them can be spelled, and then the frequent syllables."""
    found: Counter[Unit] = Counter()
    for word, count in counts.items():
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


def build_vocabulary(counts: Mapping[Word, int], common_words: list[str], config: TextConfig) -> Vocabulary:
    """The vocabulary of a text with these counts, in falling order of use."""
    cased: Counter[Word] = Counter()
    for word, count in counts.items():
        cased[Word(word.text.lower(), word.glue, word.kind) if config.lowercase else word] += count
    room = config.max_vocabulary - SPECIALS
    if config.units == "word":
        units = _word_units(cased, config)[:room]
    elif config.units == "syllable":
        units = _syllable_units(cased, config)[:room]
    else:
        spelling = _OPENERS + _syllable_units(cased, config)
        closed = _word_units({word: count for word, count in cased.items() if word.kind != NAME}, config)
        spelling = spelling[: max(room - len(closed), room // 2)]
        units = (spelling + closed)[:room]
    draft = Vocabulary(units, [], config)
    uses = dict.fromkeys(units, 0)
    for word, count in cased.items():
        for id_ in draft.encode(word):
            if id_ >= SPECIALS:
                uses[units[id_ - SPECIALS]] += count
    return Vocabulary(_ranked(uses), common_words, config)
