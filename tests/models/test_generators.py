import copy

import pytest
import torch
from torch.testing import assert_close

from aelfast.text.batches import Batch
from aelfast.text.vocabulary import END, GO
from tests.models import plain
from tests.models.plain import KINDS, Plain, assert_same_gradients, words_of


def model_of(kind):
    if kind == "language_model":
        return plain.networks("gru", language_model=True).language_model
    return plain.networks(kind).generator


@pytest.mark.parametrize("kind", [*KINDS, "language_model"])
def test_loss_and_its_gradients_follow_the_equations(kind):
    model, batch = model_of(kind), plain.batch(kind)
    rows = [Plain(model, batch.query, row).log_probs(words_of(batch.reply, row)) for row in range(4)]
    loss, count = model.loss(batch)
    assert count == 14
    assert_close(loss, -torch.cat(rows).sum())
    assert_close(model.score(batch).log_probs, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
    assert_same_gradients(loss, -torch.cat(rows).sum(), model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_steps_give_the_teacher_forced_features(kind):
    model, batch = model_of(kind), plain.batch(kind)
    expected = model.score(batch).features
    state, previous = model.start(batch.query), torch.full((4,), GO)
    for step in range(7):
        features, state = model.step(previous, state)
        previous = batch.reply.ids[:, step]
        assert_close(
            features * (step < batch.reply.lengths)[:, None], expected[:, step], rtol=1e-4, atol=1e-4
        )


def plain_soft_reply(row, length, temperature, straight_through, stop_at_end):
    table = row.model.embedding.weight
    x, h, outputs, words = table[GO], row.first, [], []
    while len(words) < length and not (stop_at_end and END in words):
        features, h = row.step(x, h)
        p = (row.logits(features) / temperature).softmax(0)
        x = p @ table
        if straight_through:
            x = table[p.argmax()].detach() + x - x.detach()
        outputs.append(x)
        words.append(int(p.argmax()))
    return outputs, words


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hard", [False, True])
def test_soft_reply_follows_the_equations(kind, hard):
    model, queries, limits = model_of(kind), plain.batch(kind).query, [6, 3, 0, 5]
    with torch.no_grad():
        # Makes the end word the likeliest at the second step of the first row, if not before.
        first = Plain(model, queries, 0)
        second = first.distributions([int(first.distributions([])[0].argmax())])[1]
        model.projection.bias[END] += second.max() - second[END] + 0.05
    ours = model.soft_reply(
        queries, 6, torch.tensor(limits), temperature=0.7, straight_through=hard, stop_at_end=hard
    )
    expected = torch.zeros(4, 6, 6)
    for row, limit in enumerate(limits):
        outputs, words = plain_soft_reply(Plain(model, queries, row), limit, 0.7, hard, hard)
        assert ours.words[row, : ours.lengths[row]].tolist() == words
        for step, output in enumerate(outputs):
            expected[row, step] = output
    assert (ours.lengths[0] < 6) == hard
    assert_close(ours.embeddings, expected, rtol=1e-4, atol=1e-4)
    upstream = torch.randn(4, 6, 6)
    assert_same_gradients((ours.embeddings * upstream).sum(), (expected * upstream).sum(), model.parameters())


@pytest.mark.parametrize("kind", ["gru", "mixed"])
def test_noise_follows_the_seed(kind):
    model, queries = model_of(kind), plain.batch(kind).query

    def noisy(seed):
        torch.manual_seed(seed)
        return model.soft_reply(queries, 3, noise_std=0.3).embeddings

    assert torch.equal(noisy(0), noisy(0))
    assert not torch.allclose(noisy(0), noisy(1))


def test_language_model_loss_is_that_of_the_forward_encoder_and_the_blind_decoder():
    model, batch = model_of("mixed"), plain.batch("mixed")
    terms = []
    for index in range(4):
        row, words = Plain(model, batch.query, index), words_of(batch.query, index)
        features = torch.stack([row.read_out(state, torch.zeros(20)) for state in row.forward])
        terms.append(row.logits(features).log_softmax(1)[range(len(words) - 1), words[1:]])
        row.first, row.memory = torch.zeros(7), torch.zeros(1, 20)
        terms.append(row.log_probs(words_of(batch.reply, index)))
    loss, count = model.language_model_loss(batch)
    assert count == len(torch.cat(terms))
    assert_close(loss, -torch.cat(terms).sum())
    assert_same_gradients(loss, -torch.cat(terms).sum(), model.parameters())


def test_queries_embed_with_their_open_words_spelled():
    model, queries = model_of("mixed"), plain.batch("mixed").query
    assert_close(model.embed_queries(queries)[2], torch.stack(plain.query_vectors(model, queries, 2)))


def test_a_batch_without_open_words_trains():
    model = model_of("mixed")
    batch = Batch(plain.tokens([2, 1], mixed=True), plain.tokens([3, 2]))
    assert len(batch.query.spellings.rows) == 0
    model.loss(batch)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_everything_runs_under_autocast(kind):
    model, batch = model_of(kind), plain.batch(kind)
    exact = model.loss(batch)[0]
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(batch)[0]
        soft = model.soft_reply(batch.query, 4, noise_std=0.3, straight_through=True, stop_at_end=True)
        extra = 0 if kind == "gru" else model.language_model_loss(batch)[0]
    assert_close(loss, exact, rtol=0.03, atol=0)
    (loss + extra + soft.embeddings.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_in_training_only(kind):
    model, batch = plain.networks(kind, dropout=0.3).generator, plain.batch(kind)
    assert model.loss(batch)[0] == model_of(kind).loss(batch)[0]
    assert model.train().loss(batch)[0] != model.eval().loss(batch)[0]


def test_a_copy_ties_its_softmax_to_its_own_table():
    model = copy.deepcopy(model_of("attention"))
    assert model.projection.weight is model.embedding.weight
    assert len({tensor.data_ptr() for tensor in model.state_dict().values()}) == len(model.state_dict())
