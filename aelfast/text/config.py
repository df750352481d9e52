"""How text is cut into units."""

from dataclasses import dataclass
from typing import Any

from aelfast.errors import UserError

LANGUAGES = ("en", "zh", "ko")
UNITS = ("word", "syllable", "mixed")

# What differs from the fields' defaults in a language. The Chinese sizes are Xu et al.'s for Tieba.
LANGUAGE_DEFAULTS: dict[str, dict[str, Any]] = {
    "en": {},
    "zh": {"max_vocabulary": 100_000, "max_length": 30},
    "ko": {},
}


@dataclass(frozen=True)
class TextConfig:
    """Lengths count the analyser's words, so that every kind of unit trains on the same pairs."""

    language: str = "en"
    units: str = "word"
    lowercase: bool = True
    max_vocabulary: int = 150_000
    min_count: int = 0  # 0 chooses 1, 2 or 3 by the units and the amount of text
    min_length: int = 1
    max_length: int = 50

    def __post_init__(self) -> None:
        for name, choices in (("language", LANGUAGES), ("units", UNITS)):
            if getattr(self, name) not in choices:
                raise UserError(f"text.{name} is {getattr(self, name)!r}; choose from {', '.join(choices)}")
        floors = {"max_vocabulary": 16, "min_count": 0, "min_length": 1, "max_length": self.min_length}
        for name, floor in floors.items():
            if getattr(self, name) < floor:
                raise UserError(f"text.{name} is {getattr(self, name)}; it must be at least {floor}")
