"""Beam search over a batch of queries."""

from collections.abc import Sequence

import numpy as np

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.gpu import beam, loop
from aelfast.decoding.noise import noises
from aelfast.decoding.rules import Hypothesis, best_words, final_score
from aelfast.decoding.scorer import Scorer, Tables
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END


def beam_search(
    tables: Tables, queries: Tokens, config: DecodeConfig, streams: Sequence[np.random.Generator]
) -> list[list[Hypothesis]]:
    """The best replies to each query, best first, under the noise from its own of `streams`.

    At each step a query ranks all one-word extensions of its unfinished replies. Those among the first
    `width` that are the end word finish; the first `width` of the others go on. A reply is dropped as soon
    as nothing that follows it can enter the n-best list, which saves its row and changes no result.
    """
    # With noise of their own, a query's replies would compete on their luck.
    noise = noises(tables, config, streams) if config.noise_variance else None
    if loop.takes(tables) and config.width <= beam.WIDEST:
        return beam.beam_search(tables, queries, config, noise)
    scorer, count, width = Scorer(tables, queries, config), len(queries.ids), config.width
    found: list[list[Hypothesis]] = [[] for _ in range(count)]
    to_beat = np.full(count, -np.inf)
    owners, totals, replies = np.arange(count), np.zeros(count), np.zeros((count, 0), dtype=np.int64)
    for length in range(config.max_length + 1):
        if noise:
            scorer.add_noise(next(noise), owners)
        scores, words = best_words(scorer, replies, width + 1)
        parents = np.arange(len(owners)).repeat(words.shape[1])
        owners, totals, words = owners[parents], (totals[:, None] + scores).ravel(), words.ravel()
        order = np.lexsort((-totals, owners))
        order = order[totals[order] > -np.inf]
        ending = words[order] == END

        for index in order[ending & (_ranks(owners[order]) < width)]:
            best = found[owners[index]]
            score = float(final_score(totals[index], length, config))
            best.append(Hypothesis(replies[parents[index]].tolist(), score))
            best.sort(key=lambda hypothesis: -hypothesis.score)
            del best[config.n_best :]
            if len(best) == config.n_best:
                # A beam of one is greedy: its first end word is final, whatever a longer reply might score.
                to_beat[owners[index]] = best[-1].score if width > 1 else np.inf

        going = order[~ending]
        going = going[_ranks(owners[going]) < width]
        going = going[_best_case(totals[going], length + 1, scorer) > to_beat[owners[going]]]
        if not len(going):
            break
        owners, totals = owners[going], totals[going]
        replies = np.column_stack([replies[parents[going]], words[going]])
        scorer.advance(parents[going], words[going])
    return found


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Each entry's place among its equals in the sorted `owners`."""
    return np.arange(len(owners)) - owners.searchsorted(owners)


def _best_case(totals: np.ndarray, length: int, scorer: Scorer) -> np.ndarray:
    """A bound on the final score of anything that starts with replies of `length` units."""
    config = scorer.config
    if config.mmi_weight_at(length):
        # The words still to be scored by MMI can add any amount.
        return np.full_like(totals, np.inf)
    if not (config.length_penalty or config.length_bonus):
        return totals
    lengths = np.arange(length, config.max_length + 1)
    return final_score(totals[:, None], lengths, config).max(1, initial=-np.inf)
