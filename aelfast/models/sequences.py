"""Moving between padded and packed sequences, in one indexing op and without waiting for a GPU."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from aelfast.nn.rows import select_rows, spread_rows


def pack(padded: Tensor, lengths: Tensor) -> PackedSequence:
    """(B, T, ...) without its padding, by `lengths` (B,) on the CPU. The same lengths give the same order."""
    counts = lengths.numpy()
    order = np.argsort(-counts, kind="stable")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    orders = _on_device(padded, order, np.argsort(order))
    return pack_as(padded, PackedSequence(padded, torch.from_numpy(sizes), *orders))


def pack_as(padded: Tensor, other: PackedSequence) -> PackedSequence:
    """(B, T, ...) without its padding, for sequences as long as `other`'s."""
    return with_data(other, select_rows(padded.flatten(0, 1), _places(other, padded.shape[1])))


def pad(packed: PackedSequence, steps: int | None = None) -> Tensor:
    """(B, T, ...), zero past each row's length."""
    batch, steps = int(packed.batch_sizes[0]), steps or len(packed.batch_sizes)
    return spread_rows(packed.data, _places(packed, steps), batch * steps).unflatten(0, (batch, steps))


def lengths_of(packed: PackedSequence) -> Tensor:
    """(B,), on the data's device."""
    sizes = packed.batch_sizes.numpy()
    (lengths,) = _on_device(packed.data, (np.arange(sizes[0])[:, None] < sizes).sum(1))
    return lengths if packed.unsorted_indices is None else lengths[packed.unsorted_indices]


def _places(packed: PackedSequence, steps: int) -> Tensor:
    """Where each packed row lies among the B × `steps` padded ones."""
    sizes = packed.batch_sizes.numpy()
    step, row = _on_device(packed.data, *np.nonzero(np.arange(sizes[0]) < sizes[:, None]))
    return step.add(row if packed.sorted_indices is None else packed.sorted_indices[row], alpha=steps)


def _on_device(like: Tensor, *arrays: np.ndarray) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.stack(arrays)).to(like.device, non_blocking=like.is_cuda).unbind()


def with_data(packed: PackedSequence, data: Tensor) -> PackedSequence:
    """The same sequences, holding `data` (N, ...)."""
    return PackedSequence(data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)


def within(lengths: Tensor, steps: int) -> Tensor:
    """(B, steps), true before each row's length."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def places_of(mask: Tensor) -> tuple[Tensor, ...]:
    """The rows and columns at which `mask` (B, T) is true. A GPU gets them all: finding them is a wait."""
    if mask.is_cpu:
        return mask.nonzero(as_tuple=True)
    places = torch.arange(mask.numel(), device=mask.device)
    return places // mask.shape[1], places % mask.shape[1]
