"""One vector for a word, from its syllables (Kim et al. 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.errors import UserError
from aelfast.models.config import ModelConfig
from aelfast.models.linear import Linear
from aelfast.models.sequences import within

# What a boundary mark adds to the filters that it anchors: several times any syllable's share.
_ANCHOR = 4.0


class SyllableCNN(nn.Module):
    """Convolutions over a word's syllables between two boundary marks, tanh, max-pooling, a highway layer.

    A mark is a position with no syllable, and a 1 in a channel of its own.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = config.syllable_size
        if self.size > config.embedding_size:
            raise UserError(f"model.syllable_size ({self.size}) is above model.embedding_size")
        self.convolutions = nn.ModuleList(
            Linear(window * (self.size + 2), filters)
            for window, filters in enumerate(config.syllable_filters, 1)
        )
        width = sum(config.syllable_filters)
        self.transform, self.gate = Linear(width, width), Linear(width, width)
        same = width == config.embedding_size
        self.resize = nn.Identity() if same else Linear(width, config.embedding_size)

    def forward(self, syllables: Tensor, lengths: Tensor) -> Tensor:
        """Vectors (N, D) for the words whose embedded `syllables` (N, L, S) end at `lengths` (N,)."""
        inner = syllables * within(lengths, syllables.shape[1])[..., None]
        padded = F.pad(inner, (0, 0, 1, len(self.convolutions)))
        places = torch.stack([torch.zeros_like(lengths), lengths + 1], dim=1)
        marks = torch.arange(padded.shape[1], device=lengths.device)[:, None] == places[:, None]
        marked = torch.cat([padded, marks], dim=2)
        pooled = []
        for window, convolution in enumerate(self.convolutions, 1):
            responses = convolution(marked.unfold(1, window, 1).flatten(2))
            # A word that is shorter than a window still has one response.
            inside = within((lengths + 3 - window).clamp(min=1), responses.shape[1])
            pooled.append(responses.masked_fill(~inside[..., None], -torch.inf).amax(1))
        features = torch.cat(pooled, dim=1).tanh()
        gate = self.gate(features).sigmoid()
        return self.resize(gate * self.transform(features).relu() + (1 - gate) * features)

    @torch.no_grad()
    def start_as_speller(self) -> None:
        """Set the filters so that a word's vector lists its first and last syllables, in order.

        Random filters lose that order in the pooling, and take far longer to find it. Here half of each
        wider window's filters peak at the begin mark and half at the end mark. Feature i passes on
        coordinate i mod S of the syllable at the window's other end.
        """
        feature = len(self.convolutions[0].get_parameter("bias"))
        for window, convolution in enumerate(self.convolutions[1:], 2):
            convolution.get_parameter("bias").fill_(-_ANCHOR)
            filters = convolution.get_parameter("weight").zero_().unflatten(1, (self.size + 2, window))
            for index, taps in enumerate(filters):
                mark, here, there = (-2, 0, -1) if index < len(filters) / 2 else (-1, -1, 0)
                taps[mark, here], taps[feature % self.size, there] = _ANCHOR, 0.8
                feature += 1
        self.gate.bias.fill_(-2.0)
        if isinstance(self.resize, nn.Linear):
            nn.init.eye_(self.resize.weight)
