"""One vector for a word, from its syllables (Kim et al. 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.models.config import ModelConfig
from aelfast.models.sequences import within


class SyllableCNN(nn.Module):
    """Convolutions over a word's syllables between two boundary marks, tanh, max-pooling, a highway layer."""

    def __init__(self, config: ModelConfig, syllable_count: int) -> None:
        super().__init__()
        self.begin, self.end = syllable_count, syllable_count + 1
        self.embedding = nn.Embedding(syllable_count + 2, config.syllable_size)
        self.convolutions = nn.ModuleList(
            nn.Linear(window * config.syllable_size, filters)
            for window, filters in enumerate(config.syllable_filters, 1)
        )
        size = sum(config.syllable_filters)
        self.transform, self.gate = nn.Linear(size, size), nn.Linear(size, size)
        # The highway starts nearly as the identity.
        nn.init.constant_(self.gate.bias, -2.0)
        same = size == config.embedding_size
        self.resize = nn.Identity() if same else nn.Linear(size, config.embedding_size)

    def forward(self, ids: Tensor) -> Tensor:
        """Vectors (N, D) for the words whose syllables are `ids` (N, S), padded with 0."""
        widest, lengths = len(self.convolutions), (ids != 0).sum(1)
        # End marks fill each row, so a word shorter than a window still has one, whatever the batch.
        marked = F.pad(ids.where(ids != 0, self.end), (0, widest), value=self.end)
        embedded = self.embedding(F.pad(marked, (1, 0), value=self.begin))
        pooled = []
        for window, convolution in enumerate(self.convolutions, 1):
            responses = convolution(embedded.unfold(1, window, 1).flatten(2))
            inside = within((lengths + 3 - window).clamp(min=1), responses.shape[1])
            pooled.append(responses.masked_fill(~inside[..., None], -torch.inf).amax(1))
        features = torch.cat(pooled, dim=1).tanh()
        gate = self.gate(features).sigmoid()
        return self.resize(gate * self.transform(features).relu() + (1 - gate) * features)
