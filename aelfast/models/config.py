"""The sizes of a run's networks."""

from dataclasses import dataclass
from typing import Literal

from aelfast.errors import UserError


@dataclass(frozen=True)
class ModelConfig:
    """Which networks a run has, and their sizes. The defaults are Xu et al.'s for English."""

    architecture: Literal["gru", "attention"] = "gru"
    embedding_size: int = 300
    hidden_size: int = 200
    dropout: float = 0.0
    # A word2vec or GloVe file for the embeddings to start from.
    vectors: str = ""

    # The syllable CNN of mixed units. The n-th count of filters is for windows of n syllables.
    syllable_size: int = 10
    syllable_filters: tuple[int, ...] = (10, 20, 20)

    discriminator: bool = False
    windows: tuple[int, ...] = (1, 2)
    filters: int = 128
    head_size: int = 128
    # The discriminator sees every sequence cut or zero-padded to this length.
    discriminator_length: int = 64

    # MMI's model of replies, and Adver-REGS's estimate of the reward.
    language_model: bool = False
    baseline: bool = False

    def __post_init__(self) -> None:
        if self.architecture not in ("gru", "attention"):
            raise UserError(f"model.architecture must be gru or attention, not {self.architecture!r}")
        for name in ("embedding_size", "hidden_size", "syllable_size", "filters", "head_size"):
            if getattr(self, name) < 1:
                raise UserError(f"model.{name} must be at least 1, not {getattr(self, name)}")
        for name in ("windows", "syllable_filters"):
            if min(getattr(self, name), default=0) < 1:
                raise UserError(f"model.{name} must list positive numbers, not {list(getattr(self, name))}")
        if not 0 <= self.dropout < 1:
            raise UserError(f"model.dropout must be at least 0 and under 1, not {self.dropout}")
        if self.discriminator_length < max(self.windows):
            raise UserError(
                f"model.discriminator_length ({self.discriminator_length}) is shorter than "
                f"the widest of model.windows ({max(self.windows)})"
            )
