"""How text is cut into units."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from aelfast.errors import UserError
from aelfast.schema import Checked, Range

# The languages that have an analyser of their own. Any other is cut into words as English is.
LANGUAGES = ("en", "zh", "ko")
Units = Literal["word", "syllable", "mixed"]
UNITS = get_args(Units)

# What differs from the fields' defaults in a language. The Chinese sizes are Xu et al.'s for Tieba.
LANGUAGE_DEFAULTS: dict[str, dict[str, Any]] = {
    "en": {},
    "zh": {"max_vocabulary": 100_000, "max_length": 30},
    "ko": {},
}


def language_code(tag: str) -> str:
    """The language of a tag such as `de`, `pt-BR` or `zh_TW`."""
    if match := re.fullmatch(r"([a-z]{2,3})([-_][a-z0-9]{2,8})*", tag.lower()):
        return match[1]
    raise UserError("must be a language's code, such as en, zh, ko or de")


Language = Annotated[str, language_code]


@dataclass(frozen=True)
class TextConfig(Checked):
    """Lengths count the analyser's words, so that every kind of unit trains on the same pairs."""

    language: Language = "en"
    units: Units = "word"
    lowercase: bool = True
    max_vocabulary: Annotated[int, Range(16)] = 150_000
    min_count: Annotated[int, Range(0)] = 0  # 0 chooses 1, 2 or 3 by the units and the amount of text
    min_length: Annotated[int, Range(1)] = 1
    max_length: Annotated[int, Range(1)] = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length > self.max_length:
            raise UserError(f"min_length ({self.min_length}) is above max_length ({self.max_length})")
