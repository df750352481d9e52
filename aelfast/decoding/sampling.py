"""Temperature, top-k and top-p sampling over a batch of queries."""

from collections.abc import Sequence

import numpy as np
import torch

from aelfast.decoding.guidance import Guide
from aelfast.decoding.rules import Hypothesis, banned_words, best_words, blocked_words
from aelfast.decoding.scorer import Scorer
from aelfast.kernels import reference
from aelfast.kernels.interface import Options
from aelfast.text.vocabulary import END


def sample(
    scorer: Scorer, streams: Sequence[np.random.Generator], guide: Guide | None = None, spare: int = 0
) -> list[list[Hypothesis]]:
    """`n_best` replies to each query, in the order drawn, each query from its own of `streams`.

    A score is the sum of the drawn words' log-probabilities in the distributions that they were drawn from,
    before any `guide`. Once a query has no more than `spare` unfinished replies, those are dropped.
    """
    config, n = scorer.config, scorer.config.n_best
    found: dict[int, Hypothesis] = {}
    slots = np.arange(len(streams) * n)
    totals, replies = np.zeros(len(slots)), np.zeros((len(slots), 0), dtype=np.int64)
    scorer.select(slots // n)
    for length in range(config.max_length + 1):
        scorer.add_noise(streams, slots // n, shared=False)
        if length == config.max_length:
            log_probs, words = np.zeros(len(slots)), np.full(len(slots), END)
        else:
            draws = zip(streams, np.bincount(slots // n), strict=False)
            uniforms = np.concatenate([stream.random((rows, 3 if guide else 2)) for stream, rows in draws])
            if config.top_k:
                log_probs, words = _among_best(scorer, replies, uniforms[:, 0])
            elif config.top_p < 1:
                log_probs, words = scorer.draw(uniforms[:, 0], _forbidden(scorer, replies))
            else:
                log_probs, words = scorer.draw(uniforms[:, 0], banned_words(length, config))
                if guide:
                    log_probs, words = guide.redraw(slots, log_probs, words, uniforms[:, 2])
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


def _among_best(scorer: Scorer, replies: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Asking for a few more words and dropping the forbidden ones keeps the packed tables in use."""
    config = scorer.config
    scores, words = best_words(scorer, replies, config.top_k)
    kept = (scores > -np.inf).cumsum(1) <= config.top_k
    logits = torch.from_numpy(np.where(kept, scores.astype(np.float64), -np.inf))
    logits = reference.transform(logits, Options(1 / config.temperature, top_p=config.top_p))
    # A row with no word left comes out as NaN, and is dropped.
    log_probs, picks = reference.draw(logits, torch.from_numpy(uniform))
    return log_probs.numpy(), words[np.arange(len(words)), picks.numpy()]
