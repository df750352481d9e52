"""Moving between padded and packed sequences."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def pack(padded: Tensor, lengths: Tensor) -> PackedSequence:
    """(B, T, ...) without its padding. Sequences of the same lengths are packed in the same order."""
    return pack_padded_sequence(padded, lengths.cpu(), batch_first=True, enforce_sorted=False)


def pad(packed: PackedSequence, steps: int | None = None) -> Tensor:
    """(B, T, ...), zero past each row's length."""
    return pad_packed_sequence(packed, batch_first=True, total_length=steps)[0]


def with_data(packed: PackedSequence, data: Tensor) -> PackedSequence:
    """The same sequences, holding `data` (N, ...)."""
    return PackedSequence(data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)


def within(lengths: Tensor, steps: int) -> Tensor:
    """(B, steps), true before each row's length."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
