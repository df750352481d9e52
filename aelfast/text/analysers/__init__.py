"""Cutting text into words. Each language's module has `analyse`, `tidy` and `version`."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from types import ModuleType

from aelfast.schema import convert
from aelfast.text.analysers import chinese, english, korean
from aelfast.text.config import Language
from aelfast.text.words import Word, join

_MODULES = {"zh": chinese, "ko": korean}


@cache
def analyser(language: str) -> ModuleType:
    """English's pattern serves any language that has no analyser of its own."""
    return _MODULES.get(convert(language, Language, "the language"), english)


def normalise(text: str) -> str:
    """NFC with single spaces. NFKC would turn Korean letters such as ㅋㅋ into other code points."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def analyse(texts: Iterable[str], language: str) -> list[list[Word]]:
    """The words of each text."""
    return analyser(language).analyse(list(map(_clean, texts)))


def _clean(text: str) -> str:
    if text.isascii():
        return " ".join(text.split())
    # Half a surrogate pair can come from a terminal or from JSON; the native analysers cannot take one.
    return normalise(text.encode(errors="replace").decode())


def spell_out(words: Iterable[Word], language: str) -> str:
    """The text that `words` came from."""
    return analyser(language).tidy(normalise(join(words)))
