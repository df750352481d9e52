"""The accuracy rule on language models' own output layers and hidden states, whose logits are large."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import aelfast
from tests.accuracy import assert_accurate, error, with_gradients
from tests.heads import MODELS, real_head
from tests.ops.test_options_accuracy import log_probs_formula, logits, noise_of

TEMPERATURE = 0.7
# With logits in 16 bits, errors on these heads are several per cent.
BFLOAT16_ERROR = 0.01

each_model = pytest.mark.parametrize("name", MODELS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@cache
def likely_words(name):
    """The head, cut to the text's own words and the 600 likeliest, so that float64 is quick."""
    hidden, weight, target = real_head(name)
    likeliest = F.linear(hidden, weight).softmax(1).sum(0).topk(600).indices
    words, places = torch.cat([target, likeliest]).unique(return_inverse=True)
    return hidden, weight[words], places[: len(target)]


def all_ops(target, uniform, words):
    """By name: ours, and the plain formula on the words that ours chose. Both take hidden and weight."""
    chosen, noise = {}, noise_of(1, target.shape, words, target.device)

    def with_noise(hidden, weight):
        torch.manual_seed(1)
        return aelfast.approximate_embedding(hidden, weight, weight, temperature=TEMPERATURE, gumbel=True)

    def choose(name, log_probs, ids):
        chosen[name] = ids.view(len(ids), -1)
        return log_probs.view(len(ids), -1)

    def log_probs(name, logits):
        return logits.log_softmax(1).gather(1, chosen[name])

    return {
        "embedding": (
            lambda h, w: aelfast.approximate_embedding(h, w, w, temperature=TEMPERATURE),
            lambda h, w: (F.linear(h, w) / TEMPERATURE).softmax(1) @ w,
        ),
        "Gumbel": (
            with_noise,
            lambda h, w: logits(h, w, temperature=TEMPERATURE, noise=noise).softmax(1) @ w,
        ),
        "log p and entropy": (
            lambda h, w: torch.stack(aelfast.linear_log_probs(h, w, target)[:2]),
            lambda h, w: torch.stack(log_probs_formula(h, w, target=target)[:2]),
        ),
        "loss": (
            lambda h, w: aelfast.linear_cross_entropy(h, w, target),
            lambda h, w: F.cross_entropy(F.linear(h, w), target),
        ),
        "losses": (
            lambda h, w: aelfast.linear_cross_entropy(h, w, target, reduction="none"),
            lambda h, w: F.cross_entropy(F.linear(h, w), target, reduction="none"),
        ),
        "top-k": (
            lambda h, w: choose("top-k", *aelfast.linear_topk(h, w, 10)),
            lambda h, w: log_probs("top-k", F.linear(h, w)),
        ),
        "sample": (
            lambda h, w: choose(
                "sample", *aelfast.linear_sample(h, w, temperature=TEMPERATURE, uniform=uniform)
            ),
            lambda h, w: log_probs("sample", F.linear(h, w) / TEMPERATURE),
        ),
    }


def check(head, rows, dtype, device, gradients):
    hidden, weight, target = head
    inputs = [hidden[rows].to(device, dtype), weight.to(device, dtype)]
    wide = [tensor.double() for tensor in inputs]
    uniform = torch.rand(len(inputs[0]), dtype=torch.float64, device=device)
    for label, (ours, formula) in all_ops(target[rows].to(device), uniform, len(weight)).items():
        found, stock, exact = (
            with_gradients(function, tensors) if gradients else [function(*tensors)]
            for function, tensors in ((ours, inputs), (formula, inputs), (formula, wide))
        )
        assert_accurate(found, stock, exact, label)
        assert max(map(error, found, exact)) < BFLOAT16_ERROR, label


@each_model
@each_dtype
@pytest.mark.parametrize("rows", [slice(30, 35), slice(70)], ids=["few", "many"])
@pytest.mark.parametrize("gradients", [False, True])
def test_every_op(device, name, dtype, rows, gradients):
    check(likely_words(name), rows, dtype, device, gradients)


@each_model
@each_dtype
def test_the_whole_vocabulary(default_device, name, dtype):
    check(real_head(name), slice(10, 26), dtype, default_device, gradients=False)


@each_model
def test_log_probs_in_bfloat16_keep_their_digits(default_device, name):
    """docs/api.md quotes what this prints."""
    hidden, weight, target = (each.to(default_device) for each in real_head(name))
    rounded = hidden.bfloat16(), weight.bfloat16()

    def of_target(scores):
        return scores.log_softmax(1)[range(len(target)), target]

    exact = of_target(F.linear(*(each.double() for each in rounded)))
    ours, stock, unrounded = (
        float((found - exact).abs().max())
        for found in (
            aelfast.linear_log_probs(*rounded, target)[0],
            of_target(F.linear(*rounded).float()),
            of_target(F.linear(hidden, weight)),
        )
    )
    print(f"{name}, {len(target)} tokens: ours {ours:.1e}, stock {stock:.1e}, float32 inputs {unrounded:.1e}")
    assert ours < 1e-3 and stock > 100 * ours
