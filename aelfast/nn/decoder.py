"""A GRU decoder that feeds on its own approximate embeddings."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aelfast import kernels
from aelfast.kernels import packing
from aelfast.kernels.interface import Cell, Tables
from aelfast.nn.embedding import check_tables, training_noise
from aelfast.nn.functional import cell_parameters
from aelfast.ops import _checks
from aelfast.ops.approximate_embedding import checked_tables
from aelfast.ops.rollout import rollout


class Rollout(NamedTuple):
    embeddings: Tensor  # (B, steps, D), zero past a row's length
    words: Tensor  # (B, steps): each step's likeliest word, zero past a row's length
    lengths: Tensor  # (B,): the steps that each row ran, its end word's included


class _Decoder(nn.Module, ABC):
    """A rollout, wherever its tables are kept."""

    def __init__(
        self,
        cell: nn.GRUCell,
        noise_std: float,
        temperature: float,
        straight_through: bool,
        end_id: int | None,
    ) -> None:
        super().__init__()
        self.cell, self.noise_std, self.temperature = cell, noise_std, temperature
        self.straight_through, self.end_id = straight_through, end_id

    @abstractmethod
    def _tables(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """weight (V, H), embedding (V, D) and bias (V,)."""

    def _run(
        self, first_input: Tensor, state: Tensor, cell: Cell, tables: Tables, noise: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return rollout(
            first_input,
            state,
            cell,
            tables,
            noise,
            lengths,
            self.straight_through,
            -1 if self.end_id is None else self.end_id,
        )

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
        state, tables = checked_tables(state, *self._tables(), self.temperature, "state")
        (batch, hidden), width = state.shape, tables.embedding.shape[1]
        first_input = _checks.operand("first_input", first_input, (batch, width), "state", state)
        cell = Cell(*cell_parameters(self.cell, width, state))
        if steps < 0:
            raise _checks.ArgumentError(f"steps must not be negative, not {steps}")
        if lengths is None:
            lengths = torch.full((batch,), steps, device=state.device)
        lengths = _checks.lengths_of("lengths", lengths, "state", state).clamp(0, steps)

        shape = max(steps, 1), batch, hidden
        noise = training_noise(self, shape, state)
        if noise is None:
            noise = state.new_zeros(shape)
        outputs, words, lengths = self._run(first_input, state, cell, tables, noise, lengths)
        # Copies, since the backward pass reads all three and the caller may write to them.
        outputs, words = (
            part[:steps].transpose(0, 1).clone(memory_format=torch.contiguous_format)
            for part in (outputs, words)
        )
        return Rollout(outputs, words, lengths.clone())

    def extra_repr(self) -> str:
        names = "noise_std", "temperature", "straight_through", "end_id"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class AELDecoder(_Decoder):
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
        check_tables(projection, embedding, noise_std)
        if not isinstance(cell, nn.GRUCell):
            raise _checks.ArgumentError(f"cell must be an nn.GRUCell, not {type(cell).__name__}")
        if (cell.input_size, cell.hidden_size) != (embedding.embedding_dim, projection.in_features):
            raise _checks.ArgumentError(
                f"cell maps {cell.input_size} to {cell.hidden_size}, but embedding gives "
                f"{embedding.embedding_dim} and projection takes {projection.in_features}"
            )
        if end_id is not None and not 0 <= end_id < embedding.num_embeddings:
            raise _checks.ArgumentError(f"end_id={end_id} is not one of the {embedding.num_embeddings} words")
        super().__init__(cell, noise_std, temperature, straight_through, end_id)
        self.projection, self.embedding = projection, embedding

    def packed(self) -> "PackedDecoder":
        """A faster decoder with the same cell and settings, on a snapshot of the frozen tables.

        Called under autocast, it takes the snapshot in the autocast dtype.
        """
        return PackedDecoder(self)

    def _tables(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.projection.weight, self.embedding.weight, self.projection.bias


class PackedDecoder(_Decoder):
    """What `AELDecoder.packed` gives. Only the cell is in its state_dict.

    In bfloat16 on a CPU, words are sorted by their bias and the rollout does less work on the light ones.
    """

    weight: Tensor
    embedding: Tensor
    bias: Tensor | None
    order: Tensor | None

    def __init__(self, source: AELDecoder) -> None:
        super().__init__(
            source.cell, source.noise_std, source.temperature, source.straight_through, source.end_id
        )
        self.training = source.training
        weight, embedding, bias = source._tables()
        if any(table is not None and table.requires_grad for table in (weight, embedding, bias)):
            raise _checks.ArgumentError(
                "packed tables get no gradients: call requires_grad_(False) on projection and embedding"
            )
        weight, embedding = _checks.autocast(weight), _checks.autocast(embedding)
        self.widths = weight.shape[1], embedding.shape[1]
        buffers: dict[str, Tensor | None] = {"order": None}
        bfloat16 = weight.dtype == embedding.dtype and kernels.takes_digest(weight.device, weight.dtype)
        if bfloat16 and len(weight) >= packing.FEWEST_WORDS:
            order = packing.by_prior(bias, len(weight))
            weight, embedding, bias = weight[order], embedding[order], None if bias is None else bias[order]
            self.places = order.argsort().tolist()  # A list, so that torch.compile can look an id up.
            buffers = {"order": order, **packing.digest(weight, embedding)._asdict()}
        buffers |= {"weight": packing.padded(weight), "embedding": packing.padded(embedding)}
        for name, buffer in (buffers | {"bias": None if bias is None else bias.clone()}).items():
            self.register_buffer(name, buffer, persistent=False)

    def _tables(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.weight[:, : self.widths[0]], self.embedding[:, : self.widths[1]], self.bias

    def _run(
        self, first_input: Tensor, state: Tensor, cell: Cell, tables: Tables, noise: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.order is None:
            return super()._run(first_input, state, cell, tables, noise, lengths)
        # The module may have been moved or cast since it was packed.
        digest = [getattr(self, name) for name in packing.Digest._fields]
        usable = (
            kernels.takes_digest(state.device, state.dtype)
            and tables.weight.dtype == state.dtype == digest[2].dtype
        )
        end = -1 if self.end_id is None else self.places[self.end_id]
        outputs, places, lengths = rollout(
            first_input,
            state,
            cell,
            tables,
            noise,
            lengths,
            self.straight_through,
            end,
            digest if usable else (),
        )
        running = torch.arange(places.shape[0], device=places.device)[:, None] < lengths
        return outputs, self.order[places] * running, lengths
