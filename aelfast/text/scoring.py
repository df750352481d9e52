"""The one tokeniser for metrics, whatever units a model uses."""

from collections.abc import Iterable

from aelfast.text.analysers import analyse
from aelfast.text.words import FUNCTION, fold


def tokenize(texts: Iterable[str], language: str, *, content_only: bool = False) -> list[list[str]]:
    """Each text's lower-cased words; with `content_only`, without function words and punctuation."""
    return [
        [fold(word.text) for word in words if not (content_only and word.kind == FUNCTION)]
        for words in analyse(texts, language)
    ]
