"""The four sweeps against float64, on every back end."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import aelfast
from aelfast.kernels import chunked, reference
from aelfast.kernels.interface import Options
from tests.accuracy import check_against_formula, error, problem
from tests.ops.strategies import LAYOUTS, PROBLEMS


def exact_log_probs(hidden, weight, bias, temperature=1.0):
    return (F.linear(hidden.double(), weight.double(), bias.double()) / temperature).log_softmax(-1)


@given(PROBLEMS, LAYOUTS, st.sampled_from([1.0, 0.3, 2.0]), st.booleans())
def test_embedding_and_its_gradients(device, sizes, layout, temperature, biased):
    def ours(*inputs):
        return aelfast.approximate_embedding(*map(layout, inputs), temperature=temperature)

    def formula(hidden, weight, embedding, bias=None):
        return reference.approximate_embedding(hidden, weight, embedding, bias, Options(1 / temperature))

    check_against_formula(ours, formula, problem(**sizes, device=device)[: 3 + biased])


@given(
    PROBLEMS, LAYOUTS, st.sampled_from(["mean", "sum", "none"]), st.sampled_from([0.0, 0.1]), st.booleans()
)
def test_loss_and_its_gradients(device, sizes, layout, reduction, smoothing, biased):
    hidden, weight, _, bias = problem(**sizes, device=device)
    target = torch.randint(
        len(weight), (len(hidden),), generator=torch.Generator().manual_seed(sizes["seed"])
    )
    target[3::4] = -100
    options = {"target": target.to(device), "reduction": reduction, "label_smoothing": smoothing}

    def ours(hidden, weight, bias=None):
        bias = bias if bias is None else layout(bias)
        return aelfast.linear_cross_entropy(layout(hidden), layout(weight), linear_bias=bias, **options)

    check_against_formula(
        ours, lambda *x: F.cross_entropy(F.linear(*x), **options), [hidden, weight, bias][: 2 + biased]
    )


def test_loss_of_a_nearly_certain_model(device):
    hidden, weight, _, bias = problem(rows=40, device=device)
    target = torch.arange(40, device=device)
    hidden = 5 * weight[target] + 0.1 * hidden
    assert F.cross_entropy(F.linear(hidden, weight, bias), target) < 1e-2
    check_against_formula(
        lambda h, w, b: aelfast.linear_cross_entropy(h, w, target, linear_bias=b),
        lambda *x: F.cross_entropy(F.linear(*x), target),
        [hidden, weight, bias],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_papers_vocabulary(default_device, dtype):
    """A long sum in one float32 accumulator would fail here. The rising bias makes every tile a new peak."""
    hidden, weight, embedding, bias = problem(20, 150_000, 40, 24, dtype=dtype, device=default_device)
    for some in (bias, bias.flip(0), bias * 0):
        check_against_formula(
            aelfast.approximate_embedding, reference.approximate_embedding, [hidden, weight, embedding, some]
        )


@pytest.mark.parametrize("rows", [3, 600])
def test_a_language_models_widths(default_device, rows):
    hidden, weight, _, bias = inputs = problem(
        rows, 400, 576, 576, dtype=torch.bfloat16, device=default_device
    )
    target = torch.randint(400, (rows,), device=default_device)
    check_against_formula(aelfast.approximate_embedding, reference.approximate_embedding, inputs)
    check_against_formula(
        lambda h, w, b: aelfast.linear_cross_entropy(h, w, target, linear_bias=b),
        lambda *x: F.cross_entropy(F.linear(*x), target),
        [hidden, weight, bias],
    )


def test_blocks_of_rows_add_up(monkeypatch):
    monkeypatch.setattr(chunked, "BLOCK_LOGITS", 1)
    monkeypatch.setattr("aelfast.kernels.rules.PARTIAL_SUMS", 200)
    inputs, target = problem(30, 200, 8, 5), torch.randint(200, (30,))
    for back_end in ("reference", "auto"):
        monkeypatch.setenv("AELFAST_BACKEND", back_end)
        check_against_formula(aelfast.approximate_embedding, reference.approximate_embedding, inputs)
        check_against_formula(
            lambda h, w: aelfast.linear_cross_entropy(h, w, target),
            lambda h, w: F.cross_entropy(h @ w.T, target),
            inputs[:2],
        )


@given(PROBLEMS, LAYOUTS, st.sampled_from([1, 2, 10, 150, 2000]))
def test_topk_finds_the_best_words(device, sizes, layout, k):
    hidden, weight, _, bias = problem(**sizes, device=device)
    k = min(k, len(weight))
    log_probs, ids = aelfast.linear_topk(layout(hidden), layout(weight), k, layout(bias))
    exact = exact_log_probs(hidden, weight, bias)
    best = exact.topk(k).values.cpu()
    allowed = max(1e-5, 2 * error(F.linear(hidden, weight, bias).log_softmax(1).topk(k).values, best))
    assert error(exact.gather(1, ids), best) <= allowed
    assert error(log_probs, best) <= allowed
    assert (log_probs[:, :-1] >= log_probs[:, 1:]).all()
    assert (ids.sort().values.diff() > 0).all()


@given(PROBLEMS, LAYOUTS, st.sampled_from([1.0, 0.5]))
def test_a_sample_inverts_the_cumulative_probability(device, sizes, layout, temperature):
    hidden, weight, _, bias = problem(**sizes, device=device)
    uniform = torch.linspace(0, 1 - 1e-12, len(hidden), dtype=torch.float64, device=device)
    log_probs, ids = aelfast.linear_sample(
        *map(layout, (hidden, weight, bias)), temperature=temperature, uniform=uniform
    )
    exact = exact_log_probs(hidden, weight, bias, temperature)
    chosen, after = (values.gather(1, ids[:, None])[:, 0] for values in (exact, exact.exp().cumsum(1)))
    assert ((after - chosen.exp() - 1e-4 <= uniform) & (uniform <= after + 1e-4)).all()
    torch.testing.assert_close(log_probs.double(), chosen, rtol=1e-5, atol=1e-4)


def test_samples_pass_chi_squared(device):
    hidden, weight, _, bias = problem(1, 400, 8, device=device)
    weight /= 4
    draws = 80_000
    _, ids = aelfast.linear_sample(
        hidden.expand(draws, -1), weight, bias, generator=torch.Generator().manual_seed(3)
    )
    expected = exact_log_probs(hidden, weight, bias)[0].exp().cpu() * draws
    assert expected.min() > 5
    assert chisquare(ids.bincount(minlength=400).cpu(), expected).pvalue > 0.001


def test_a_word_of_one_in_a_billion_is_drawn_and_a_banned_one_never(device):
    bias = torch.full((1003,), -torch.inf, device=device)
    bias[1], bias[700] = 0.0, math.log(1e-9)
    uniform = torch.tensor([0, 1 - 1.1e-9, 1 - 0.9e-9, 1 - 2**-53], dtype=torch.float64, device=device)
    _, ids = aelfast.linear_sample(
        torch.zeros(4, 8, device=device), torch.ones(1003, 8, device=device), bias, uniform=uniform
    )
    assert ids.tolist() == [1, 1, 700, 700]


def test_sampling_follows_the_seed(device):
    hidden, weight, *_ = problem(50, device=device)

    def draw(seed):
        return aelfast.linear_sample(hidden, weight, generator=torch.Generator(device).manual_seed(seed))[1]

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    torch.manual_seed(1)
    assert torch.equal(aelfast.linear_sample(hidden, weight)[1], draw(1))


def test_chosen_words_log_probabilities_have_gradients(device):
    hidden, weight, _, bias = inputs = problem(device=device)
    del inputs[2]
    uniform = torch.rand(5, dtype=torch.float64, device=device)
    _, ids = aelfast.linear_sample(hidden, weight, bias, temperature=0.5, uniform=uniform)
    check_against_formula(
        lambda h, w, b: (
            aelfast.linear_topk(h, w, 3, b)[0],
            aelfast.linear_sample(h, w, b, temperature=0.5, uniform=uniform)[0],
        ),
        lambda *x: (F.linear(*x).log_softmax(1).topk(3)[0], (2 * F.linear(*x)).log_softmax(1)[range(5), ids]),
        inputs,
    )
