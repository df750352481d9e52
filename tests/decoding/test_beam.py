import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aelfast.decoding import DecodeConfig, Decoder, decode
from aelfast.errors import UserError
from aelfast.text.vocabulary import END, GO, UNK
from tests.decoding.oracle import allowed, next_scores
from tests.models import plain


def final(total, ids, config):
    return (total + config.length_bonus * len(ids)) / (len(ids) + 1) ** config.length_penalty


def plain_beam(scores, config, openers):
    """A textbook beam that scores every word, drops nothing early and runs to the longest length."""
    width, beam, found = max(config.beam, config.n_best), [((), 0.0)], []
    while beam and not (found and width == 1):
        options = [
            (ids, word, total + score)
            for ids, total in beam
            for word, score in enumerate(scores(ids))
            if allowed(ids, word, config, openers)
        ]
        options.sort(key=lambda option: -option[2])
        found += [
            (list(ids), final(total, ids, config)) for ids, word, total in options[:width] if word == END
        ]
        beam = [((*ids, word), total) for ids, word, total in options if word != END][:width]
    return sorted(found, key=lambda reply: -reply[1])[: config.n_best]


def assert_same(found, expected):
    assert [reply.ids for reply in found] == [ids for ids, _ in expected]
    assert [reply.score for reply in found] == pytest.approx([score for _, score in expected], abs=1e-3)


@cache
def networks(kind):
    return plain.networks(kind, language_model=True)


@pytest.mark.parametrize("kind", plain.KINDS)
@given(
    config=st.builds(
        DecodeConfig,
        beam=st.integers(1, 4),
        n_best=st.sampled_from([1, 1, 3]),
        min_length=st.integers(0, 3),
        max_length=st.integers(3, 6),
        length_penalty=st.sampled_from([0.0, 0.7]),
        length_bonus=st.sampled_from([0.0, 2.0, -0.5]),
        no_repeat_ngram=st.integers(0, 3),
        mmi_weight=st.sampled_from([0.0, 0.5, 1.5]),
        mmi_words=st.integers(0, 7),
    )
)
def test_a_batch_gets_the_replies_of_a_textbook_beam(kind, config):
    models, queries = networks(kind), plain.tokens([3, 5], mixed=kind == "mixed")
    found = decode(models.generator, queries, config, models.language_model)
    for row in range(2):
        scores = next_scores(models, queries, row, config)
        assert_same(found[row], plain_beam(scores, config, models.generator.openers))


def test_a_wide_beam_finds_the_best_of_all_replies():
    models, queries = (
        plain.networks("gru", vocabulary=7, language_model=True),
        plain.tokens([3], vocabulary=7),
    )
    config = DecodeConfig(beam=100, n_best=4, max_length=4, mmi_weight=1.0, mmi_words=3, length_penalty=0.5)
    scores = cache(next_scores(models, queries, 0, config))
    every = [
        (list(ids), final(sum(scores(ids[:t])[word] for t, word in enumerate((*ids, END))), ids, config))
        for length in range(1, 5)
        for ids in itertools.product(range(4, 7), repeat=length)
    ]
    found = decode(models.generator, queries, config, models.language_model)[0]
    assert_same(found, sorted(every, key=lambda reply: -reply[1])[:4])


def bigram_model(table):
    """A real language model, with weights under which p(word | previous) is `table[previous][word]`."""
    model = plain.networks("gru", vocabulary=7, embedding_size=7, language_model=True).language_model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        # The update gate is shut, so the state is the previous word, one-hot.
        model.cell.bias_ih[7:14] = -50
        model.cell.weight_ih[14:] = model.embedding.weight[:] = 5 * torch.eye(7)
        model.projection.weight.fill_(-40)
        for previous, row in table.items():
            for word, probability in row.items():
                model.projection.weight[word, previous] = math.log(probability)
    return model


def test_mmi_gives_the_worked_values():
    generator = bigram_model(
        {GO: {4: 0.5, 5: 0.2, UNK: 0.3}, 4: {END: 0.5, UNK: 0.5}, 5: {END: 0.8, UNK: 0.2}}
    )
    language_model = bigram_model({GO: {4: 0.5, 5: 0.02, 6: 0.48}})
    config = DecodeConfig(n_best=2, mmi_weight=0.5, mmi_words=1)
    queries = plain.tokens([2], vocabulary=7)
    found = decode(generator, queries, config, language_model)[0]
    assert [reply.ids for reply in found] == [[5], [4]]
    assert [reply.score for reply in found] == pytest.approx([0.123430, -1.039721], abs=1e-5)
    assert decode(generator, queries, DecodeConfig())[0][0].ids == [4]


