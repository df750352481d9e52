"""A dual encoder that says how well a reply fits its query."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.text.vocabulary import PAD


class Matcher(nn.Module):
    """Each side is the normalised sum of its words' vectors, and a pair's fit is the two sides' cosine.

    Both tables start as the same random one, so an untrained matcher measures the words that a pair shares.
    """

    def __init__(self, vocabulary_size: int, size: int) -> None:
        super().__init__()
        table = torch.empty(vocabulary_size, size).uniform_(-(3**0.5), 3**0.5)
        self.queries, self.replies = nn.Parameter(table), nn.Parameter(table.clone())

    def encode_queries(self, ids: Tensor) -> Tensor:
        """Unit vectors (B, size) for `ids` (B, T), in which `PAD` counts for nothing."""
        return _bag_of_words(self.queries, ids)

    def encode_replies(self, ids: Tensor) -> Tensor:
        """The same for replies."""
        return _bag_of_words(self.replies, ids)


def _bag_of_words(table: Tensor, ids: Tensor) -> Tensor:
    if not table.requires_grad:
        return F.normalize(F.embedding_bag(ids, table, mode="sum", padding_idx=PAD))
    words = ids != PAD
    if not table.is_cpu:
        # A GPU sums one id's gradients in turn, even the padding's. So that is spread out, at no weight.
        spread = ids.where(words, torch.arange(ids.numel(), device=ids.device).view_as(ids) % len(table))
        return F.normalize(
            F.embedding_bag(spread, table, mode="sum", per_sample_weights=words.to(table.dtype))
        )
    # On a CPU the gradient is sparse, with one row for each distinct word.
    used, places = ids[words].unique(return_inverse=True)
    starts = F.pad(words.sum(1).cumsum(0)[:-1], (1, 0))
    return F.normalize(F.embedding_bag(places, F.embedding(used, table, sparse=True), starts, mode="sum"))
