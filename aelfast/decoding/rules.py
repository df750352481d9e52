"""What a reply may say next, and what a whole reply is worth."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.scorer import Scorer
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END, PAD


class Hypothesis(NamedTuple):
    """A reply's `ids`, without the end word, and its `score`."""

    ids: list[int]
    score: float


def to_tokens(replies: Sequence[Hypothesis]) -> Tokens:
    """The `replies` with their end words, on the host."""
    lengths = [len(reply.ids) + 1 for reply in replies]
    width = max(lengths)
    ids = np.array(
        [[*reply.ids, END] + [PAD] * (width - n) for reply, n in zip(replies, lengths, strict=True)]
    )
    return Tokens(torch.from_numpy(ids), torch.tensor(lengths))


def final_score(total: Any, length: Any, config: DecodeConfig) -> Any:
    """The score of replies of `length` units whose words' scores sum to `total`; numbers or arrays."""
    return (total + config.length_bonus * length) / (length + 1) ** config.length_penalty


def banned_words(length: int, config: DecodeConfig) -> np.ndarray:
    """The ids that may follow no reply of `length` units. They are the lowest: END is the last special id."""
    return np.arange(END if length >= config.min_length else END + 1)


def blocked_words(replies: np.ndarray, scorer: Scorer) -> np.ndarray:
    """(R, M), filled up with `PAD`: the further ids that may not follow each of `replies` (R, T)."""
    size, length = scorer.config.no_repeat_ngram, replies.shape[1]
    blocked = [replies[:, :0]]
    if openers := scorer.tables.models[0].openers:
        # An opener has no text, so a reply of nothing else would be empty.
        blocked.append(np.where(np.isin(replies[:, -1:], openers), END, PAD))
    if 0 < size <= length:
        grams = np.lib.stride_tricks.sliding_window_view(replies, size, axis=1)
        repeats = (grams[..., :-1] == replies[:, None, length - size + 1 :]).all(2)
        blocked.append(np.where(repeats, grams[..., -1], PAD))
    return np.concatenate(blocked, axis=1)


def best_words(scorer: Scorer, replies: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Scores and ids (R, K), best first, of at least the `k` best words that may follow `replies` (R, T).

    Forbidden words among them score -inf. Their probability is not shared out among the others.
    """
    if replies.shape[1] == scorer.config.max_length:
        ends = np.full(len(replies), END)
        return scorer.of(ends)[:, None], ends[:, None]
    banned, blocked = banned_words(replies.shape[1], scorer.config), blocked_words(replies, scorer)
    most_blocked = int((blocked != PAD).sum(1).max()) if blocked.size else 0
    scores, words = scorer.top(k + len(banned) + most_blocked)
    forbidden = words < len(banned)
    if most_blocked:
        forbidden |= (words[..., None] == blocked[:, None]).any(2)
    return np.where(forbidden, -np.inf, scores), words
