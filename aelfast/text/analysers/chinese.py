"""Chinese, cut by jieba."""

import importlib.metadata
from collections.abc import Sequence
from types import ModuleType

import regex

from aelfast.text.extras import require
from aelfast.text.words import CONTENT, FUNCTION, NAME, Word, glue_together, is_punctuation

# Han characters and the punctuation that goes with them: no space is written on either side.
_WIDE = r"[\p{Han}\u3001-\u303f\uff01-\uff65‘’“”…—]"
_IS_WIDE = regex.compile(_WIDE).match
_NEEDLESS_SPACE = regex.compile(f" (?={_WIDE})|(?<={_WIDE}) ")

_NAME_TAGS = ("nr", "ns", "nt", "nz")
_FUNCTION_TAGS = (
    "u",
    "y",
    "e",
    "p",
    "c",
)  # particles, modal words, interjections, prepositions, conjunctions


def _jieba() -> ModuleType:
    return require("rjieba", "zh", "Chinese")


def version() -> str:
    _jieba()
    return importlib.metadata.version("rjieba")


def tidy(text: str) -> str:
    """Close the spaces beside Chinese characters, which corpora often put between words or characters."""
    return _NEEDLESS_SPACE.sub("", text)


def _kind(text: str, tag: str) -> int:
    if is_punctuation(text) or (tag.startswith(_FUNCTION_TAGS) and tag != "eng"):
        return FUNCTION
    return NAME if tag.startswith(_NAME_TAGS) else CONTENT


def _words(tagged: list[tuple[str, str]]) -> list[Word]:
    runs: list[list[tuple[str, int]]] = []
    before = " "
    for text, tag in tagged:
        # `tidy` closes the spaces beside a wide character, so no glue is needed there.
        if before == " " or _IS_WIDE(before) or _IS_WIDE(text[0]):
            runs.append([])
        if text != " ":
            runs[-1].append((text, _kind(text, tag)))
        before = text[-1]
    return [word for run in runs for word in glue_together(run)]


def analyse(texts: Sequence[str]) -> list[list[Word]]:
    tag = _jieba().tag
    return [_words(tag(tidy(text))) for text in texts]
