"""The loop of `decoding.rollouts`."""

import torch
from torch import Tensor

from aelfast.decoding.gpu.loop import Loop, bucket, fill, kept, room, without
from aelfast.decoding.scorer import Tables
from aelfast.models.generator import State
from aelfast.text.vocabulary import END, PAD


@torch.inference_mode()
def finish(
    tables: Tables, state: State, words: Tensor, ids: Tensor, lengths: Tensor, banned: tuple[int, ...]
) -> int:
    """Sample into `ids` (N, T) from `lengths` (N,) on, in place, and return the longest length.

    `state` has read all but the last `words` (N,).
    """
    count, columns = ids.shape
    shape = room(*state.memory.encoded.shape[:2]) if state.memory else ()
    settings = shape, bucket(count), columns, banned
    with kept(tables, tables.models, lambda: Rollouts(state, *settings), *settings) as loop:
        loop.begin(state, words, ids, lengths)
        for _, size in loop.steps(count, columns):
            loop.run(loop.step, tables, size)
        ids.copy_(loop.ids[:count, :-1])
        return int(lengths.copy_(loop.lengths[:count]).max())


class Rollouts(Loop):
    def __init__(
        self, state: State, shape: tuple[int, ...], rows: int, columns: int, banned: tuple[int, ...]
    ) -> None:
        super().__init__([state], shape, rows)
        self.lengths, self.last = self.zeros(rows), columns - 1
        # A finished row writes `PAD` after its end, for which there is a spare column.
        self.ids = self.zeros(rows, columns + 1)
        self.uniform = self.zeros(rows, columns + 1, dtype=torch.float64)
        self.banned = torch.tensor(banned, device=self.device)

    def begin(self, state: State, words: Tensor, ids: Tensor, lengths: Tensor) -> None:
        self.load([state])
        self.words.fill_(END)
        self.queries.zero_()
        queries = torch.arange(len(ids), device=self.device) if state.queries is None else state.queries
        fill((self.words, self.ids, self.lengths, self.queries), (words, ids, lengths, queries))
        self.alive.copy_(self.words != END)
        self.uniform.uniform_()

    def step(self, tables: Tables, size: int) -> None:
        rows = self.pick(size)
        (features,), going = self.read(tables.models, rows), self.alive[rows].bool()
        places = torch.arange(self.rows, device=self.device)[rows], self.lengths[rows]
        drawn = without(tables.outputs[0], self.banned).sample(features, uniform=self.uniform[places])[1]
        words = drawn.where(going & (places[1] < self.last), END)
        self.ids[places] = words.where(going, PAD)
        self.words[rows], self.alive[rows] = words, (words != END).to(torch.int8)
        self.lengths[rows] = places[1] + going
