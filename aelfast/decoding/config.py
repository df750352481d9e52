"""How replies are chosen."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from aelfast.errors import UserError
from aelfast.schema import Checked, Range

Count = Annotated[int, Range(0, 1000)]
Positive = Annotated[int, Range(1, 1000)]
Weight = Annotated[float, Range(0, 10)]
Bonus = Annotated[float, Range(-100, 100)]
Temperature = Annotated[float, Range(0.001, 1000)]

# The settings of reranking alone.
RERANKING = ("best_of", "best_of_temperature", "guidance", "copy_weight", "matcher_weight", "echo_penalty")
# At their defaults, these do nothing.
_OPTIONAL = ("top_p", "noise_variance")


@dataclass(frozen=True)
class DecodeConfig(Checked):
    """Sampling if `sample` is set, else reranking if `best_of` is, else beam search.

    Lengths count the model's units, less the end word.
    """

    beam: Positive = 5
    # A reply is picked at random from this many: evenly or, if `weighted`, in proportion to exp(score).
    n_best: Positive = 1
    weighted: bool = False

    sample: bool = False
    temperature: Temperature = 1.0
    # Sample among this many likeliest words; 0 means all.
    top_k: Count = 0
    # Then among the fewest likeliest that hold this share of the probability.
    top_p: Annotated[float, Range(0.001, 1)] = 1.0
    # Of Xu et al.'s z: normal noise on the output layer's input, fresh at each step. The paper's is 0.1.
    noise_variance: Annotated[float, Range(0, 100)] = 0.0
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

    # Draw this many samples, and give the best by
    # matcher_weight * cosine + mean log-probability - echo_penalty * bigrams that were said before.
    best_of: Count = 0
    best_of_temperature: Temperature = 0.6
    matcher_weight: Annotated[float, Range(0, 1000)] = 14.0
    echo_penalty: Annotated[float, Range(0, 1000)] = 1.0
    # In those samples, a word's logit gains guidance * its cosine with the query and, if the query has the
    # word, copy_weight * -log(its frequency).
    guidance: Annotated[float, Range(0, 100)] = 14.0
    copy_weight: Annotated[float, Range(0, 2)] = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length > self.max_length:
            raise UserError(f"min_length ({self.min_length}) is above max_length ({self.max_length})")
        if self.best_of and self.mmi_weight:
            raise UserError("mmi_weight has no effect on reranking; set it or best_of to 0")

    @property
    def width(self) -> int:
        """The beam, widened to hold `n_best` replies."""
        return max(self.beam, self.n_best)

    @property
    def unseeded(self) -> "DecodeConfig":
        return replace(self, seed=0) if self.seed else self

    def mmi_weight_at(self, length: int) -> float:
        """The language model's weight for the word after `length` units."""
        return self.mmi_weight if length < self.mmi_words else 0.0

    def in_use(self) -> dict[str, Any]:
        """The settings less the optional ones that are off, so that a new option changes no stored digest."""
        idle = [name for name in _OPTIONAL if getattr(self, name) == getattr(DecodeConfig, name)]
        idle += () if self.best_of else RERANKING
        return {name: value for name, value in asdict(self).items() if name not in idle}
