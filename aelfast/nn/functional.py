"""A GRUCell's weights run over whole sequences, so that one cell serves training, rollouts and decoding."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.nn import layers
from aelfast.ops import _checks
from aelfast.ops.linear import linear
from aelfast.ops.scan import scan

__all__ = ["gru"]


def cell_parameters(
    owner: nn.Module, input_size: int, state: Tensor, suffix: str = ""
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Checked weight_ih, weight_hh, bias_ih and bias_hh, in the dtype of `state`; zeros for absent biases."""
    gates = 3 * state.shape[-1]

    def checked(name: str, *shape: int) -> Tensor:
        tensor = getattr(owner, name + suffix, None)
        return (
            state.new_zeros(shape)
            if tensor is None
            else _checks.operand(name + suffix, tensor, shape, "state", state)
        )

    return (
        checked("weight_ih", gates, input_size),
        checked("weight_hh", gates, state.shape[-1]),
        checked("bias_ih", gates),
        checked("bias_hh", gates),
    )


def gru_layer(
    owner: nn.Module,
    suffix: str,
    data: Tensor,
    sizes: Tensor | int,
    state: Tensor,
    reverse: bool = False,
    spread: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Outputs (N, H) and last states (B, H) of one direction of one layer, on checked rows `data` (N, I).

    With `spread`, `data` holds each distinct input once, and `spread` gives the N rows their gates.
    """
    weight_ih, weight_hh, bias_ih, bias_hh = cell_parameters(owner, data.shape[1], state, suffix)
    gates = linear(data, weight_ih, bias_ih)
    return scan(spread(gates) if spread else gates, sizes, state, weight_hh, bias_hh, reverse=reverse)[:2]


def gru(packed: PackedSequence, state: Tensor, cell: nn.GRUCell) -> tuple[PackedSequence, Tensor]:
    """Teacher-force `cell` from `state` (B, H). Returns every step's state, and the last ones (B, H)."""
    data = _checks.leading("packed", packed.data)
    _checks.expect("packed", data, (None, cell.input_size), "state", state)
    state = _checks.operand("state", state, (int(packed.batch_sizes[0]), cell.hidden_size), "packed", data)
    if packed.sorted_indices is not None:
        state = state.index_select(0, packed.sorted_indices)
    if layers.fusable(cell, nn.GRUCell):
        outputs, last = gru_layer(cell, "", data, packed.batch_sizes, state)
    else:
        states, last = [], state
        for inputs in data.split(packed.batch_sizes.tolist()):
            states.append(cell(inputs, last[: len(inputs)]).to(data.dtype))
            last = torch.cat([states[-1], last[len(inputs) :]])
        outputs = torch.cat(states)
    if packed.unsorted_indices is not None:
        last = last.index_select(0, packed.unsorted_indices)
    return with_data(packed, outputs), last


def with_data(packed: PackedSequence, data: Tensor) -> PackedSequence:
    """`packed._replace(data=data)`, of which torch.compile makes an empty tuple."""
    return PackedSequence(data, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)
