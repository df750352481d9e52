"""A GRU decoder with Bahdanau attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.kernels import exporting
from aelfast.kernels.interface import Attention
from aelfast.nn import layers
from aelfast.nn.functional import cell_parameters
from aelfast.nn.rows import select_rows, spread_rows
from aelfast.ops import _checks
from aelfast.ops.linear import linear
from aelfast.ops.scan import scan


class Memory(NamedTuple):
    """What `AttentionGRU.prepare` makes of an encoder's outputs. Select rows of all fields alike."""

    encoded: Tensor  # (B, S, M)
    keys: Tensor  # (B, S, A)
    values: Tensor  # (B, S, 3H): each position's share of the gates, which keeps that matmul out of the loop
    lengths: Tensor  # (B,)


class AttentionGRU(nn.Module):
    """Each step attends with the state before it, then runs the cell on its input and the context:

    weights = softmax(score(tanh(query(state) + key(encoded)))); context = weights @ encoded
    state = cell(cat(input, context), state)
    """

    def __init__(self, input_size: int, hidden_size: int, memory_size: int, attention_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.cell = nn.GRUCell(input_size + memory_size, hidden_size)
        self.query = nn.Linear(hidden_size, attention_size, bias=False)
        self.key = nn.Linear(memory_size, attention_size)
        self.score = nn.Linear(attention_size, 1, bias=False)

    def prepare(self, encoded: Tensor, lengths: Tensor) -> Memory:
        """From an encoder's outputs (B, S, M) and their lengths (B,), which count as at least 1."""
        encoded = _checks.leading("encoded", encoded)
        _checks.expect("encoded", encoded, (None, None, self.key.in_features), "key.weight", self.key.weight)
        if encoded.shape[1] == 0:
            raise _checks.ArgumentError("encoded has no position to attend to")
        lengths = _checks.lengths_of("lengths", lengths, "encoded", encoded).clamp(1, encoded.shape[1])
        used = _within(lengths, encoded.shape[1])
        encoded = torch.where(used[..., None], encoded, 0.0)
        if not self._fusable():
            values = encoded.new_zeros(*used.shape, 3 * self.cell.hidden_size)
            return Memory(encoded, self.key(encoded), values, lengths)
        weight = torch.cat([self.key.weight, self.cell.weight_ih[:, self.input_size :]])
        weight = _checks.operand("key.weight", weight, (None, None), "encoded", encoded)
        bias = F.pad(self.key.bias, (0, 3 * self.cell.hidden_size)).to(encoded.dtype)
        rows = used.flatten().nonzero()[:, 0] if _can_pack(encoded) else None
        both = _spread(linear(_gather(encoded, rows), weight, bias), rows, *used.shape)
        keys, values = both.split([self.key.out_features, 3 * self.cell.hidden_size], 2)
        return Memory(encoded, keys.contiguous(), values.contiguous(), lengths)

    def forward(
        self, inputs: Tensor, state: Tensor, memory: Memory, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (B, T, H) and contexts (B, T, M), zero past `lengths`, from inputs (B, T, I)."""
        inputs = _checks.leading("inputs", inputs)
        _checks.expect("inputs", inputs, (None, None, self.input_size), "state", state)
        batch, steps, _ = inputs.shape
        if steps == 0:
            raise _checks.ArgumentError("inputs must have at least one step")
        state = _checks.operand("state", state, (batch, self.cell.hidden_size), "inputs", inputs)
        memory = self._checked(memory, inputs, batch)

        order, rows = torch.arange(batch, device=state.device), None
        # ONNX gets the steps unrolled, and torch's older exporter traces a size as a tensor.
        sizes: Tensor | int = int(steps) if exporting.to_onnx() else steps
        if lengths is not None:
            lengths = _checks.lengths_of("lengths", lengths, "inputs", inputs)
            inputs = torch.where(_within(lengths, steps)[..., None], inputs, 0.0)
            if batch and _can_pack(inputs):
                longest, order = lengths.clamp(1, steps).sort(descending=True, stable=True)
                running = _within(longest, int(longest[0])).T
                step, sequence = running.nonzero().unbind(1)
                rows, sizes, state = step * batch + order[sequence], running.sum(1), select_rows(state, order)

        outputs, _, weights = self._scan(_gather(inputs.transpose(0, 1), rows), sizes, state, memory, order)
        states, weights = (_spread(part, rows, steps, batch).transpose(0, 1) for part in (outputs, weights))
        if lengths is not None and (rows is None or lengths.min() < 1):  # Else only zeros lie past them.
            states, weights = (
                torch.where(_within(lengths, steps)[..., None], part, 0.0) for part in (states, weights)
            )
        return states, weights @ memory.encoded

    @torch.no_grad()
    def step(self, inputs: Tensor, state: Tensor, memory: Memory, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A decoding step, without gradients: states (R, H) and contexts (R, M) from inputs (R, I).

        Row r attends to row `rows[r]` of `memory`, so that a query's hypotheses need no copies of it.
        """
        inputs = _checks.leading("inputs", inputs)
        _checks.expect("inputs", inputs, (None, self.input_size), "state", state)
        state = _checks.operand("state", state, (inputs.shape[0], self.cell.hidden_size), "inputs", inputs)
        memory = self._checked(memory, inputs, None)
        count, positions, _ = memory.encoded.shape
        # Selecting also checks the rows' range, which the kernels do not.
        places = torch.arange(count * positions, device=state.device).view(count, positions)
        places = places.index_select(0, _checks.lengths_of("rows", rows, "inputs", inputs))
        outputs, _, weights = self._scan(inputs, 1, state, memory, places[:, 0] // positions)
        encoded = memory.encoded.flatten(0, 1)
        return outputs, F.embedding_bag(places, encoded, mode="sum", per_sample_weights=weights)

    def _scan(
        self, inputs: Tensor, sizes: Tensor | int, state: Tensor, memory: Memory, order: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """States (N, H), last states (B, H) and attention weights (N, S) of packed `inputs` (N, I)."""
        if not self._fusable():
            return self._call_layers(inputs, sizes, state, memory, order)
        weight_ih, weight_hh, bias_ih, bias_hh = cell_parameters(self.cell, self.cell.input_size, state)
        weight = torch.cat([weight_hh, self.query.weight.to(state.dtype)])
        bias = F.pad(bias_hh, (0, self.query.out_features))
        projected = linear(inputs, weight_ih[:, : self.input_size], bias_ih)
        attention = Attention(
            memory.keys, memory.values, self.score.weight[0].to(state.dtype), memory.lengths, order
        )
        return scan(projected, sizes, state, weight, bias, attention=attention)

    def _fusable(self) -> bool:
        linear_layers = self.query, self.key, self.score
        return layers.fusable(self.cell, nn.GRUCell) and all(
            layers.fusable(layer, nn.Linear) for layer in linear_layers
        )

    def _call_layers(
        self, inputs: Tensor, sizes: Tensor | int, state: Tensor, memory: Memory, order: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`_scan`, by the formula of the class."""
        states, weights = [], []
        for step in inputs.split(sizes.tolist() if isinstance(sizes, Tensor) else [state.shape[0]] * sizes):
            rows, previous = order[: step.shape[0]], state[: step.shape[0]]
            energy = self.score((memory.keys[rows] + self.query(previous)[:, None]).tanh())[..., 0]
            used = _within(memory.lengths[rows].clamp(min=1), energy.shape[1])
            weights.append(energy.masked_fill(~used, -torch.inf).softmax(1).to(state.dtype))
            context = (weights[-1][:, None] @ memory.encoded[rows])[:, 0]
            states.append(self.cell(torch.cat([step, context], 1), previous).to(state.dtype))
            state = torch.cat([states[-1], state[step.shape[0] :]])
        return torch.cat(states), state, torch.cat(weights)

    def _checked(self, memory: Memory, inputs: Tensor, batch: int | None) -> Memory:
        encoded = _checks.operand("memory.encoded", memory.encoded, (batch, None, None), "inputs", inputs)
        if encoded.shape[1] == 0:
            raise _checks.ArgumentError("memory has no position to attend to")
        shape = encoded.shape[:2]
        return Memory(
            encoded,
            _checks.operand("memory.keys", memory.keys, (*shape, self.query.out_features), "inputs", inputs),
            _checks.operand(
                "memory.values", memory.values, (*shape, 3 * self.cell.hidden_size), "inputs", inputs
            ),
            _checks.lengths_of("memory.lengths", memory.lengths, "memory.encoded", encoded),
        )


def _within(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def _can_pack(tensor: Tensor) -> bool:
    """Dropping the padding makes shapes depend on data, which costs a host sync or spoils a traced graph."""
    return tensor.device.type == "cpu" and not (torch.compiler.is_compiling() or exporting.to_onnx())


def _gather(padded: Tensor, rows: Tensor | None) -> Tensor:
    """The given rows, or all, of a tensor whose first two dimensions are taken as one."""
    return padded.flatten(0, 1) if rows is None else select_rows(padded.flatten(0, 1), rows)


def _spread(packed: Tensor, rows: Tensor | None, outer: int, inner: int) -> Tensor:
    """Undo `_gather`, with zeros for the rows that it dropped."""
    if rows is not None:
        packed = spread_rows(packed, rows, outer * inner)
    return packed.unflatten(0, (outer, inner))
