"""The one tokeniser for metrics, whatever units a model uses."""

from collections.abc import Iterable
from typing import NamedTuple

from aelfast.text.analysers import analyse
from aelfast.text.words import FUNCTION, fold


class Tokenized(NamedTuple):
    words: list[list[str]]
    content: list[list[str]]  # without function words and punctuation


def tokenize_both(texts: Iterable[str], language: str) -> Tokenized:
    """Each text's lower-cased tokens, from one analysis."""
    rows = analyse(texts, language)
    words = [[fold(word.text) for word in row] for row in rows]
    return Tokenized(words, [[fold(word.text) for word in row if word.kind != FUNCTION] for row in rows])


def tokenize(texts: Iterable[str], language: str) -> list[list[str]]:
    return tokenize_both(texts, language).words
