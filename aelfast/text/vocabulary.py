"""The table of units, and the mapping between words and ids."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aelfast.errors import UserError
from aelfast.text.analysers import spell_out
from aelfast.text.config import TextConfig
from aelfast.text.ragged import Ragged
from aelfast.text.wordlist import WordList
from aelfast.text.words import LEFT, NAME, RIGHT, Word, syllables

PAD, UNK, GO, END = range(4)
SPECIALS = 4
SPELLED = 4  # the mark of a mixed vocabulary's syllables; any other mark is a word's glue
FILE = "vocabulary.json"


class Unit(NamedTuple):
    """In a mixed vocabulary, a unit with no text opens a spelled word and carries its glue."""

    text: str
    mark: int


def spread_glue(parts: Sequence[str], glue: int, language: str) -> list[Unit]:
    """A word's parts as units that join back into it."""
    # Chinese closes its own spaces, so its characters need no second, glued form.
    unspaced = language == "zh" and not any(part.isascii() for part in parts)
    marks = [glue & LEFT] + [0 if unspaced else LEFT] * (len(parts) - 1)
    marks[-1] |= glue & RIGHT
    return [Unit(*unit) for unit in zip(parts, marks, strict=True)]


class Vocabulary:
    """Unit i has id i + SPECIALS. The special ids have no text, so no text can reach them."""

    def __init__(self, units: Sequence[Unit], common_words: Sequence[str], config: TextConfig) -> None:
        self.units, self.common_words, self.config = list(units), list(common_words), config

    @cached_property
    def _ids(self) -> dict[tuple[str, int], int]:
        return {unit: id_ for id_, unit in enumerate(self.units, SPECIALS)}

    @cached_property
    def _commonest(self) -> dict[str, int]:
        return {text: id_ for (text, mark), id_ in reversed(self._ids.items()) if mark != SPELLED}

    def __len__(self) -> int:
        return SPECIALS + len(self.units)

    def encode(self, word: Word) -> list[int]:
        """The ids that stand for `word` in a reply."""
        text = word.text.lower() if self.config.lowercase else word.text
        if self.config.units == "syllable":
            parts = spread_glue(syllables(text), word.glue, self.config.language)
            return [id_ for part in parts for id_ in self._syllable(part)]
        id_ = self._find(Unit(text, word.glue))
        if self.config.units == "word" or (id_ != UNK and word.kind != NAME):
            return [id_]
        parts = [Unit(part, SPELLED) for part in syllables(text)]
        return [self._find(Unit("", word.glue)), *(id_ for part in parts for id_ in self._syllable(part))]

    def encode_all(self, words: WordList) -> Ragged:
        """Row i is `encode(words[i])`."""
        if self.config.units != "word":
            return Ragged.from_lists([self.encode(word) for word in words])
        texts = map(str.lower, words.texts) if self.config.lowercase else words.texts
        ids = np.fromiter(map(self._find, zip(texts, words.glues, strict=True)), np.int32)
        return Ragged(ids, np.arange(len(ids) + 1))

    def extended(self, units: Iterable[Unit]) -> "Vocabulary":
        """This vocabulary, and after it those of `units` that it lacks. Every id keeps its meaning."""
        added = [unit for unit in units if unit not in self._ids]
        return Vocabulary(self.units + added, self.common_words, self.config)

    def closest(self, unit: Unit) -> int:
        """The id of `unit`, or of the same word in another spacing, or else `UNK`."""
        return self._ids.get(unit, UNK) if unit.mark == SPELLED else self._find(unit)

    def _find(self, unit: tuple[str, int]) -> int:
        """A word spaced in a way too rare to have its own unit takes its usual spacing."""
        return self._ids.get(unit) or self._commonest.get(unit[0], UNK)

    def _syllable(self, unit: Unit) -> list[int]:
        """A syllable with no unit is spelled in characters."""
        if unit in self._ids:
            return [self._ids[unit]]
        if unit.mark == SPELLED:
            return [self._ids.get(Unit(character, SPELLED), UNK) for character in unit.text]
        return [self._find(part) for part in spread_glue(unit.text, unit.mark, self.config.language)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, up to the first end word."""
        words: list[Word] = []
        spelling = False
        for id_ in ids:
            if id_ == END:
                break
            if id_ in (PAD, GO):
                continue
            text, mark = ("<unk>", SPELLED if spelling else 0) if id_ == UNK else self.units[id_ - SPECIALS]
            if mark == SPELLED and spelling:
                words[-1] = words[-1]._replace(text=words[-1].text + text)
            else:
                words.append(Word(text, mark & (LEFT | RIGHT)))
            spelling = mark == SPELLED or not text
        return spell_out(words, self.config.language)

    def to_json(self) -> str:
        return json.dumps({"units": self.units, "common_words": self.common_words}, ensure_ascii=False)

    @classmethod
    def load(cls, folder: Path, config: TextConfig) -> "Vocabulary":
        path = folder / FILE
        try:
            saved = json.loads(path.read_bytes())
            units, common = [Unit(*unit) for unit in saved["units"]], saved["common_words"]
            "".join([*common, *(unit.text for unit in units)]).encode()  # fails on anything but text
            if not all(type(mark) is int and 0 <= mark <= SPELLED for _, mark in units):
                raise ValueError("a unit has an unknown mark")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UserError(f"{path} is damaged or is not a vocabulary ({error})") from error
        return cls(units, common, config)
