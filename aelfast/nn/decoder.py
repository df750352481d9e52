"""A GRU decoder that feeds on its own approximate embeddings."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aelfast.kernels import reference
from aelfast.kernels.interface import Cell, Options, Tables, wide
from aelfast.nn import layers
from aelfast.nn.embedding import SETTINGS, check_tables, expected_embedding, module_options, training_noise
from aelfast.nn.functional import cell_parameters
from aelfast.nn.packed_tables import PackedTables
from aelfast.ops import _checks
from aelfast.ops.approximate_embedding import checked_tables, soft_embed
from aelfast.ops.rollout import plain_rollout, rollout

_SETTINGS = *SETTINGS, "end_id"


class Rollout(NamedTuple):
    embeddings: Tensor  # (B, steps, D), zero past a row's length
    words: Tensor  # (B, steps): each step's likeliest word, zero past a row's length
    lengths: Tensor  # (B,): the steps that each row ran, its end word's included


class _Decoder(nn.Module, ABC):
    """A rollout, wherever its tables are kept."""

    cell: nn.GRUCell
    noise_std: float
    temperature: float
    softcap: float | None
    gumbel: bool
    straight_through: bool
    end_id: int | None

    @abstractmethod
    def _tables(self, device: torch.device) -> tuple[Tensor | nn.Linear, Tensor, Tensor | None]:
        """weight (V, H), embedding (V, D) and bias (V,). A projection that must be called stands first."""

    def _pack(self, state: Tensor) -> list[Tensor]:
        """The back end's pack of the tables, if it serves a rollout from `state`."""
        return []

    def _place(self, word: int) -> int:
        """The row of the tables that holds `word`."""
        return word

    def _words(self, places: Tensor, lengths: Tensor) -> Tensor:
        """The words in rows `places` (T, B) of the tables, and zero past `lengths` (B,)."""
        return places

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
        weight, embedding, bias = self._tables(state.device)
        state = _checks.leading("state", state)
        (batch, hidden), width = state.shape, embedding.shape[1]
        first_input = _checks.operand("first_input", first_input, (batch, width), "state", state)
        if steps < 0:
            raise _checks.ArgumentError(f"steps must not be negative, not {steps}")
        if lengths is None:
            lengths = torch.full((batch,), steps, device=state.device)
        lengths = _checks.lengths_of("lengths", lengths, "state", state).clamp(0, steps)

        shape = max(steps, 1), batch, hidden
        noise = training_noise(self, shape, state)
        if noise is None:
            noise = state.new_zeros(shape)
        end = -1 if self.end_id is None else self._place(self.end_id)
        options = module_options(self, shape[:2], state.device)
        output: Tables | nn.Linear = (
            Tables(*checked_tables(state, weight, embedding, bias, "state")[1:], options)
            if isinstance(weight, Tensor)
            else weight
        )
        if isinstance(output, Tables) and layers.fusable(self.cell, nn.GRUCell):
            cell, hard = Cell(*cell_parameters(self.cell, width, state)), self.straight_through
            pack = self._pack(state) if options.only_scales else []
            outputs, places, lengths = rollout(
                first_input, state, cell, output, noise, lengths, hard, end, pack
            )
        else:
            embed = partial(self._embed, output, embedding, options, state.dtype)
            outputs, places, lengths = plain_rollout(
                first_input, state, self.cell, embed, noise, lengths, end
            )
        # Copies, since the backward pass reads all three and the caller may write to them.
        outputs, words = (
            part[:steps].transpose(0, 1).clone(memory_format=torch.contiguous_format)
            for part in (outputs, self._words(places, lengths))
        )
        return Rollout(outputs, words, lengths.clone())

    def _embed(
        self,
        output: Tables | nn.Linear,
        embedding: Tensor,
        options: Options,
        dtype: torch.dtype,
        hidden: Tensor,
        step: int,
    ) -> tuple[Tensor, Tensor]:
        """A step's embeddings and top words, for a rollout that calls its layers."""
        options = options.of_rows(step)
        if isinstance(output, Tables):
            soft, _expected, _offset, top, _lse = soft_embed(
                hidden.to(dtype), *output[:3], options, wide(dtype)
            )
        else:
            soft, top = expected_embedding(layers.logits(output, hidden), embedding, options)
        fed = reference.straight_through(soft, embedding, top) if self.straight_through else soft
        return fed.to(dtype), top

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _SETTINGS)


