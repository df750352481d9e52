"""Temperature and top-k sampling over a batch of queries."""

from collections.abc import Sequence

import numpy as np

from aelfast.decoding.guidance import Guide
from aelfast.decoding.rules import Hypothesis, banned_words, best_words, blocked_words
from aelfast.decoding.scorer import Scorer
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
                log_probs, words = _among_best(scorer, replies, uniforms)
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


def _redraw_blocked(
    scorer: Scorer, replies: np.ndarray, uniform: np.ndarray, log_probs: np.ndarray, words: np.ndarray
) -> None:
    """Replace, in place, the `words` (R,) that may not follow their `replies`, and their `log_probs`."""
    banned, blocked = banned_words(replies.shape[1], scorer.config), blocked_words(replies, scorer)
    # A sweep has one bias for all rows, so a row that drew one of its blocked words draws again, alone and
    # without them. The two draws together follow the distribution over the allowed words exactly.
    for row in np.flatnonzero((words[:, None] == blocked).any(1)):
        alone = slice(row, row + 1)
        log_probs[alone], words[alone] = scorer.draw(uniform, np.append(banned, blocked[row]), alone)


def _among_best(scorer: Scorer, replies: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    config, rows = scorer.config, np.arange(len(replies))
    scores, words = best_words(scorer, replies, config.top_k)
    kept = (scores > -np.inf).cumsum(1) <= config.top_k
    logits = np.where(kept, scores.astype(np.float64), -np.inf) / config.temperature
    # A row with no word left comes out as NaN, and is dropped.
    with np.errstate(invalid="ignore"):
        log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    mass = np.exp(log_probs).cumsum(1)
    picks = (mass > uniforms[:, :1] * mass[:, -1:]).argmax(1)
    return log_probs[rows, picks], words[rows, picks]
