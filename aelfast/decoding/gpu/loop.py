"""What the searches on a GPU share: states at fixed addresses, and steps that are kept as CUDA graphs."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from aelfast import kernels
from aelfast.decoding.gpu import replay
from aelfast.decoding.scorer import Tables
from aelfast.models.generator import Generator, State
from aelfast.nn.attention import Memory
from aelfast.nn.projection import FrozenProjection

# Loops that are kept for a generator. The one that was used longest ago goes first.
MOST_LOOPS = 12
# Fewer rows take as long, since the sweep is then bound by reading the table.
FEWEST_ROWS = 64
FEWEST_POSITIONS = 32

Rows = Tensor | slice
ALL = slice(None)


def takes(tables: Tables) -> bool:
    """Whether searches under these `tables` can stay on the device."""
    output = tables.outputs[0]
    plain = type(output) is FrozenProjection  # A subclass may wait for the device.
    return plain and output.weight.is_cuda and kernels.sweeps(output.weight) is not kernels.chunked


def without(output: FrozenProjection, banned: Tensor) -> FrozenProjection:
    """`output.without`, for ids that lie on the device and may change between replays."""
    assert output.bias is not None
    return FrozenProjection(output.weight, output.bias.index_fill(0, banned, -torch.inf))


def bucket(size: int) -> int:
    """The next power of two. Few shapes need few graphs."""
    return 1 << (size - 1).bit_length()


def room(queries: int, positions: int) -> tuple[int, int]:
    return bucket(queries), bucket(max(positions, FEWEST_POSITIONS))


def fill(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> None:
    """Copy each of `theirs` into the first corner of one of `ours`."""
    for whole, part in zip(ours, theirs, strict=True):
        corner = whole if whole.shape == part.shape else whole[tuple(map(slice, part.shape))]
        corner.copy_(part, non_blocking=True)


class Loop:
    """A search's tensors, which its steps change in place. It keeps no reference to a model.

    A row holds a reply to one of the `queries`, whose last word is in `words`, for as long as it is `alive`.
    Its states are like `starts`, with `room` for that many queries and positions.
    """

    def __init__(self, starts: Sequence[State], room: tuple[int, ...], rows: int) -> None:
        self.rows, self.device = rows, starts[0].hidden.device
        self.states = [_blank(state, room, rows) for state in starts]
        self.words, self.alive = self.zeros(rows), self.zeros(rows, dtype=torch.int8)
        self.queries = self.zeros(rows)
        self._graphs: dict[Hashable, Callable[[], None] | None] = {}

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def load(self, starts: Sequence[State]) -> None:
        """Put each model's `hidden` in the first rows, and its `memory` in the first queries."""
        for state, start in zip(self.states, starts, strict=True):
            fill([state.hidden], [start.hidden])
            if state.memory and start.memory:
                state.memory.encoded.zero_()  # The padding has no weight, but must be finite.
                state.memory.values.zero_()
                fill(state.memory, start.memory)

    def steps(self, alive: int, most: int) -> Iterator[tuple[int, int]]:
        """Each step's number and a size that holds the rows still alive, until there are none.

        The count lags by a step, so that the device has work while the host waits for it.
        """
        counted = None
        for step in range(most):
            yield step, min(self.rows, bucket(max(alive, FEWEST_ROWS)))
            earlier, counted = counted, replay.fetch(self.alive)
            if earlier and not (alive := int(np.count_nonzero(earlier()))):
                return

    def run(self, step: Callable[..., None], tables: Tables, *settings: Hashable) -> None:
        """`step(tables, *settings)`, which may only queue work. For the same `settings` it is replayed."""
        if (key := (step.__name__, settings)) not in self._graphs:
            self._graphs[key] = replay.run_and_capture(lambda: step(tables, *settings), self.device)
        elif graph := self._graphs[key]:
            graph()
        else:
            step(tables, *settings)

    def pick(self, size: int) -> Rows:
        """`size` rows, among which are all that are alive."""
        return ALL if size == self.rows else self.alive.argsort(descending=True, stable=True)[:size]

    def read(self, models: Sequence[Generator], rows: Rows, parents: Tensor | None = None) -> list[Tensor]:
        """Each model's features once `rows` have read their words, from their own or `parents`' states."""
        features, words, sources = [], self.words[rows], rows if parents is None else parents[rows]
        for model, (hidden, memory, _) in zip(models, self.states, strict=False):
            queries = self.queries[rows] if memory else None
            found, state = model.step(words, State(hidden[sources], memory, queries))
            hidden[rows] = state.hidden.to(hidden.dtype)
            features.append(found)
        return features


L = TypeVar("L", bound=Loop)

_LOOPS: weakref.WeakKeyDictionary[Generator, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_SEARCHING = threading.Lock()


@contextmanager
def kept(
    tables: Tables, models: Sequence[Generator], make: Callable[[], L], *settings: Hashable
) -> Iterator[L]:
    """A loop for the first `models` of `tables`, which `make` is asked for only if these `settings` are new.

    Its graphs read the weights where they lie, so they follow changes in place. Weights that have moved
    get new graphs. The caller ends by waiting for the device.
    """
    places = [(weight.data_ptr(), weight.dtype) for weight in tables.weights(len(models))]
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    key = settings, autocast, models[0].training, *map(weakref.ref, models), *places
    with _SEARCHING:
        loops = _LOOPS.setdefault(models[0], {})
        loop = loops[key] = loops.pop(key, None) or make()
        if len(loops) > MOST_LOOPS:
            del loops[next(iter(loops))]
        yield loop


def _blank(state: State, room: tuple[int, ...], rows: int) -> State:
    hidden = state.hidden.new_zeros(rows, state.hidden.shape[1])
    if state.memory is None:
        return State(hidden)
    parts = (part.new_ones(room[: part.dim()] + part.shape[2:]) for part in state.memory)
    return State(hidden, Memory(*parts))
