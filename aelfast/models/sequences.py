"""Moving between padded and packed sequences, in one indexing op and without waiting for a GPU.

`Tokens` that have `places` keep their padding: packed, they are whole and unsorted, step after step.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.nn.rows import select_rows, spread_rows
from aelfast.text.batches import Tokens


def pack(padded: Tensor, lengths: Tensor) -> PackedSequence:
    """(B, T, ...) without its padding, by `lengths` (B,) on the CPU. The same lengths give the same order."""
    counts = lengths.numpy()
    order = np.argsort(-counts, kind="stable")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    orders = _on_device(padded, order, np.argsort(order))
    return pack_as(padded, PackedSequence(padded, torch.from_numpy(sizes), *orders))


def pack_for(padded: Tensor, tokens: Tokens) -> PackedSequence:
    """(B, T, ...), which has an entry for each of the ids of `tokens`."""
    if tokens.places is None:
        return pack(padded, tokens.on_host().lengths)
    return pack_as(padded, PackedSequence(padded, torch.full((padded.shape[1],), len(padded), device="cpu")))


def pack_as(padded: Tensor, other: PackedSequence) -> PackedSequence:
    """(B, T, ...) without its padding, for sequences as long as `other`'s."""
    if other.sorted_indices is None:
        return with_data(other, padded.transpose(0, 1).flatten(0, 1))
    return with_data(other, select_rows(padded.flatten(0, 1), _places(other, padded.shape[1])))


def pad(packed: PackedSequence, steps: int | None = None) -> Tensor:
    """(B, T, ...), with zeros for the padding that was dropped."""
    batch, steps = int(packed.batch_sizes[0]), steps or len(packed.batch_sizes)
    if packed.sorted_indices is None:
        return packed.data.unflatten(0, (steps, batch)).transpose(0, 1)
    return spread_rows(packed.data, _places(packed, steps), batch * steps).unflatten(0, (batch, steps))


def lengths_of(packed: PackedSequence) -> Tensor | None:
    """(B,), on the data's device, unless the padding was kept."""
    if packed.unsorted_indices is None:
        return None
    sizes = packed.batch_sizes.numpy()
    (lengths,) = _on_device(packed.data, (np.arange(sizes[0])[:, None] < sizes).sum(1))
    return lengths[packed.unsorted_indices]


def compact(rows: Tensor, tokens: Tokens) -> Tensor:
    """The packed `rows` of `tokens`, less most of any padding that they kept."""
    return rows if tokens.places is None else select_rows(rows, tokens.places)


def expand(rows: Tensor, tokens: Tokens) -> Tensor:
    """Undo `compact`, with zeros."""
    return rows if tokens.places is None else spread_rows(rows, tokens.places, tokens.ids.numel())


def read(gru: nn.RNNBase, words: PackedSequence, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A one-layer `gru`'s packed outputs, and its last states (directions, B, H) at `lengths` (B,)."""
    if words.sorted_indices is not None:
        outputs, last = gru(words)
        return outputs.data, last
    steps, batch = len(words.batch_sizes), len(lengths)
    places = torch.arange(steps * batch, device=lengths.device).view(steps, batch)
    ends = places[0].add(lengths - 1, alpha=batch)
    if not gru.bidirectional:
        outputs = gru(words.data.unflatten(0, places.shape))[0].flatten(0, 1)
        return outputs, select_rows(outputs, ends)[None]
    # The reverse direction reads a second copy, whose padding comes first.
    there, back = (places.add(lengths, alpha=shift).flatten() % places.numel() for shift in (batch, -batch))
    copies = [rows.unflatten(0, places.shape) for rows in (words.data, select_rows(words.data, there))]
    both, width = gru(torch.cat(copies, 1))[0], gru.hidden_size
    forward = both[:, :batch, :width].flatten(0, 1)
    reverse = select_rows(both[:, batch:, width:].flatten(0, 1), back)
    return torch.cat([forward, reverse], 1), torch.stack([select_rows(forward, ends), reverse[:batch]])


def _places(packed: PackedSequence, steps: int) -> Tensor:
    """Where each packed row lies among the B × `steps` padded ones."""
    sizes = packed.batch_sizes.numpy()
    step, row = _on_device(packed.data, *np.nonzero(np.arange(sizes[0]) < sizes[:, None]))
    return step.add(cast(Tensor, packed.sorted_indices)[row], alpha=steps)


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
