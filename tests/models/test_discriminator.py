import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.models import plain


def discriminator(windows=(1, 2), length=8):
    sizes = {"windows": tuple(windows), "filters": 5, "head_size": 4, "discriminator_length": length}
    return plain.networks("gru", discriminator=True, **sizes).discriminator


def plain_features(cnn, embedded, lengths):
    """Convolutions over every position of the zero-padded or cut sequences."""
    rows = [
        F.pad(row[:n], (0, 0, 0, cnn.length))[: cnn.length] for row, n in zip(embedded, lengths, strict=True)
    ]
    padded = torch.stack(rows).transpose(1, 2)
    return torch.cat([convolution(padded).relu().amax(2) for convolution in cnn.convolutions], dim=1)


cases = given(
    windows=st.lists(st.integers(1, 4), min_size=1, unique=True),
    length=st.integers(4, 8),
    lengths=st.lists(st.integers(0, 10), min_size=1, max_size=4),
    spare=st.integers(1, 2),
)


@cases
def test_features_and_gradients_are_those_of_fixed_length_padding(windows, length, lengths, spare):
    cnn = discriminator(windows, length).reply_features
    embedded = torch.randn(len(lengths), max(lengths) + spare, 6, requires_grad=True)
    ours, expected = cnn(embedded, torch.tensor(lengths)), plain_features(cnn, embedded, lengths)
    assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    plain.assert_same_gradients(
        (ours * upstream).sum(), (expected * upstream).sum(), [embedded, *cnn.parameters()]
    )


@cases
def test_a_prefix_scores_as_that_prefix_alone(windows, length, lengths, spare):
    model = discriminator(windows, length)
    embedded = torch.randn(len(lengths), max(lengths) + spare, 6, requires_grad=True)
    query, lengths = torch.randn(len(lengths), 5 * len(windows)), torch.tensor(lengths)
    columns = [
        model(query, plain_features(model.reply_features, embedded, [n] * len(lengths))) * (n <= lengths)
        for n in range(1, embedded.shape[1] + 1)
    ]
    ours, expected = model.prefix_logits(query, embedded, lengths), torch.stack(columns, dim=1)
    assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    plain.assert_same_gradients(ours.sum(), expected.sum(), [embedded, *model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_are_float32_under_autocast(dtype):
    model, lengths = discriminator(), torch.tensor([5, 2])
    embedded = torch.randn(2, 5, 6).to(dtype)
    exact = model(
        model.query_features(embedded.float(), lengths), model.reply_features(embedded.float(), lengths)
    )
    with torch.autocast("cpu", torch.bfloat16):
        query = model.query_features(embedded, lengths)
        whole = model(query, model.reply_features(embedded, lengths))
        prefixes = model.prefix_logits(query, embedded, lengths)
    assert_close(whole, exact, rtol=0.05, atol=0.1)
    assert_close(prefixes[[0, 1], lengths - 1], whole, rtol=0.02, atol=0.02)


def test_the_baseline_trains_alone():
    networks = plain.networks("attention", baseline=True)
    rewards = networks.baseline(networks.generator.score(plain.batch("attention")).features)
    rewards.sum().backward()
    assert rewards.shape == (4, 7)
    assert all(parameter.grad is None for parameter in networks.generator.parameters())
    assert all(parameter.grad.any() for parameter in networks.baseline.parameters())