class AELDecoder(_Decoder):
    """Each step is `state = cell(input, state)`, then `input = AEL(state + noise)`, which is also its output.

    With `straight_through`, the forward pass takes the likeliest word's embedding and the backward pass the
    soft one's gradient. A row stops after the step whose likeliest word is `end_id`. With `gumbel`, that word
    is the likeliest after the noise, which is a draw from the softmax at a temperature of 1.
    """

    def __init__(
        self,
        cell: nn.GRUCell,
        projection: nn.Linear,
        embedding: nn.Embedding,
        noise_std: float = 0.0,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        gumbel: bool = False,
        straight_through: bool = False,
        end_id: int | None = None,
    ) -> None:
        words, hidden, width = check_tables(projection, embedding, noise_std)
        if not isinstance(cell, nn.GRUCell):
            raise _checks.ArgumentError(f"cell must be an nn.GRUCell, not {type(cell).__name__}")
        if (cell.input_size, cell.hidden_size) != (width, hidden):
            raise _checks.ArgumentError(
                f"cell maps {cell.input_size} to {cell.hidden_size}, but embedding gives "
                f"{width} and projection takes {hidden}"
            )
        if end_id is not None and not 0 <= end_id < words:
            raise _checks.ArgumentError(f"end_id={end_id} is not one of the {words} words")
        super().__init__()
        self.cell, self.projection, self.embedding = cell, projection, embedding
        self.noise_std, self.temperature, self.softcap = noise_std, temperature, softcap
        self.gumbel, self.straight_through, self.end_id = gumbel, straight_through, end_id

    def packed(self, *, tolerance: float | None = None) -> "PackedDecoder":
        """A faster decoder with the same cell and settings, on `PackedTables` with this `tolerance`.

        Called under autocast, it takes the snapshot in the autocast dtype.
        """
        weight, embedding, bias = self._tables(next(self.cell.parameters()).device)
        if not isinstance(weight, Tensor):
            raise _checks.ArgumentError(
                "projection has a hook or a forward of its own, which a pack of its weight would leave out: "
                "merge any adapter into a plain nn.Linear first"
            )
        return PackedDecoder(self, PackedTables(weight, bias, embedding, tolerance=tolerance))

    def _tables(self, device: torch.device) -> tuple[Tensor | nn.Linear, Tensor, Tensor | None]:
        projection, embedding = self.projection, layers.table(self.embedding, device)
        if layers.fusable(projection, nn.Linear):
            return projection.weight, embedding, projection.bias
        return projection, embedding, None


class PackedDecoder(_Decoder):
    """What `AELDecoder.packed` gives: the cell and settings of `source`, on its packed `tables`.

    Only the cell is in its state_dict.
    """

    def __init__(self, source: AELDecoder, tables: PackedTables) -> None:
        super().__init__()
        for name in ("cell", *_SETTINGS):
            setattr(self, name, getattr(source, name))
        self.training, self.tables = source.training, tables
        # A list, so that torch.compile can look an id up.
        self.places = None if tables.places is None else tables.places.tolist()

    def _tables(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.tables.weight, self.tables.embedding, self.tables.bias

    def _pack(self, state: Tensor) -> list[Tensor]:
        return self.tables.pack_for(state)

    def _place(self, word: int) -> int:
        return word if self.places is None else self.places[word]

    def _words(self, places: Tensor, lengths: Tensor) -> Tensor:
        if (order := self.tables.order) is None:
            return places
        return order[places] * (torch.arange(places.shape[0], device=places.device)[:, None] < lengths)
