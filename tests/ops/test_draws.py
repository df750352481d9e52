"""Gumbel noise, bans, top-k and top-p: which words are chosen, and how often."""

import pytest
import torch
from hypothesis import given
from scipy import stats

import aelfast
from aelfast.kernels import reference
from aelfast.ops._options import gumbel_seeds
from tests.accuracy import check_against_formula, error, problem
from tests.ops.strategies import LAYOUTS, PROBLEMS, spread
from tests.ops.test_options_accuracy import logits, shaping_of

CPU = torch.device("cpu")
CHOOSING = spread(
    temperature=[1.0, 0.5, 2.0],
    softcap=[None, None, 20.0],
    bans=[0, 1, 7, 400],
    k=[1, 3, 70, 500, 2000],
    top_k=[0, 0, 0, 1, 5, 100],
    top_p=[1.0, 0.95, 0.5, 1e-3],
)


def bans(hidden, weight, bias, count):
    """Each row's best word, then random ones with repeats and gaps. Word 1 is always allowed."""
    banned = torch.randint(len(weight), (len(hidden), count), device=hidden.device)
    banned[:, :1] = logits(hidden, weight, bias).argmax(1, keepdim=True)
    return banned.masked_fill((banned == 1) | (banned % 5 == 4), -1)


def allowed(scores, banned):
    words = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(torch.stack([torch.isin(words, row) for row in banned]), -torch.inf)


def truncated(scores, top_k, top_p):
    """As in Hugging Face's TopKLogitsWarper, and then its TopPLogitsWarper."""
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(min(top_k, scores.shape[1]))[0][:, -1:], -torch.inf)
    rising, order = scores.sort()
    dropped = rising.softmax(1).cumsum(1) <= 1 - top_p
    return scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


@given(PROBLEMS, LAYOUTS, CHOOSING)
def test_topk(device, sizes, layout, drawn):
    hidden, weight, _, bias = problem(**sizes, device=device)
    banned, shaping, k = (
        bans(hidden, weight, bias, drawn["bans"]),
        shaping_of(drawn),
        min(drawn["k"], len(weight)),
    )
    log_probs, ids = aelfast.linear_topk(
        hidden, weight, k, bias, banned=layout(banned.float()).long(), **shaping
    )
    exact = allowed(logits(hidden.double(), weight.double(), bias.double(), **shaping), banned).log_softmax(1)
    stock = allowed(logits(hidden, weight, bias, **shaping), banned).log_softmax(1).topk(k).values
    best = exact.topk(k).values
    possible = best.isfinite()
    assert torch.equal(log_probs.isfinite(), possible)
    limit = max(1e-5, 2 * error(stock[possible], best[possible].cpu()))
    for found in (log_probs, exact.gather(1, ids)):
        assert error(found[possible], best[possible].cpu()) <= limit
    assert (log_probs[:, :-1] >= log_probs[:, 1:]).all()
    assert (ids.sort().values.diff() > 0).all()


@given(PROBLEMS, CHOOSING)
def test_a_sample_inverts_the_cumulative_probability_of_the_words_kept(device, sizes, drawn):
    hidden, weight, _, bias = problem(**sizes, device=device)
    banned, top_k, top_p = bans(hidden, weight, bias, drawn["bans"]), drawn["top_k"], drawn["top_p"]
    uniform = torch.linspace(0, 1 - 1e-12, len(hidden), dtype=torch.float64, device=device)
    log_probs, ids = aelfast.linear_sample(
        hidden, weight, bias, banned=banned, top_k=top_k, top_p=top_p, uniform=uniform, **shaping_of(drawn)
    )
    scores = allowed(logits(hidden.double(), weight.double(), bias.double(), **shaping_of(drawn)), banned)
    assert scores.gather(1, ids[:, None]).isfinite().all()
    if 0 < top_k < len(weight):  # These words are taken best first.
        scores, order = scores.sort(descending=True)
        ids = (order == ids[:, None]).int().argmax(1)
    exact = truncated(scores, top_k, top_p).log_softmax(1)
    chosen, after = (values.gather(1, ids[:, None])[:, 0] for values in (exact, exact.exp().cumsum(1)))
    right = (after - chosen.exp() - 1e-4 <= uniform) & (uniform <= after + 1e-4)
    # A near-tie at the edge of the words kept may fall either way.
    assert (~(right & ((log_probs - chosen).abs() < 2e-4))).sum() <= len(hidden) // 30


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.9), (100, 1.0), (100, 0.9)])
def test_samples_pass_chi_squared(device, top_k, top_p):
    hidden, weight, _, bias = problem(1, 200, 8, device=device)
    draws, banned = 20_000, torch.tensor([[0, -1, 170]], device=device)
    options = {"banned": banned.expand(draws, -1), "top_k": top_k, "top_p": top_p, "temperature": 4.0}
    counts = aelfast.linear_sample(hidden.expand(draws, -1), weight, bias, **options)[1].bincount(
        minlength=200
    )
    scores = allowed(logits(hidden, weight, bias, temperature=4.0).double(), banned)
    expected = truncated(scores, top_k, top_p).softmax(1)[0] * draws
    kept = expected > 0
    assert expected[kept].min() > 5 and not counts[~kept].any()
    assert stats.chisquare(counts[kept].cpu(), expected[kept].cpu()).pvalue > 0.001