def test_mmi_does_not_stop_while_a_score_can_rise():
    generator = bigram_model({GO: {4: 0.9, 5: 0.1}, 4: {END: 1}, 5: {6: 1}, 6: {END: 1}})
    language_model = bigram_model({GO: {4: 0.5, 5: 0.5}, 4: {END: 1}, 5: {6: 1}, 6: {END: 1e-4, 4: 1}})
    config = DecodeConfig(beam=2, mmi_weight=0.5, mmi_words=3)
    assert decode(generator, plain.tokens([2], vocabulary=7), config, language_model)[0][0].ids == [5, 6]


@pytest.mark.parametrize("kind", plain.KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_best": 4},
        {"mmi_weight": 0.5, "no_repeat_ngram": 2},
        {"sample": True, "no_repeat_ngram": 1},
        {"sample": True, "top_k": 4, "temperature": 2.0},
        {"sample": True, "top_p": 0.9, "no_repeat_ngram": 2},
        {"n_best": 4, "noise_variance": 1.0},
        {"sample": True, "noise_variance": 1.0},
    ],
)
def test_replies_do_not_depend_on_the_batch_size(kind, dtype, settings):
    models, config = networks(kind), DecodeConfig(max_length=6, **settings)
    decoder = Decoder(models.generator, models.language_model, dtype)
    queries = plain.tokens([3, 8, 1, 5, 2, 6, 4], mixed=kind == "mixed")

    def replies(size):
        random = np.random.default_rng(3)
        parts = [plain.rows_of(queries, start, start + size) for start in range(0, 7, size)]
        return [reply.ids for part in parts for reply in decoder.reply(part, config, random)]

    assert replies(1) == replies(3) == replies(7)


@pytest.mark.parametrize(
    "settings", [{}, {"length_penalty": 1.0}, {"mmi_weight": 0.5}, {"noise_variance": 1.0}]
)
def test_the_best_reply_does_not_depend_on_n_best(settings):
    models, queries = networks("gru"), plain.tokens([3, 8, 1, 5, 2, 6, 4])
    config = DecodeConfig(max_length=8, **settings)
    one, five = (
        decode(models.generator, queries, replace(config, n_best=n), models.language_model) for n in (1, 5)
    )
    assert [found[0].ids for found in one] == [found[0].ids for found in five]


@pytest.mark.parametrize(("weighted", "share"), [(False, 0.5), (True, 0.8)])
def test_a_pick_is_even_or_by_probability(weighted, share):
    model = bigram_model({GO: {4: 0.8, 5: 0.2}, 4: {END: 1}, 5: {END: 1}})
    config, queries = DecodeConfig(n_best=2, weighted=weighted), plain.tokens([1] * 1000, vocabulary=7)
    picks = Decoder(model).reply(queries, config, np.random.default_rng(0))
    assert sum(reply.ids == [4] for reply in picks) / 1000 == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    "settings", [{}, {"sample": True}, {"sample": True, "top_k": 2}, {"sample": True, "top_p": 0.5}]
)
def test_rules_that_leave_no_reply_and_broken_weights_are_errors(settings):
    model, queries = plain.networks("gru", vocabulary=6).generator, plain.tokens([2], vocabulary=6)
    with pytest.raises(UserError, match="no reply"):
        decode(model, queries, DecodeConfig(min_length=3, no_repeat_ngram=1, **settings))
    model.cell.bias_hh.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        decode(model, queries, DecodeConfig(**settings))


@pytest.mark.parametrize("sample", [False, True])
def test_a_reply_does_not_end_on_the_opener_of_a_spelled_word(sample):
    model = bigram_model({GO: {4: 1}, 4: {END: 0.999, 5: 0.001}, 5: {END: 1}})
    model.openers = [4]
    assert decode(model, plain.tokens([1], vocabulary=7), DecodeConfig(sample=sample))[0][0].ids == [4, 5]


def test_mmi_without_a_language_model_is_an_error():
    with pytest.raises(UserError, match="mmi-anti"):
        decode(networks("gru").generator, plain.tokens([2]), DecodeConfig(mmi_weight=0.5))


@pytest.mark.parametrize(
    "settings",
    [{"beam": 0}, {"n_best": 10**9}, {"temperature": 0.0}, {"mmi_weight": math.nan}, {"min_length": 99}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        DecodeConfig(**settings)
