"""How replies are chosen."""

from dataclasses import dataclass
from typing import Annotated

from aelfast.errors import UserError
from aelfast.schema import Checked, Range

Count = Annotated[int, Range(0, 1000)]
Positive = Annotated[int, Range(1, 1000)]
Weight = Annotated[float, Range(0, 10)]
Bonus = Annotated[float, Range(-100, 100)]


@dataclass(frozen=True)
class DecodeConfig(Checked):
    """Beam search, or sampling if `sample` is set. Lengths count the model's units, less the end word."""

    beam: Positive = 5
    # A reply is picked at random from this many: evenly or, if `weighted`, in proportion to exp(score).
    n_best: Positive = 1
    weighted: bool = False

    sample: bool = False
    temperature: Annotated[float, Range(0.001, 1000)] = 1.0
    # Sample among this many likeliest words; 0 means all.
    top_k: Count = 0
    seed: Annotated[int, Range(0)] = 0

    min_length: Count = 1
    max_length: Positive = 64
    # A reply of n units scores (sum of its words' scores + length_bonus * n) / (n + 1) ** length_penalty.
    length_penalty: Weight = 0.0
    length_bonus: Bonus = 0.0
    # No run of this many units occurs twice in a reply; 0 allows any.
    no_repeat_ngram: Count = 0

    # MMI-anti: each of the first `mmi_words` words scores log p - mmi_weight * log p_LM.
    mmi_weight: Weight = 0.0
    mmi_words: Count = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length > self.max_length:
            raise UserError(f"min_length ({self.min_length}) is above max_length ({self.max_length})")
