"""A GRU decoder that feeds on its own approximate embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from aelfast.kernels.interface import Cell
from aelfast.nn.embedding import SharedTables
from aelfast.nn.functional import cell_parameters
from aelfast.ops import _checks
from aelfast.ops.approximate_embedding import checked_tables
from aelfast.ops.rollout import rollout


class Rollout(NamedTuple):
    embeddings: Tensor  # (B, steps, D), zero past a row's length
    words: Tensor  # (B, steps): each step's likeliest word, zero past a row's length
    lengths: Tensor  # (B,): the steps that each row ran, its end word's included


class AELDecoder(SharedTables):
    """Each step is `state = cell(input, state)`, then `input = AEL(state + noise)`, which is also its output.

    With `straight_through`, the forward pass takes the likeliest word's embedding and the backward pass the
    soft one's gradient. A row stops after the step whose likeliest word is `end_id`.
    """

    def __init__(
        self,
        cell: nn.GRUCell,
        projection: nn.Linear,
        embedding: nn.Embedding,
        noise_std: float = 0.0,
        *,
        temperature: float = 1.0,
        straight_through: bool = False,
        end_id: int | None = None,
    ) -> None:
        super().__init__(projection, embedding, noise_std, temperature)
        if not isinstance(cell, nn.GRUCell):
            raise _checks.ArgumentError(f"cell must be an nn.GRUCell, not {type(cell).__name__}")
        if (cell.input_size, cell.hidden_size) != (embedding.embedding_dim, projection.in_features):
            raise _checks.ArgumentError(
                f"cell maps {cell.input_size} to {cell.hidden_size}, but embedding gives "
                f"{embedding.embedding_dim} and projection takes {projection.in_features}"
            )
        if end_id is not None and not 0 <= end_id < embedding.num_embeddings:
            raise _checks.ArgumentError(f"end_id={end_id} is not one of the {embedding.num_embeddings} words")
        self.cell, self.straight_through, self.end_id = cell, straight_through, end_id

    def forward(
        self, first_input: Tensor, state: Tensor, steps: int, lengths: Tensor | None = None
    ) -> Tensor:
        """(B, steps, D) from first_input (B, D) and state (B, H); zero past a row's length or end word."""
        return self.rollout(first_input, state, steps, lengths).embeddings

    def rollout(
        self, first_input: Tensor, state: Tensor, steps: int, lengths: Tensor | None = None
    ) -> Rollout:
        """As `forward`, with the likeliest words and the number of steps that each row ran."""
        _checks.expect("state", state, (None, self.cell.hidden_size), "first_input", first_input)
        weight, bias = self.projection.weight, self.projection.bias
        state, tables = checked_tables(state, weight, self.embedding.weight, bias, self.temperature, "state")
        (batch, hidden), width = state.shape, tables.embedding.shape[1]
        first_input = _checks.operand("first_input", first_input, (batch, width), "state", state)
        cell = Cell(*cell_parameters(self.cell, width, state))
        if steps < 0:
            raise _checks.ArgumentError(f"steps must not be negative, not {steps}")
        if lengths is None:
            lengths = torch.full((batch,), steps, device=state.device)
        lengths = _checks.lengths_of("lengths", lengths, "state", state).clamp(0, steps)

        shape = max(steps, 1), batch, hidden
        noise = self.noise(shape, state)
        if noise is None:
            noise = state.new_zeros(shape)
        end_id = -1 if self.end_id is None else self.end_id
        outputs, words, lengths = rollout(
            first_input, state, cell, tables, noise, lengths, self.straight_through, end_id
        )
        # Copies, since the backward pass reads all three and the caller may write to them.
        outputs, words = (
            part[:steps].transpose(0, 1).clone(memory_format=torch.contiguous_format)
            for part in (outputs, words)
        )
        return Rollout(outputs, words, lengths.clone())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, straight_through={self.straight_through}, end_id={self.end_id}"
