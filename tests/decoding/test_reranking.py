import json
import math
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import aelfast
from aelfast.cli import main
from aelfast.decoding import DecodeConfig, Decoder, decode, reranking
from aelfast.decoding.sampling import sample
from aelfast.errors import UserError
from aelfast.text.vocabulary import END, SPECIALS
from tests.decoding.oracle import allowed, next_scores
from tests.decoding.test_sampling import V, assert_follows, distribution
from tests.helpers import PAIRS, train_tiny
from tests.models import plain

QUERIES = [query for query, _ in PAIRS[::7]]


def networks(words=V):
    return plain.networks("gru", 1, words, language_model=True, matcher=True, matcher_size=6)


@torch.no_grad()
def test_guided_samples_follow_the_boosted_model_and_keep_their_plain_scores():
    models, queries = networks(), plain.tokens([2, 5], vocabulary=V)
    config = DecodeConfig(n_best=1000, temperature=1.5, max_length=3)
    words, boosts = torch.tensor([[4, 6], [7, 5]]), torch.tensor([[2.0, 0.5], [0.0, 3.0]])
    tables = Decoder(models.generator).tables
    found = sample(tables, queries, config, np.random.default_rng(0).spawn(2), (words, boosts))
    for row, samples in enumerate(found):
        scores, gains = (
            next_scores(models, queries, row, config),
            dict(zip(words[row].tolist(), boosts[row].tolist(), strict=True)),
        )

        def guided(ids, scores=scores, gains=gains):
            return [
                s + config.temperature * gains.get(w, 0) * (w not in ids) for w, s in enumerate(scores(ids))
            ]

        assert_follows([reply.ids for reply in samples], distribution(guided, allowed, config))
        unguided = distribution(scores, allowed, config)
        assert all(score == pytest.approx(math.log(unguided[tuple(ids)]), abs=1e-4) for ids, score in samples)


@torch.no_grad()
def test_boosts_follow_their_formula_and_count_each_word_once():
    models, config = networks(200), DecodeConfig()
    ids = torch.tensor([[9, 150, 9, 1, END], [77, END, 0, 0, 0]])
    reranker = reranking.Reranker(Decoder(models.generator).tables, models.matcher)
    vectors, prior = models.matcher.encode_queries(ids), models.generator.projection.bias.log_softmax(0)
    words, boosts = reranker.boosts(ids, vectors, config)
    expected = config.guidance * vectors @ F.normalize(models.matcher.replies).T
    own = torch.zeros(2, 200).scatter(1, ids, 1.0)
    chosen = own.scatter(1, (expected + prior).topk(reranking.MATCHED_WORDS).indices, 1.0)
    expected = (expected - config.copy_weight * prior * own).clamp(min=0) * chosen
    expected[:, :SPECIALS] = 0
    torch.testing.assert_close(torch.zeros(2, 200).scatter_add(1, words, boosts), expected)


@torch.no_grad()
def test_the_ranking_follows_its_formula():
    models, queries = networks(), plain.tokens([6], vocabulary=V)
    config = DecodeConfig(best_of=60, n_best=60, best_of_temperature=3.0, max_length=4, echo_penalty=0.7)
    (found,) = decode(models.generator, queries, config, matcher=models.matcher)
    likelihoods = distribution(
        next_scores(models, queries, 0, config), allowed, replace(config, temperature=3.0)
    )
    query, penalties = queries.ids[0].tolist(), []
    for ids, score in found:
        cosine = torch.cosine_similarity(
            models.matcher.queries[query].sum(0), models.matcher.replies[[*ids, END]].sum(0), 0
        )
        bigrams = list(pairwise(ids))
        penalties.append(sum(gram in [*pairwise(query), *bigrams[:n]] for n, gram in enumerate(bigrams)))
        fluency = math.log(likelihoods[tuple(ids)]) / (len(ids) + 1)
        assert score == pytest.approx(14 * cosine.item() + fluency - 0.7 * penalties[-1], abs=1e-4)
    assert any(penalties) and len({tuple(ids) for ids, _ in found}) == len(found) > 10
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {
        "discriminator.max_steps": 1,
        "ael.max_steps": 1,
        "mle.max_steps": 30,
        "matcher.batch_size": 32,
    }
    return train_tiny(tmp_path_factory.mktemp("reranking"), "gan-ael", steps=60, settings=settings)


def test_a_query_has_one_reply_in_any_batch_and_at_any_time(run):
    bot = aelfast.load(run)
    replies = bot.reply(QUERIES)
    assert bot.decoding.best_of == 32
    assert (
        bot.reply(QUERIES[::-1], batch_size=1)[::-1]
        == replies
        == bot.reply(QUERIES * 2, batch_size=5)[len(QUERIES) :]
    )
    assert [found[0] for found in bot.n_best(QUERIES, 3)] == replies != bot.reply(QUERIES, seed=1)


def test_the_matcher_brings_the_querys_topic_to_a_generator_that_has_not_learnt_it(run):
    bot, asked = aelfast.load(run), [(query, query.split()[-1][:-1]) for query, _ in PAIRS if "like" in query]

    def on_topic(**settings):
        replies = bot.reply([query for query, _ in asked], **settings)
        return np.mean([topic in reply for (_, topic), reply in zip(asked, replies, strict=True)])

    assert on_topic() > 0.6 > 0.3 > on_topic(beam=5)


def test_the_settings_of_another_way_turn_reranking_off(run):
    for settings in (
        {"beam": 5},
        {"temperature": 0.8},
        {"sample": True},
        {"length_bonus": 1.0},
        {"best_of": 0},
    ):
        assert aelfast.load(run, **settings).decoding.best_of == 0
    assert aelfast.load(run, sample=True).reply(QUERIES, best_of=32) == aelfast.load(run).reply(QUERIES)
    with pytest.raises(UserError, match="beam has no effect on reranking"):
        aelfast.load(run, beam=5, best_of=8)
    with pytest.raises(UserError, match="guidance has no effect unless best_of"):
        aelfast.load(run, beam=5).reply(QUERIES, guidance=1.0)
    with pytest.raises(UserError, match="needs a matcher"):
        decode(networks().generator, plain.tokens([2], vocabulary=V), DecodeConfig(best_of=4))


def test_a_run_whose_matcher_is_not_yet_trained_answers_by_its_beam(run, tmp_path):
    file = shutil.copytree(run, tmp_path / "early") / "run.json"
    manifest = json.loads(file.read_text())
    manifest["summary"] |= {"finished": False, "ended": [], "outcomes": []}
    file.write_text(json.dumps(manifest))
    assert aelfast.load(file.parent).reply(QUERIES) == aelfast.load(run).reply(QUERIES, beam=5)


def test_callers_get_each_replys_score(run, tmp_path, capsys):
    (tmp_path / "queries").write_text("hi\n\nbye\n")
    assert main(["generate", str(run), str(tmp_path / "queries"), "--scores"]) == 0
    scored = list(aelfast.load(run).scored(["hi", "", "bye"]))
    assert capsys.readouterr().out.splitlines() == [f"{score:.4f}\t{text}" for text, score in scored]
    assert scored[1] == ("", -math.inf) and math.isfinite(scored[0].score)
