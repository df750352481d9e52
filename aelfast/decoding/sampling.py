"""Temperature, top-k and top-p sampling over a batch of queries."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.gpu import loop, sampling
from aelfast.decoding.guidance import Guide
from aelfast.decoding.noise import noises
from aelfast.decoding.rules import Hypothesis, among_best, banned_words, best_words, blocked_words
from aelfast.decoding.scorer import Scorer, Tables
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END


def sample(
    tables: Tables,
    queries: Tokens,
    config: DecodeConfig,
    streams: Sequence[np.random.Generator],
    guidance: tuple[Tensor, Tensor] | None = None,
    spare: int = 0,
) -> list[list[Hypothesis]]:
    """`n_best` replies to each query, in the order drawn, each query from its own of `streams`.

    A score is the sum of the drawn words' log-probabilities in the distributions that they were drawn from,
    before any `guidance`, which is a `Guide`'s words and boosts. Once a query has no more than `spare`
    unfinished replies, those are dropped.
    """
    noise, n = None, config.n_best
    if config.noise_variance:
        noise = noises(tables, config, [stream.spawn(1)[0] for stream in streams], n)
    if loop.takes(tables):
        return sampling.sample(tables, queries, config, streams, noise, guidance, spare)
    scorer, model = Scorer(tables, queries, config), tables.models[0]
    guide = guidance and Guide.of(model, *guidance, n, "cpu")
    found: dict[int, Hypothesis] = {}
    slots = np.arange(len(streams) * n)
    totals, replies = np.zeros(len(slots)), np.zeros((len(slots), 0), dtype=np.int64)
    scorer.select(slots // n)
    for length in range(config.max_length + 1):
        if noise:
            scorer.add_noise(next(noise), slots)
        if length == config.max_length:
            log_probs, words = np.zeros(len(slots)), np.full(len(slots), END)
        else:
            draws = zip(streams, np.bincount(slots // n), strict=False)
            uniforms = np.concatenate([stream.random((rows, 3 if guide else 2)) for stream, rows in draws])
            if config.top_k:
                # Asking for a few more words and dropping the forbidden ones keeps the packed tables in use.
                best = best_words(scorer, replies, config.top_k)
                log_probs, words = _on_arrays(partial(among_best, config=config), *best, uniforms[:, 0])
            elif config.top_p < 1:
                log_probs, words = scorer.draw(uniforms[:, 0], _forbidden(scorer, replies))
            else:
                log_probs, words = scorer.draw(uniforms[:, 0], banned_words(length, config))
                if guide:
                    redraw = partial(guide.redraw, model, scorer.features[0], config.temperature)
                    log_probs, words = _on_arrays(redraw, slots, log_probs, words, uniforms[:, 2])
                _redraw_blocked(scorer, replies, uniforms[:, 1], log_probs, words)
        totals = totals + log_probs
        possible = totals > -np.inf
        for row in np.flatnonzero(possible & (words == END)):
            found[int(slots[row])] = Hypothesis(replies[row].tolist(), float(totals[row]))
        going = np.flatnonzero(possible & (words != END))
        owners = slots[going] // n
        going = going[np.bincount(owners)[owners] > spare]
        if not len(going):
            break
        slots, totals, replies = slots[going], totals[going], np.column_stack([replies[going], words[going]])
        scorer.advance(going, words[going])
    return [[found[slot] for slot in range(q * n, q * n + n) if slot in found] for q in range(len(streams))]


def _forbidden(scorer: Scorer, replies: np.ndarray) -> np.ndarray:
    """(R, K): all the ids that may not follow each of `replies` (R, T)."""
    banned = np.tile(banned_words(replies.shape[1], scorer.config), (len(replies), 1))
    return np.hstack([banned, blocked_words(replies, scorer)])


def _redraw_blocked(
    scorer: Scorer, replies: np.ndarray, uniform: np.ndarray, log_probs: np.ndarray, words: np.ndarray
) -> None:
    """Replace, in place, the `words` (R,) that may not follow their `replies`, and their `log_probs`."""
    # Packed tables take no bans that differ by row, so only the rows that drew a blocked word get theirs, in
    # a second draw. The two draws together follow the distribution over the allowed words exactly.
    if len(rows := np.flatnonzero((words[:, None] == blocked_words(replies, scorer)).any(1))):
        log_probs[rows], words[rows] = scorer.draw(uniform[rows], _forbidden(scorer, replies[rows]), rows)


def _on_arrays(
    function: Callable[..., tuple[Tensor, Tensor]], *arrays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    log_probs, words = function(*map(torch.from_numpy, arrays))
    return log_probs.numpy(), words.numpy()
