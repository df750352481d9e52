"""How often the beam has lately used each bigram."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.models.sequences import within
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import GO
from aelfast.training.cluster import Cluster

SLOTS = 1 << 18  # Bigrams are hashed. A few thousand count at a time, so few share a slot.
MEMORY = 0.9  # What is left of a count after a step.


class Usage:
    """A step sees the counts of the steps before it only, so they are the same however its batch is cut."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.counts, self._pending = (torch.zeros(SLOTS, device=cluster.device) for _ in range(2))

    def of(self, replies: Tokens) -> Tensor:
        """(B, T): the count of the bigram that each word ends."""
        return self.counts[_slots(replies)]

    def add(self, replies: Tokens) -> None:
        used = within(replies.lengths, replies.ids.shape[1])
        self._pending.index_add_(0, _slots(replies).flatten(), used.flatten().float())

    def end_step(self) -> None:
        self.counts.mul_(MEMORY).add_(self.cluster.total(self._pending))
        self._pending.zero_()


def _slots(replies: Tokens) -> Tensor:
    before = F.pad(replies.ids[:, :-1], (1, 0), value=GO)
    return (before * 162_013 + replies.ids) % SLOTS  # An odd number near SLOTS over the golden ratio.
