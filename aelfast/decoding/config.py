"""How replies are chosen."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from aelfast.errors import UserError

_LIMITS = {
    "beam": (1, 1000),
    "n_best": (1, 1000),
    "temperature": (0.001, 1000),
    "top_k": (0, 1000),
    "min_length": (0, 1000),
    "max_length": (1, 1000),
    "no_repeat_ngram": (0, 1000),
    "mmi_words": (0, 1000),
    "mmi_weight": (0, 10),
    "length_penalty": (0, 10),
    "length_bonus": (-100, 100),
    "seed": (0, math.inf),
}


@dataclass(frozen=True)
class DecodeConfig:
    """Beam search, or sampling if `sample` is set. Lengths count the model's units, less the end word."""

    beam: int = 5
    # A reply is picked at random from this many: evenly or, if `weighted`, in proportion to exp(score).
    n_best: int = 1
    weighted: bool = False

    sample: bool = False
    temperature: float = 1.0
    # Sample among this many likeliest words; 0 means all.
    top_k: int = 0
    seed: int = 0

    min_length: int = 1
    max_length: int = 64
    # A reply of n units scores (sum of its words' scores + length_bonus * n) / (n + 1) ** length_penalty.
    length_penalty: float = 0.0
    length_bonus: float = 0.0
    # No run of this many units occurs twice in a reply; 0 allows any.
    no_repeat_ngram: int = 0

    # MMI-anti: each of the first `mmi_words` words scores log p - mmi_weight * log p_LM.
    mmi_weight: float = 0.0
    mmi_words: int = 5

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value, whole = getattr(self, name), isinstance(getattr(DecodeConfig, name), int)
            if not isinstance(value, Integral if whole else Real):
                raise UserError(f"decoding.{name} must be a {'whole ' * whole}number, not {value!r}")
            if not low <= getattr(self, name) <= high:
                raise UserError(f"decoding.{name} must be from {low} to {high}, not {value}")
        if self.min_length > self.max_length:
            raise UserError(
                f"decoding.min_length ({self.min_length}) is above decoding.max_length ({self.max_length})"
            )
