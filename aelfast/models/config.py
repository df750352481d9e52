"""The sizes of a run's networks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from aelfast.errors import UserError
from aelfast.schema import Checked, Range

# No tensor of such sides has more bytes than 64 bits can count.
Size = Annotated[int, Range(1, 10**6)]
Sizes = Annotated[tuple[Size, ...], Range(1, 100)]


@dataclass(frozen=True)
class ModelConfig(Checked):
    """Which networks a run has, and their sizes. The defaults are Xu et al.'s for English."""

    architecture: Literal["gru", "attention"] = "gru"
    embedding_size: Size = 300
    hidden_size: Size = 200
    dropout: Annotated[float, Range(0, 0.999)] = 0.0
    # A word2vec or GloVe file for the embeddings to start from.
    vectors: str = ""

    # The syllable CNN of mixed units. The n-th count of filters is for windows of n syllables.
    syllable_size: Size = 10
    syllable_filters: Sizes = (10, 20, 20)

    discriminator: bool = False
    windows: Sizes = (1, 2)
    filters: Size = 128
    head_size: Size = 128
    # The discriminator sees every sequence cut or zero-padded to this length.
    discriminator_length: Size = 64

    matcher: bool = False
    matcher_size: Size = 256

    # MMI's model of replies, and Adver-REGS's estimate of the reward.
    language_model: bool = False
    baseline: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.discriminator_length < max(self.windows):
            raise UserError(
                f"discriminator_length ({self.discriminator_length}) is shorter than "
                f"the widest of windows ({max(self.windows)})"
            )
