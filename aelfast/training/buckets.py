"""Padding batches to a few shapes, each of which is worth a CUDA graph.

A batch's shape follows from that batch alone, so a resumed run rounds and draws as the first would have.
"""

import numpy as np
import torch
from torch import Tensor

from aelfast.text.batches import Batch, Spellings, Tokens
from aelfast.text.vocabulary import PAD


def bucketed(batch: Batch) -> Batch:
    """`batch`, which is on the CPU, with its `places`. Those of the replies are the rows of the loss."""
    return Batch(_side(batch.query, bits=1), _side(batch.reply, bits=4))


def bucketed_beside(generated: Tokens, real: Tokens) -> Tokens:
    """The same for `generated` replies. At least as wide as the bucketed `real` ones, they add few shapes."""
    return _side(generated, bits=1, fewest_steps=real.ids.shape[1])


def _side(tokens: Tokens, bits: int, fewest_steps: int = 0) -> Tokens:
    spellings, lengths = tokens.spellings, tokens.lengths.numpy()
    steps = max(_round_up(tokens.ids.shape[1] + (spellings is not None), 16, bits=2), fewest_steps)
    if spellings is not None:
        # The added words stand in the last column, which is padding in every row.
        words, longest = spellings.syllables.shape
        words, longest = _round_up(words, 4 * len(lengths)), _round_up(longest, 16)
        spellings = Spellings(
            _grown(spellings.rows, (words,), 0),
            _grown(spellings.columns, (words,), steps - 1),
            _grown(spellings.syllables, (words, longest), PAD),
        )
    real_first = np.argsort(np.arange(steps)[:, None] >= lengths, axis=None, kind="stable")
    places = torch.from_numpy(real_first[: _round_up(int(lengths.sum()), 128, bits)])
    return Tokens(_grown(tokens.ids, (len(lengths), steps), PAD), tokens.lengths, spellings, places=places)


def _round_up(count: int, unit: int, bits: int = 1) -> int:
    """To a multiple of `unit`, and of a power of two that leaves `count` at most `bits` binary digits."""
    unit = max(unit, 1 << max(count.bit_length() - bits, 0))
    return max(-(-count // unit), 1) * unit


def _grown(tensor: Tensor, shape: tuple[int, ...], fill: int) -> Tensor:
    grown = np.full(shape, fill, np.int64)
    grown[tuple(map(slice, tensor.shape))] = tensor.numpy()
    return torch.from_numpy(grown)
