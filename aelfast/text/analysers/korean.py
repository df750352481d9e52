"""Korean, cut at the morphemes that Kiwi finds."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any

from aelfast.text.extras import require
from aelfast.text.words import CONTENT, FUNCTION, NAME, Word, glue_together, is_punctuation

_FUNCTION_TAGS = ("J", "E", "XS", "VCP")


def _library() -> ModuleType:
    return require("kiwipiepy", "ko", "Korean")


@cache
def _kiwi() -> tuple[Any, int]:
    """The analyser, and the id of the process that has its threads."""
    return _library().Kiwi(num_workers=-1), os.getpid()


def version() -> str:
    return _library().__version__


def tidy(text: str) -> str:
    return text


def _kind(tag: str) -> int:
    if tag.startswith("NNP"):
        return NAME
    return FUNCTION if tag.startswith(_FUNCTION_TAGS) else CONTENT


def _words(text: str, tokens: Sequence[Any]) -> list[Word]:
    """Cut `text` itself, since Kiwi's morphemes are dictionary forms that do not join back into it.

    Morphemes that share a syllable (했 is 하 and 었) stay one word, of the first one's kind.
    """
    kinds: dict[int, int] = {}
    end = 0
    for token in tokens:
        if token.len and token.start >= end:
            kinds[token.start] = _kind(token.tag)
        end = max(end, token.start + token.len)
    runs: list[list[tuple[str, int]]] = [[]]
    for start, stop in pairwise(sorted({0, *kinds, len(text)})):
        for index, part in enumerate(text[start:stop].split(" ")):
            if index:
                runs.append([])
            if part:
                runs[-1].append((part, FUNCTION if is_punctuation(part) else kinds.get(start, CONTENT)))
    return [word for run in runs for word in glue_together(run)]


def analyse(texts: Sequence[str]) -> list[list[Word]]:
    """Kiwi shares a list of texts among its threads. A forked process has none, and would wait for ever."""
    kiwi, owner = _kiwi()
    found = kiwi.tokenize(texts) if os.getpid() == owner else map(kiwi.tokenize, texts)
    return [_words(text, tokens) for text, tokens in zip(texts, found, strict=True)]
