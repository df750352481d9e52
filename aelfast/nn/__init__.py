"""Drop-in modules."""

from aelfast.nn import functional
from aelfast.nn.attention import AttentionGRU, Memory
from aelfast.nn.decoder import AELDecoder, PackedDecoder, Rollout
from aelfast.nn.embedding import ApproximateEmbedding
from aelfast.nn.gru import GRU
from aelfast.nn.loss import LinearCrossEntropyLoss
from aelfast.nn.sampled_loss import SampledCrossEntropyLoss

__all__ = [
    "GRU",
    "AELDecoder",
    "ApproximateEmbedding",
    "AttentionGRU",
    "LinearCrossEntropyLoss",
    "Memory",
    "PackedDecoder",
    "Rollout",
    "SampledCrossEntropyLoss",
    "functional",
]
