"""English and other languages that space their words: one pattern, and capitals to tell English names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import regex

from aelfast.text.ragged import Ragged
from aelfast.text.words import CONTENT, FUNCTION, LEFT, MAX_WORD, Word, fold, glue_together, is_punctuation

# Scripts that this pattern cannot cut into words fall to the last branch, a character at a time.
_UNSPACED = r"\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"(?:[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]\p{{M}}*)+"
_FLAG = r"\p{Regional_Indicator}{2}"  # \X takes quadratic time over a row of flags
_WORD = regex.compile(rf"(?V1)\d+(?:[.,:]\d+)+|{_LETTERS}(?:['’]{_LETTERS})*|\.\.\.|{_FLAG}|\X")

_STEMS = """a an the this that these those some any each every no all both either neither
    i me my mine myself you your yours yourself he him his himself she her hers herself it its itself
    we us our ours ourselves they them their theirs themselves who whom whose which what there
    am is are was were be been being do does did have has had will would shall should can could may might
    must not cannot can't won't ain't and or but nor so if then than as because while although though
    when where how why of to in on at by for with from about into onto over under up down out off through"""
_CLITICS = ("", "n't", "'s", "'m", "'d", "'re", "'ve", "'ll")
_FUNCTION_WORDS = frozenset(stem + clitic for stem in _STEMS.split() for clitic in _CLITICS)
_ENDINGS = {mark: Word(mark, LEFT, FUNCTION) for mark in ".,!?"}


def version() -> str:
    return regex.__version__


def tidy(text: str) -> str:
    return text


def _kind(text: str) -> int:
    return FUNCTION if fold(text) in _FUNCTION_WORDS or is_punctuation(text) else CONTENT


@lru_cache(1 << 16)
def _cut(run: str) -> list[Word]:
    ending = _ENDINGS.get(run[-1])
    stem = run[:-1] if ending else run
    if stem.isascii() and stem.isalnum() and len(stem) <= MAX_WORD:  # most runs, at a fifth of the cost
        word = Word(stem, 0, FUNCTION if stem.lower() in _FUNCTION_WORDS else CONTENT)
        return [word, ending] if ending else [word]
    return glue_together([(text, _kind(text)) for text in _WORD.findall(run)])


def analyse(texts: Sequence[str]) -> list[list[Word]]:
    """No word depends on what lies beyond a space, which lets a corpus analyse each distinct run once."""
    return [[word for run in text.split() for word in _cut(run)] for text in texts]


def find_names(words: Sequence[Word], blocks: Iterable[Ragged]) -> set[str]:
    """The folded words seen capitalised in mid-sentence at least as often as not.

    `blocks` hold utterances as indices into `words`.
    """
    continues = np.array([word.text == "," or not is_punctuation(word.text) for word in words], bool)
    counts = np.zeros(len(words), np.int64)
    for block in blocks:
        inside = continues[np.roll(block.values, 1)] & (block.columns() > 0)
        counts += np.bincount(block.values[inside], minlength=len(words))
    capitalised: Counter[str] = Counter()
    plain: Counter[str] = Counter()
    for word, count in zip(words, counts.tolist(), strict=True):
        if count and word.kind != FUNCTION:
            (capitalised if word.text[0].isupper() else plain)[fold(word.text)] += count
    return {text for text, count in capitalised.items() if count >= plain[text]}
