"""`decoding.beam` with a row for every slot of every query. A slot that has no reply scores -inf."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.gpu.loop import ALL, Rows, fill
from aelfast.decoding.gpu.replies import Replies, spare_words
from aelfast.decoding.rules import Hypothesis, final_score, forbid
from aelfast.decoding.scorer import Tables
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END, SPECIALS

# One block ranks all of a query's extensions.
WIDEST = 124


def beam_search(
    tables: Tables, queries: Tokens, config: DecodeConfig, noise: Iterator[Tensor] | None
) -> list[list[Hypothesis]]:
    """The best replies to each query, best first. Each step's `noise` has a row for each query."""
    count = len(queries.ids)
    with Beams.begun(tables, queries, config) as beams:
        for length, size in beams.steps(count * config.width, config.max_length + 1):
            if noise:
                fill([beams.noise], [next(noise)])
            k = 0 if length == config.max_length else config.width + spare_words(length, config)
            beams.run(beams.step, tables, size, config.mmi_weight_at(length), k)
        trellis = beams.trellis[: length + 1].cpu().numpy()
    return _trace_back(trellis, count, config)


class Beams(Replies):
    def __init__(self, tables: Tables, queries: Tokens, config: DecodeConfig) -> None:
        super().__init__(tables, queries, config, config.width)
        count, lengths = len(self.asked.ids), np.arange(config.max_length + 1)
        self.parents, self.lengths = self.zeros(self.rows), self.zeros(count, dtype=torch.int32)
        self.trellis = self.zeros(len(lengths), 3, self.rows, dtype=torch.float64)
        self.noise = self.states[0].hidden.new_zeros(count, tables.outputs[0].weight.shape[1])
        at_zero, at_one = (final_score(total, lengths, config) for total in (0.0, 1.0))
        self.final = torch.from_numpy(np.stack([at_one - at_zero, at_zero])).to(self.device)

    def reset(self) -> None:
        self.parents.copy_(self.queries)
        self.lengths.zero_()
        self.alive.view(-1, self.config.width)[:, 1:].zero_()
        self.totals.zero_().masked_fill_(self.alive == 0, -torch.inf)

    def step(self, tables: Tables, size: int, mmi_weight: float, k: int) -> None:
        """Extend each reply by one of its `k` best words or, if that is 0, by the end word."""
        from aelfast.kernels.gpu.beam import extend  # Importing triton is slow.

        config, rows = self.config, self.pick(size)
        features = self.read(tables.counted(mmi_weight), rows, self.parents)
        if config.noise_variance:
            features[0] = features[0] + self.noise[self.queries[rows]]
        if k:
            scores, ids = self._unblocked(rows, *tables.top(features, k, mmi_weight))
        else:
            ids = self.words.new_full((size, 1), END)
            scores = tables.of(features, ids[:, 0], mmi_weight)[:, None]
        extend(
            self._spread(rows, scores), self._spread(rows, ids), self.totals, self.words, self.parents,
            self.alive, self.lengths, self.trellis, self.final, end=END, n_best=config.n_best,
            shortest=config.min_length, rising=config.mmi_words if config.mmi_weight else 0,
        )  # fmt: skip
        if self.blocks:
            torch.cat([self.replies[self.parents, 1:], self.words[:, None]], dim=1, out=self.replies)

    def _unblocked(self, rows: Rows, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self.blocks:
            scores = forbid(scores, ids, self.blocked(self.replies[rows]))
        if not self.config.no_repeat_ngram:
            return scores, ids
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.config.width + SPECIALS]
        return scores.gather(1, best), ids.gather(1, best)

    def _spread(self, rows: Rows, values: Tensor) -> Tensor:
        if rows is ALL:
            return values
        spread = values.new_zeros(self.rows, values.shape[1])
        spread[rows] = values
        return spread


def _trace_back(trellis: np.ndarray, count: int, config: DecodeConfig) -> list[list[Hypothesis]]:
    """The first `count` queries' best finished replies. Of equal ones, the first to finish comes first."""
    (steps, _, rows), width = trellis.shape, config.width
    finals = final_score(trellis[:, 0, : count * width], np.arange(steps)[:, None], config)
    finals = finals.reshape(steps, count, width).transpose(1, 0, 2).reshape(count, -1)
    best = np.argsort(-finals, axis=1, kind="stable")[:, : config.n_best]
    owners, ranks = np.nonzero(np.take_along_axis(finals, best, 1) > -np.inf)
    places = best[owners, ranks]
    lengths, slots = np.divmod(places, width)
    # A node is a step's row. Those before a reply's first word are cut off below.
    parents = (trellis[:, 2] + rows * np.arange(-1, steps - 1)[:, None]).astype(np.int64)
    nodes = [(lengths - 1) * rows + owners * width + slots]
    for _ in range(lengths.max(initial=0) - 1):
        nodes.append(parents.take(nodes[-1], mode="clip"))
    replies = trellis[:, 1].take(np.array(nodes[::-1]).T, mode="clip").astype(np.int64)
    found: list[list[Hypothesis]] = [[] for _ in range(count)]
    parts = owners, replies, len(nodes) - lengths, finals[owners, places]
    for owner, ids, start, score in zip(*(part.tolist() for part in parts), strict=True):
        found[owner].append(Hypothesis(ids[start:], score))
    return found
