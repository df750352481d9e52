from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from aelfast.decoding import DecodeConfig, decode
from aelfast.decoding.rollouts import complete_prefixes, sample_replies
from aelfast.text.batches import Batch
from aelfast.text.vocabulary import END, GO, PAD
from tests.decoding.oracle import allowed, next_scores
from tests.models import plain

V = 8


def distribution(scores, permitted, config, ids=()):
    """The probability of every reply that starts with `ids`, given that start."""
    ranked = sorted(enumerate(scores(ids)), key=lambda option: -option[1])
    options = [option for option in ranked if permitted(ids, option[0], config)][: config.top_k or None]
    odds = (torch.tensor([score for _, score in options]) / config.temperature).softmax(0).tolist()
    odds = [p for place, p in enumerate(odds) if config.top_p == 1 or sum(odds[:place]) < config.top_p]
    odds, replies = [p / sum(odds) for p in odds], {}
    for (word, _), p in zip(options, odds, strict=False):
        rest = {ids: 1.0} if word == END else distribution(scores, permitted, config, (*ids, word))
        replies |= {reply: p * q for reply, q in rest.items()}
    return replies


def assert_follows(samples, probabilities):
    counts = Counter(map(tuple, samples))
    assert counts.keys() <= probabilities.keys()
    cells = [(counts[reply], p * len(samples)) for reply, p in probabilities.items() if p * len(samples) >= 5]
    observed, expected = map(list, zip(*cells, strict=True))
    if len(cells) < len(probabilities):
        observed, expected = (
            [*observed, len(samples) - sum(observed)],
            [*expected, len(samples) - sum(expected)],
        )
    assert len(cells) > 3
    assert (
        chisquare(
            observed, torch.tensor(expected).double() * len(samples) / sum(expected), sum_check=False
        ).pvalue
        > 1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.0, "min_length": 0},
        {"top_k": 3, "temperature": 1.5, "no_repeat_ngram": 1},
        {"top_p": 0.7, "temperature": 3.0, "no_repeat_ngram": 1},
        {"top_p": 0.8, "top_k": 4, "temperature": 3.0, "mmi_weight": 0.5},
        {"no_repeat_ngram": 1, "min_length": 2},
        {"mmi_weight": 0.8, "mmi_words": 1},
    ],
)
def test_samples_follow_the_model_within_the_rules(settings):
    models, queries = plain.networks("gru", 1, V, language_model=True), plain.tokens([2, 5], vocabulary=V)
    config = DecodeConfig(sample=True, n_best=1000, max_length=2, **settings)
    for row, found in enumerate(decode(models.generator, queries, config, models.language_model)):
        expected = distribution(next_scores(models, queries, row, config), allowed, config)
        assert_follows([reply.ids for reply in found], expected)


def test_samples_follow_the_seed_and_top_one_is_greedy():
    model, queries = plain.networks("mixed").generator, plain.tokens([3, 6, 2], mixed=True)
    config = DecodeConfig(sample=True, max_length=6)

    def replies(**settings):
        return [found[0].ids for found in decode(model, queries, replace(config, **settings))]

    assert replies(seed=1) == replies(seed=1) != replies(seed=2)
    assert replies(top_k=1) == replies(top_p=0.001) == replies(sample=False, beam=1)


def on_policy(ids, word, config):
    return word == END or (word not in (PAD, GO) and len(ids) < config.max_length)


def without_ends(replies):
    assert torch.equal(replies.ids == END, torch.arange(replies.ids.shape[1]) == replies.lengths[:, None] - 1)
    assert torch.equal((replies.ids != PAD).sum(1), replies.lengths)
    return [ids[: length - 1] for ids, length in zip(replies.ids.tolist(), replies.lengths, strict=True)]


def test_policy_samples_follow_the_model():
    models, config = plain.networks("gru", 1, V, language_model=True), DecodeConfig(max_length=2)
    queries = plain.tokens([1] * 2000, vocabulary=V)
    expected = distribution(next_scores(models, queries, 0, config), on_policy, config)
    assert_follows(
        without_ends(sample_replies(models.generator, models.generator.frozen_output(), queries, 2)), expected
    )


@pytest.mark.parametrize("kind", ["gru", "mixed"])
def test_completions_follow_the_model_from_each_prefix(kind):
    models, config = plain.networks(kind, 1, V, language_model=True), DecodeConfig(max_length=4)
    batch = Batch(plain.tokens([4, 2], 1, kind == "mixed", V), plain.tokens([2, 3], 2, vocabulary=V))
    completions = complete_prefixes(models.generator, models.generator.frozen_output(), batch, 800, 4)
    replies = without_ends(completions.replies)
    assert len(replies) == 5 * 800
    for row, step in [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]:
        chosen = ((completions.rows == row) & (completions.steps == step)).nonzero()[:, 0]
        samples, prefix = [replies[index] for index in chosen], batch.reply.ids[row, : step + 1].tolist()
        if prefix[-1] == END:
            assert samples == [prefix[:-1]] * 800
        else:
            scores = next_scores(models, batch.query, row, config)
            assert_follows(samples, distribution(scores, on_policy, config, tuple(prefix)))
