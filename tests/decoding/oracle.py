"""Next-word scores over the whole vocabulary, and the rules of decoding, for one reply at a time."""

from functools import cache

import torch

from aelfast.text.vocabulary import END, GO, PAD, UNK
from tests.models.plain import Plain


def _log_probs(model, queries, row):
    plain = Plain(model, queries, row)

    @cache
    def after(ids):
        state = after(ids[:-1])[1] if ids else plain.first
        return plain.step(model.embedding.weight[ids[-1] if ids else GO], state)

    return lambda ids: plain.logits(after(ids)[0]).log_softmax(0)


@torch.no_grad()
def next_scores(networks, queries, row, config):
    """A function from a tuple of ids to every next word's score."""
    generator = _log_probs(networks.generator, queries, row)
    language_model = _log_probs(networks.language_model, queries, row)

    @torch.no_grad()
    def scores(ids):
        if config.mmi_weight and len(ids) < config.mmi_words:
            return (generator(ids) - config.mmi_weight * language_model(ids)).tolist()
        return generator(ids).tolist()

    return scores


def allowed(ids, word, config, openers=()):
    if word == END:
        spelling = bool(ids) and ids[-1] in openers
        return len(ids) == config.max_length or (len(ids) >= config.min_length and not spelling)
    if word in (PAD, UNK, GO) or len(ids) == config.max_length:
        return False
    longer, n = (*ids, word), config.no_repeat_ngram
    grams = [longer[start : start + n] for start in range(len(longer) - n + 1)]
    return n == 0 or len(set(grams)) == len(grams)
