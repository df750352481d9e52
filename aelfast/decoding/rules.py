"""What a reply may say next, and what a whole reply is worth."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.scorer import Scorer
from aelfast.kernels import reference
from aelfast.kernels.interface import Options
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
    """As `blocked_after`, on the host."""
    size, openers = scorer.config.no_repeat_ngram, scorer.tables.models[0].openers
    if not (size or openers):
        return replies[:, :0]
    return blocked_after(torch.from_numpy(replies), size, torch.tensor(openers)).numpy()


def blocked_after(replies: Tensor, size: int, openers: Tensor) -> Tensor:
    """(R, M), filled up with `PAD`: the further ids that may not follow each of `replies` (R, T).

    No run of `size` units may repeat. The replies may be padded on the left.
    """
    blocked, length = [replies[:, :0]], replies.shape[1]
    if len(openers):
        # An opener has no text, so a reply of nothing else would be empty.
        blocked.append(torch.where((replies[:, -1:, None] == openers).any(2), END, PAD))
    if 0 < size <= length:
        grams = replies.unfold(1, size, 1)
        repeats = (grams[..., :-1] == replies[:, None, length - size + 1 :]).all(2)
        blocked.append(grams[..., -1].masked_fill(~repeats, PAD))
    return torch.cat(blocked, dim=1)


def forbid(scores: Tensor, words: Tensor, forbidden: Tensor) -> Tensor:
    """The `scores` (R, K) of `words` (R, K), with -inf for each row's `forbidden` ones (R, M)."""
    return scores.masked_fill((words[..., None] == forbidden[:, None]).any(2), -torch.inf)


def among_best(scores: Tensor, words: Tensor, uniform: Tensor, config: DecodeConfig) -> tuple[Tensor, Tensor]:
    """Log-probabilities and ids (R,), drawn from the first `top_k` of `words` (R, K) with finite `scores`."""
    logits = scores.double().masked_fill((scores > -torch.inf).cumsum(1) > config.top_k, -torch.inf)
    logits = reference.transform(logits, Options(1 / config.temperature, top_p=config.top_p))
    # A row with no word left comes out as NaN, and is dropped.
    log_probs, picks = reference.draw(logits, uniform)
    return log_probs, words.gather(1, picks[:, None])[:, 0]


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
