"""Words that remember their spacing, and their syllables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

# A word stands between spaces unless it is glued to a neighbour.
LEFT, RIGHT = 1, 2
CONTENT, FUNCTION, NAME = range(3)
MAX_WORD = 32  # characters; a longer run is cut into glued words, which bounds a spelling's length

_SYLLABLE = regex.compile(
    r"""(?xi)
    (?(DEFINE) (?<vowel> [aeiouyà-æè-ïò-öø-ýÿ]\p{M}* ) (?<consonant> (?!(?&vowel))\p{Latin}\p{M}* ))
    (?&consonant)* (?&vowel)+ (?: (?&consonant)++ (?!(?&vowel)) | (?&consonant) (?=(?&consonant)) )?
    | \X
    """
)


class Word(NamedTuple):
    text: str
    glue: int = 0
    kind: int = CONTENT


def is_punctuation(text: str) -> bool:
    return not text[0].isalnum()


def glue_together(run: Sequence[tuple[str, int]]) -> list[Word]:
    """The words of a run of (text, kind) with no space inside.

    Punctuation takes the glue wherever it can, so `dog` is one word in `dog`, `dog.` and `(dog)`.
    """
    parts = [(text[at : at + MAX_WORD], kind) for text, kind in run for at in range(0, len(text), MAX_WORD)]
    glues = [0] * len(parts)
    for index in range(1, len(parts)):
        if is_punctuation(parts[index - 1][0]) and not is_punctuation(parts[index][0]):
            glues[index - 1] |= RIGHT
        else:
            glues[index] |= LEFT
    return [Word(text, glue, kind) for (text, kind), glue in zip(parts, glues, strict=True)]


def join(words: Iterable[Word]) -> str:
    parts: list[str] = []
    glued = True
    for word in words:
        parts.append(word.text if glued or word.glue & LEFT else f" {word.text}")
        glued = bool(word.glue & RIGHT)
    return "".join(parts)


def fold(text: str) -> str:
    """The form in which words are compared."""
    return text.lower().replace("’", "'")


def syllables(text: str) -> list[str]:
    """Vowel groups with their consonants in the Latin script, and single characters in any other."""
    return [match[0] for match in _SYLLABLE.finditer(text)]
