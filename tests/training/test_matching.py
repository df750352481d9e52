import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aelfast.errors import UserError
from aelfast.runs import Run
from aelfast.text.vocabulary import END, PAD
from aelfast.training import relevance
from aelfast.training.recipe import resolve
from tests.helpers import train_tiny
from tests.training.support import changed, make_stage, records


@pytest.mark.parametrize("parts", [1, 3])
def test_every_reply_of_the_batch_is_a_negative_however_it_is_cut(tmp_path, parts):
    stepper = make_stage(
        tmp_path, "gan-ael", "matcher", {"matcher.word_dropout": 0, "machine.accumulate": parts}
    )
    stage, rows = stepper.stage, np.array([0, 12, 22, 30, 87])
    losses, _ = stepper.add_gradients(stage.phases(0)[0], rows)
    tables = stage.matcher.queries, stage.matcher.replies
    queries, replies = (
        F.normalize((table[side.ids] * (side.ids > 0)[..., None]).sum(1))
        for table, side in zip(tables, stage.pairs.batch(rows), strict=True)
    )
    expected = -(6 * queries @ replies.T).log_softmax(1).diagonal().mean()
    torch.testing.assert_close(losses["loss"], expected)
    assert all(table.grad.is_sparse for table in tables)
    torch.testing.assert_close(
        [table.grad.to_dense() for table in tables], torch.autograd.grad(expected, tables)
    )


def test_the_matcher_learns_pairs_that_share_no_word(tmp_path):
    pairs = [(f"q{letter}", f"r{letter}") for letter in "abcdefghijklmnop"]
    stepper = make_stage(tmp_path, "gan-ael", "matcher", {"text.min_count": 1}, pairs)
    stepper.stage.networks.eval()
    before = stepper.stage.validate(0)["accuracy"]
    stepper.stage.networks.train()
    for step in range(40):
        stepper.step(step, 1.0)
    stepper.catch_up()
    stepper.stage.networks.eval()
    assert before < 0.4 < 0.9 < stepper.stage.validate(40)["accuracy"]


def test_the_matchers_gradient_is_that_of_a_softmax_over_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(relevance, "COMMON_WORDS", 6)
    stage = make_stage(tmp_path, "gan-ael", "ael").stage
    generator, matcher, batch = (
        stage.generator,
        stage.networks.matcher,
        stage.pairs.batch(np.array([0, 12, 87])),
    )
    words, ids = stage.relevance.shortlist([batch]), batch.reply.ids
    assert {*batch.query.ids.flatten().tolist(), *ids.flatten().tolist()} < set(words.tolist())
    found = stage.relevance.cosines(batch, words)

    soft = (
        generator.projection(generator.score(batch).features)[..., words].softmax(2) @ matcher.replies[words]
    )
    vectors = matcher.replies[ids] + (soft - soft.detach()) * (ids != END)[..., None]
    replies = (vectors * (ids != PAD)[..., None]).sum(1)
    expected = torch.cosine_similarity(replies, matcher.encode_queries(batch.query.ids))
    torch.testing.assert_close(found, expected)
    ours, plain = (torch.autograd.grad(each.sum(), generator.cell.weight_hh)[0] for each in (found, expected))
    assert plain.abs().max() > 1e-4
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-6)


def test_the_ael_stage_raises_the_matchers_cosine(tmp_path):
    settings = {
        "ael.adversarial_weight": 0,
        "ael.search_weight": 0,
        "ael.mle_weight": 1e-6,
        "ael.steering": False,
    }
    stepper = make_stage(
        tmp_path, "gan-ael", "ael", settings | {"ael.learning_rate": 0.03, "ael.batch_size": 64}
    )
    # The decoder's state is all that is trained, so it must be able to sway the softmax.
    stepper.stage.generator.projection.weight.data *= 4
    stepper.stage.begin()
    cosines = [stepper.step(step, 1.0).values["cosine"] for step in range(40)]
    assert np.mean(cosines[-5:]) > np.mean(cosines[:5]) + 0.1


def test_from_brings_a_matcher_of_the_same_size_only(tmp_path):
    first = train_tiny(tmp_path, "gan-ael", steps=1, out="first")
    same = train_tiny(tmp_path, "gan-ael", "--from", first, steps=1, out="same")
    wider = train_tiny(tmp_path, "gan-ael", "--from", first, steps=1, settings={"model.matcher_size": 5})
    assert not records(same, "matcher") and not any("matcher" in name for name in changed(first, same))
    assert records(wider, "matcher") and Run.open(wider).weights()["matcher.replies"].shape[1] == 5


def test_reranking_goes_with_the_matchers_stage():
    assert resolve("gan-ael", {}).decoding.best_of
    assert not resolve("gan-ael-paper", {}).decoding.best_of
    assert not resolve("gan-ael", {"stages": ["mle", "ael"]}).decoding.best_of
    with pytest.raises(UserError, match="needs the stage matcher"):
        resolve("seq2seq", {"decoding.best_of": 8})
