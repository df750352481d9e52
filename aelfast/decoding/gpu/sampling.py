"""`decoding.sampling` with a row for every sample. It takes the same random numbers for the same words."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.gpu.loop import Rows, fill, without
from aelfast.decoding.gpu.replies import Replies, spare_words
from aelfast.decoding.guidance import Guide
from aelfast.decoding.rules import Hypothesis, among_best, forbid
from aelfast.decoding.scorer import Tables
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END, PAD


def sample(
    tables: Tables,
    queries: Tokens,
    config: DecodeConfig,
    streams: Sequence[np.random.Generator],
    noise: Iterator[Tensor] | None,
    guidance: tuple[Tensor, Tensor] | None,
    spare: int,
) -> list[list[Hypothesis]]:
    """Each step's `noise` has a row for each sample."""
    count, n = len(streams), config.n_best
    guide = guidance and Guide.of(tables.models[0], *guidance, n, queries.ids.device)
    with Samples.begun(tables, queries, config, spare, guide.words.shape[1] if guide else 0) as samples:
        samples.take(streams, guide)
        for length, size in samples.steps(count * n, config.max_length):
            if noise:
                fill([samples.noise], [next(noise)])
            if length == config.min_length:
                samples.banned[END:].fill_(PAD)
            k = config.top_k and config.top_k + spare_words(length, config)
            samples.run(samples.step, tables, size, config.mmi_weight_at(length), k)
        replies = samples.replies[: count * n, -length - 1 :].cpu().numpy()
        totals = samples.totals[: count * n].tolist()
    found: list[list[Hypothesis]] = [[] for _ in streams]
    for row, (ids, start) in enumerate(zip(replies.tolist(), (replies == PAD).sum(1).tolist(), strict=True)):
        if totals[row] > -np.inf:
            found[row // n].append(Hypothesis(ids[start:], totals[row]))
    return found


class Samples(Replies):
    def __init__(
        self, tables: Tables, queries: Tokens, config: DecodeConfig, spare: int, guiding_words: int
    ) -> None:
        super().__init__(tables, queries, config, config.n_best)
        self.spare, self.banned = spare, torch.arange(END + 1, device=self.device)
        count, draws = len(self.asked.ids), (config.max_length * config.n_best, 3 if guiding_words else 2)
        self.uniform, self.used = self.zeros(count, *draws, dtype=torch.float64), self.zeros(count, 1)
        self.noise = self.states[0].hidden.new_zeros(self.rows, tables.outputs[0].weight.shape[1])
        self.guide: Guide | None = None

    def reset(self) -> None:
        for state in self.states:
            state.hidden.copy_(state.hidden[self.queries])
        self.banned[END:].fill_(END)
        self.used.zero_()
        self.totals.zero_()

    def take(self, streams: Sequence[np.random.Generator], guide: Guide | None) -> None:
        draws = self.uniform.shape[1:]
        fill([self.uniform], [torch.from_numpy(np.stack([stream.random(draws) for stream in streams]))])
        if guide:
            self.guide = self.guide or guide.blank(len(self.used))
            fill(self.guide, guide)

    def step(self, tables: Tables, size: int, mmi_weight: float, k: int) -> None:
        rows, alive = self.pick(size), self.alive.view(len(self.used), -1)
        # A query's unfinished replies take its next numbers in turn.
        used = self.used + alive.cumsum(1)
        uniform = self.uniform[self.queries[rows], (used.view(-1)[rows] - 1).clamp_(min=0)]
        self.used.copy_(used[:, -1:])
        features, replies = self.read(tables.counted(mmi_weight), rows), self.replies[rows]
        if self.config.noise_variance:
            features[0] = features[0] + self.noise[rows]
        log_probs, words = self._draw(tables, rows, features, replies, uniform, mmi_weight, k)

        drawn = self.alive[rows].bool()
        self.totals[rows] = totals = self.totals[rows] + log_probs.where(drawn, 0)
        going = drawn & (words != END) & (totals > -torch.inf)
        self.replies[rows] = torch.cat([replies[:, 1:], words[:, None]], dim=1).where(going[:, None], replies)
        self.words[rows], self.alive[rows] = words, going.to(torch.int8)
        if self.spare:
            dropped = alive.bool() & (alive.sum(1, keepdim=True) <= self.spare)
            self.totals.view_as(alive).masked_fill_(dropped, -torch.inf)
            alive.masked_fill_(dropped, 0)

    def _draw(
        self,
        tables: Tables,
        rows: Rows,
        features: Sequence[Tensor],
        replies: Tensor,
        uniform: Tensor,
        mmi_weight: float,
        k: int,
    ) -> tuple[Tensor, Tensor]:
        config, blocked = self.config, self.blocked(replies)
        if k:
            scores, words = tables.top(features, k, mmi_weight)
            return among_best(forbid(scores, words, self._all(blocked)), words, uniform[:, 0], config)
        hidden, output = tables.layer(features, mmi_weight)

        def draw(column: int, blocked: Tensor | None) -> tuple[Tensor, Tensor]:
            return without(output, self.banned).sample(
                hidden, temperature=config.temperature, top_p=config.top_p, banned=blocked,
                uniform=uniform[:, column],
            )  # fmt: skip

        if config.top_p < 1:
            return draw(0, blocked)
        log_probs, words = draw(0, None)
        if self.guide:
            slots = torch.arange(self.rows, device=self.device)[rows]
            log_probs, words = self.guide.redraw(
                tables.models[0], features[0], config.temperature, slots, log_probs, words, uniform[:, 2]
            )
        if not self.blocks:
            return log_probs, words
        again, allowed = draw(1, blocked), (words[:, None] != blocked).all(1)
        return log_probs.where(allowed, again[0]), words.where(allowed, again[1])

    def _all(self, blocked: Tensor) -> Tensor:
        return torch.cat([self.banned.expand(len(blocked), -1), blocked], dim=1)