def test_words_that_tie_with_the_last_of_the_nucleus_stay(device):
    bias = torch.tensor([0.0] * 400 + [-5.0] * 100, device=device)
    uniform = torch.tensor([0, 1 - 1e-9], dtype=torch.float64, device=device)
    zeros = torch.zeros(500, 8, device=device)
    log_probs, ids = aelfast.linear_sample(zeros[:2], zeros, bias, top_p=0.1, uniform=uniform)
    assert ids.tolist() == [0, 399]
    assert log_probs.exp().tolist() == pytest.approx([1 / 400] * 2)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.8), (20, 0.8)])
def test_chosen_words_have_gradients(device, top_k, top_p):
    hidden, weight, _, bias = problem(device=device)
    banned, uniform = bans(hidden, weight, bias, 7), torch.rand(5, dtype=torch.float64, device=device)
    shaping = {"temperature": 0.5, "softcap": 8.0}

    def draw(*inputs):
        return aelfast.linear_sample(
            *inputs, banned=banned, top_k=top_k, top_p=top_p, uniform=uniform, **shaping
        )

    def formula(*inputs):
        scores = allowed(logits(*inputs, **shaping), banned)
        return scores.log_softmax(1).topk(3)[0], truncated(scores, top_k, top_p).log_softmax(1)[range(5), ids]

    ids = draw(hidden, weight, bias)[1]
    check_against_formula(
        lambda h, w, b: (aelfast.linear_topk(h, w, 3, b, banned=banned, **shaping)[0], draw(h, w, b)[0]),
        formula,
        [hidden, weight, bias],
    )


@pytest.mark.parametrize("softcap", [None, 8.0])
def test_packed_tables_take_the_options_by_word_id(softcap):
    hidden, weight, _, bias = problem(5, 6000, 40, dtype=torch.bfloat16)
    bias = bias[torch.randperm(6000)]
    tables, shared = aelfast.PackedTables(weight, bias), logits(hidden, weight, bias).argmax(1)
    for banned, each in ((bans(hidden, weight, bias, 7),) * 2, (shared.tolist(), shared.expand(5, -1))):
        expected = aelfast.linear_topk(hidden, weight, 3, bias, temperature=0.5, softcap=softcap, banned=each)
        torch.testing.assert_close(
            tables.topk(hidden, 3, temperature=0.5, softcap=softcap, banned=banned), expected
        )
        for greedy in ({"top_k": 1}, {"top_p": 1e-6}):
            assert torch.equal(
                tables.sample(hidden, softcap=softcap, banned=banned, **greedy)[1], expected[1][:, 0]
            )


def test_straight_through_gumbel_draws_from_the_softmax(device):
    hidden, weight, _, bias = problem(1, 200, 8, device=device)
    draws, ids = 40_000, torch.arange(200.0, device=device)[:, None]
    words = aelfast.approximate_embedding(
        hidden.expand(draws, -1), weight / 4, ids, bias, temperature=0.3, gumbel=True, straight_through=True
    )
    expected = logits(hidden, weight / 4, bias).double().softmax(1)[0].cpu() * draws
    assert expected.min() > 5
    assert stats.chisquare(words[:, 0].long().bincount(minlength=200).cpu(), expected).pvalue > 0.001


def test_gumbel_noise_follows_the_seed(device):
    inputs = problem(device=device)

    def twice(seed):
        torch.manual_seed(seed)
        return [aelfast.approximate_embedding(*inputs, gumbel=True) for _ in range(2)]

    first, second = twice(1)
    assert all(map(torch.equal, twice(1), (first, second)))
    assert not torch.equal(first, second) and not torch.equal(first, twice(2)[0])


def test_the_noise_is_gumbel_and_independent_between_rows_and_words():
    noise = reference.gumbel(gumbel_seeds((512,), CPU), 2048, torch.float64)
    assert stats.kstest(noise.flatten()[::3], "gumbel_r").pvalue > 0.001
    # The largest of n is Gumbel again, shifted by log n. This tries the upper tail.
    assert stats.kstest(noise.amax(1), "gumbel_r", (torch.tensor(2048).log(),)).pvalue > 0.001
    cells = ((-(-noise).exp()).exp() * 32).long()
    pairs = [
        (cells[:, : lag * (2048 // lag // 2) * 2].reshape(-1, 2, lag)).unbind(1) for lag in (1, 2, 16, 987)
    ]
    for first, second in [*pairs, (cells[::2], cells[1::2])]:
        assert stats.chisquare((first * 32 + second).flatten().bincount(minlength=1024)).pvalue > 0.001


def test_the_noise_reaches_far_into_the_upper_tail():
    """A float32 uniform near 1, from which F.gumbel_softmax's noise may come, stops at 16.6."""
    extremes = reference.gumbel(torch.tensor([0, 0x68ECDDD900000000]), 1, torch.float32)[:, 0]
    assert extremes.tolist() == pytest.approx([22.18, -2.81], abs=0.01)
