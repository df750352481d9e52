"""The Triton sweeps, through the public ops."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import aelfast
from aelfast.kernels import reference
from aelfast.kernels.gpu import blocked, sweeps
from aelfast.kernels.interface import PLAIN, Options, Tables
from tests.accuracy import SHAPES, assert_accurate, error, problem, with_gradients
from tests.gpu.checks import (
    DTYPES,
    check_embedding,
    check_log_probs,
    check_loss,
    check_sample,
    check_topk,
    log_softmaxes,
)

ROW_KERNELS = {"softmax_rows", "softmax_backward_rows", "loss_rows", "summary_rows"}
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.t().contiguous().t(),
    "columns": lambda t: F.pad(t, (0, 6))[..., :-6],
    "unaligned": lambda t: F.pad(t, (1, 2))[..., 1:-2],
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}

both_paths = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)  # Float32 never stays on chip.
on_and_off_chip = pytest.mark.parametrize("width", [32, 520])
each_path = pytest.mark.parametrize(
    ("rows", "width", "dtype", "kernel"),
    [
        (9, 75, torch.bfloat16, "table_tile"),
        (9, 24, torch.float16, "table_tile"),
        (67, 24, torch.bfloat16, "table_sweep"),
        (19, 24, torch.float32, "loss_rows"),
        (5, 520, torch.float16, "loss_rows"),
    ],
    ids=str,
)

# Hypothesis would repeat most of one example's values in the next. With few examples, a seed goes further.
seeds = st.integers(0, 2**32)


def draw_problem(seed, device):
    """Hidden, weight, embedding and perhaps bias. Smaller sizes would make errors noisy."""
    case = random.Random(seed)
    sizes = case.randint(8, 140), case.randint(20, 300), case.randint(8, 260), case.randint(8, 250)
    tensors = problem(*sizes, case.choice(SHAPES), case.choice(DTYPES), device)
    return [case.choice([*LAYOUTS.values()])(tensor) for tensor in tensors][: case.choice([3, 4, 4])]


def targets(rows, words, device):
    target = torch.randint(words, (rows,))
    target[0], target[-1], target[1::5] = 0, words - 1, -100
    return target.to(device)


def all_results(hidden, weight, embedding, bias, target):
    """Every op's outputs, and its gradients for `hidden`, by rows."""
    soft = with_gradients(lambda h: aelfast.approximate_embedding(h, weight, embedding, bias), [hidden])
    loss = with_gradients(
        lambda h: aelfast.linear_cross_entropy(h, weight, target, linear_bias=bias, reduction="none"),
        [hidden],
    )
    uniform = torch.linspace(0.1, 0.9, len(hidden), dtype=torch.float64, device=hidden.device)
    sampled = aelfast.linear_sample(hidden, weight, bias, uniform=uniform)
    return [*soft, *loss, *aelfast.linear_topk(hidden, weight, 3, bias), *sampled]


@settings(max_examples=10)
@given(seed=seeds, temperature=st.sampled_from([1.0, 0.5, 3.0]))
def test_embedding_is_accurate(device, seed, temperature):
    check_embedding(draw_problem(seed, device), temperature)


@settings(max_examples=10)
@given(seed=seeds, reduction=st.sampled_from(["mean", "sum", "none"]), smoothing=st.sampled_from([0.0, 0.1]))
def test_loss_is_accurate(device, seed, reduction, smoothing):
    hidden, weight, _, *bias = draw_problem(seed, device)
    target = targets(len(hidden), len(weight), device)
    check_loss([hidden, weight, *bias], target, reduction=reduction, label_smoothing=smoothing)


@settings(max_examples=8)
@given(seed=seeds, k=st.integers(1, 20))
def test_chosen_words_are_accurate(device, seed, k):
    hidden, weight, _, bias = [*draw_problem(seed, device), None][:4]
    check_topk(hidden[:8], weight, bias, k)
    check_sample(hidden[:8], weight, bias, temperature=0.7)


@each_path
def test_soft_cap_noise_and_temperature(device, launched, rows, width, dtype, kernel):
    hidden, weight, embedding, bias = problem(rows, 150, width, 40, dtype=dtype, device=device)
    shaping = {"temperature": 0.6, "softcap": 5.0}
    check_embedding([hidden, weight, embedding, bias], gumbel=True, **shaping)
    check_loss([hidden, weight, bias], targets(rows, 150, device), **shaping)
    check_topk(hidden[:3], weight, bias, 3, **shaping)
    check_sample(hidden[:3], weight, bias, **shaping)
    assert kernel in launched


@each_path
def test_log_probs(device, launched, monkeypatch, rows, width, dtype, kernel):
    monkeypatch.setattr(blocked, "BLOCK_BYTES", 1)
    monkeypatch.setattr(blocked, "FULL_ROWS", 16)
    hidden, weight, _, bias = problem(rows, 150, width, 8, dtype=dtype, device=device)
    target = targets(rows, 150, device).clamp(min=0)
    check_log_probs([hidden, weight, bias], target)
    check_log_probs([hidden, weight], target, 1, temperature=0.6, softcap=5.0)
    assert kernel.replace("loss", "entropy_backward") in launched


@both_paths
@pytest.mark.parametrize("taken", range(2))
def test_log_probs_of_confident_rows_among_impossible_words(device, dtype, taken):
    hidden, weight, _, bias = problem(6, 300, 64, 8, dtype=dtype, device=device)
    best = torch.arange(6, device=device) * 30 + 140
    hidden, bias[:140] = F.normalize(weight[best]) * 20, -torch.inf
    target = best + torch.arange(6, device=device) % 2 * taken
    ours, exact = (
        with_gradients(lambda h, w, f=function: f(h, w)[taken], [hidden, weight], each)
        for function, each in (
            (lambda h, w: aelfast.linear_log_probs(h, w, target, bias), dtype),
            (lambda h, w: reference.log_probs(h, w, bias, target), torch.float64),
        )
    )
    assert exact[0].abs().max() < 1e-4
    assert all(error(*pair) < max(1e-4, torch.finfo(dtype).eps) for pair in zip(ours, exact, strict=True))


@both_paths
def test_bans_and_the_nucleus(device, launched, dtype):
    hidden, weight, _, bias = problem(3, 300, 24, 8, dtype=dtype, device=device)
    banned = torch.randint(-1, 300, (3, 130)).to(device)
    banned[:, -1] = reference.logits(hidden, weight, bias).argmax(1)
    check_topk(hidden, weight, bias, 3, banned=banned, softcap=5.0)
    check_sample(hidden, weight, bias, banned=banned, top_p=0.9, temperature=2.0)
    assert not aelfast.linear_sample(hidden, weight, bias, top_p=1e-9)[0].any()
    assert "restrict_rows" in launched


@pytest.mark.parametrize("top_p", [0.05, 0.6, 0.999])
def test_the_nucleus_ends_at_the_right_word(device, top_p):
    """The words' probabilities show the mass that was kept. The last row's words tie in fours."""
    logits = torch.randn(4, 200) * torch.tensor([0.01, 1, 8, 2])[:, None]
    logits[3] = logits[3, :50].repeat(4)
    hidden, weight = torch.eye(4, device=device), logits.T.to(device)
    log_probs, ids = aelfast.linear_sample(hidden, weight, top_p=top_p)
    exact = reference.logits(hidden.double(), weight, None, Options(top_p=top_p)).log_softmax(1)
    torch.testing.assert_close(log_probs, exact.gather(1, ids[:, None])[:, 0].float(), rtol=0, atol=5e-6)


def test_odd_sizes_reach_cublas_aligned(device, monkeypatch):
    sizes, multiply = set(), blocked._multiply

    def note(out, left, right, *args, **options):
        sizes.update(*(each.shape for each in (left, right)))
        multiply(out, left, right, *args, **options)

    monkeypatch.setattr(blocked, "_multiply", note)
    hidden, weight, embedding, bias = problem(64, 43, 333, 21, dtype=torch.bfloat16, device=device)
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], targets(64, 43, device))
    assert {size for size in sizes if size % 8} == {43 % 8}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_papers_widths(device, launched, dtype, shape):
    hidden, weight, embedding, bias = problem(shape=shape, dtype=dtype, device=device)
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], targets(5, 1003, device), reduction="none")
    assert launched & ROW_KERNELS == (ROW_KERNELS - {"summary_rows"} if dtype == torch.float32 else set())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths_too_large_to_stay_on_chip(device, launched, monkeypatch, dtype):
    monkeypatch.setattr(blocked, "BLOCK_BYTES", 1)
    monkeypatch.setattr(blocked, "FULL_ROWS", 16)  # The last block has three rows.
    hidden, weight, embedding, bias = problem(19, 151, 1100, 500, dtype=dtype, device=device)
    check_embedding([hidden, weight, embedding, bias], 0.7)
    check_loss([hidden, weight, bias], targets(19, 151, device), label_smoothing=0.1)
    check_topk(hidden, weight, bias, 4)
    check_sample(hidden, weight, bias, temperature=0.7)
    assert launched >= ROW_KERNELS and not any(name.endswith("_sweep") for name in launched)


def test_rows_longer_than_a_row_kernel_reads_at_once(device):
    hidden, weight, embedding, bias = problem(2, 17_001, 320, 320, dtype=torch.bfloat16, device=device)
    bias[16_999] = 5
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], torch.tensor([9000, 16_999], device=device))
    check_topk(hidden.float(), weight.float(), bias.float(), 4)


@pytest.mark.parametrize("width", [64, 768])
def test_large_offset_logits_are_not_rounded(device, width):
    hidden, weight, _, bias = problem(6, 300, width, 8, dtype=torch.bfloat16, device=device)
    hidden[:, 0], weight[:, 0], target = 10, -10, torch.arange(6, device=device)
    losses = aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction="none")
    stock, exact = (-each[target, target] for each in log_softmaxes(hidden, weight, bias))
    assert (losses - exact).abs().max() < 1e-3 and (stock - exact).abs().max() > 0.05


def test_many_splits_of_words_and_of_rows(device, pretend):
    pretend(processors=40)
    check_embedding(problem(6, 2500, 16, 20, "sharp", torch.bfloat16, device))
    hidden, weight, _, bias = problem(200, 30, 16, 20, dtype=torch.bfloat16, device=device)
    check_loss([hidden, weight, bias], targets(200, 30, device))


def test_float32_keeps_the_gradients_of_confident_rows(device):
    hidden, weight, embedding, bias = problem(8, 300, 64, 32, device=device)
    target = torch.arange(8, device=device) * 40
    hidden = F.normalize(weight[target]) * 14
    assert reference.logits(hidden, weight, bias).softmax(1).amax(1).min() > 0.999
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], target)


@pytest.mark.parametrize("words", [1, 2, 3])
@both_paths
def test_tiny_vocabularies_and_one_row(device, words, dtype):
    hidden, weight, embedding, bias = problem(1, words, dtype=dtype, device=device)
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], torch.tensor([words - 1], device=device))
    check_topk(hidden, weight, bias, words)
    check_sample(hidden, weight, bias)


@pytest.mark.parametrize("k", [17, sweeps.MAX_K, sweeps.MAX_K + 1])
@both_paths
def test_large_k(device, k, dtype):
    hidden, weight, _, bias = problem(2, 1003, 24, 8, dtype=dtype, device=device)
    check_topk(hidden, weight, bias, k)


def test_choices_across_batches_of_rows(device, monkeypatch):
    monkeypatch.setattr(sweeps, "SUMMARY_BYTES", 1)
    hidden, weight, _, bias = problem(131, 70, 8, 8, dtype=torch.bfloat16, device=device)
    check_topk(hidden, weight, bias, 1)
    check_sample(hidden, weight, bias)


def test_choices_among_more_tiles_than_are_read_at_once(device):
    hidden, weight, _, bias = problem(4, 66_000, 8, 8, "flat", torch.bfloat16, device)
    bias[[5, 65_990]] = 11
    check_topk(hidden, weight, bias, 4)
    uniform = torch.tensor([0, 0.5, 0.9, 1 - 2**-53], dtype=torch.float64, device=device)
    cumulative = log_softmaxes(hidden, weight, bias)[1].exp().cumsum(1)
    ids = aelfast.linear_sample(hidden, weight, bias, uniform=uniform)[1]
    assert ids[[0, 2, 3]].tolist() == [0, 65_990, 65_999]
    assert abs(cumulative[1, ids[1]] - 0.5) < 2e-5


def test_sampling_reaches_a_very_rare_word(device):
    hidden, weight = torch.zeros(2, 8, device=device), torch.zeros(200, 8, device=device)
    bias = torch.full((200,), -torch.inf, device=device)
    bias[3], bias[150] = 0, -27.631  # 1e-12
    uniform = torch.tensor([1 - 2e-12, 1 - 5e-13], dtype=torch.float64, device=device)
    assert aelfast.linear_sample(hidden, weight, bias, uniform=uniform)[1].tolist() == [3, 150]


@pytest.mark.parametrize("ban", [-torch.inf, -1e30])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_words_but_one_banned(device, dtype, ban):
    hidden, weight, embedding, _ = problem(3, 300, 40, 24, dtype=dtype, device=device)
    bias = torch.full((300,), ban, device=device).to(dtype)
    bias[277] = 0
    target = torch.full((3,), 277, device=device)
    soft, soft_grad, loss, loss_grad, top_probs, top, log_probs, sampled = all_results(
        hidden, weight, embedding, bias, target
    )
    assert soft.equal(embedding[target])
    assert top[:, 0].equal(target) and sampled.equal(target)
    assert not any(zero.any() for zero in (soft_grad, loss, loss_grad, top_probs[:, 0], log_probs))
    assert (top.sort().values.diff() > 0).all() and top.max() < 300 and (top_probs[:, 1:] < -1e29).all()
    gradients = with_gradients(aelfast.approximate_embedding, [hidden, weight, embedding, bias])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_stays_in_its_row(device, dtype):
    hidden, *tables = problem(3, 150, 40, 24, dtype=dtype, device=device)
    target = torch.tensor([5, 6, 7], device=device)
    clean = all_results(hidden, *tables, target)
    hidden[1, 7] = torch.nan
    for before, after in zip(clean, all_results(hidden, *tables, target), strict=True):
        assert after[::2].equal(before[::2])
        assert after[1].isnan().all() if after.is_floating_point() else ((after >= 0) & (after < 150)).all()


@both_paths
def test_ignored_rows_give_zeros_whatever_they_hold(device, dtype):
    hidden, weight, _, bias = problem(3, 150, 40, 24, dtype=dtype, device=device)
    hidden[1], bias[9] = torch.nan, 100
    target, ones = torch.full((3,), -1, device=device), torch.ones(3, device=device)
    loss, lse, gradients = sweeps.cross_entropy(hidden, weight, bias, PLAIN, target, ones, 0.1, [True] * 3)
    assert not any(zero.any() for zero in (loss, lse, *gradients))


@on_and_off_chip
def test_half_precision_loses_no_small_gradient(device, width):
    hidden, weight, _, bias = problem(66, 300, width, 32, dtype=torch.float16, device=device)
    target = targets(66, 300, device).clamp(min=-1)
    weights = torch.full((66,), 2.0**-40, device=device)
    tiny = sweeps.cross_entropy(hidden, weight, bias, PLAIN, target, weights, 0.0, [True] * 3)[2]
    plain = sweeps.cross_entropy(hidden, weight, bias, PLAIN, target, weights * 2.0**56, 0.0, [True] * 3)[2]
    assert all(error(a.double() * 2.0**56, b.double()) < 1e-6 for a, b in zip(tiny, plain, strict=True))


@on_and_off_chip
def test_half_precision_keeps_probabilities_below_its_range(device, width):
    hidden, weight, embedding, bias = problem(5, 300, width, width, "flat", torch.float16, device)
    bias[0], embedding[0] = 18, 0  # What is left has probabilities of 1e-8, and is all of the result.
    tables, grad = Tables(weight, embedding, bias), embedding[1:6] * 4096
    leaf = hidden.double().requires_grad_()
    exact = reference.approximate_embedding(leaf, weight, embedding, bias)
    soft = sweeps.soft_embed(hidden, tables)
    found = sweeps.soft_embed_backward(hidden, tables, soft, grad, [True, False, False, False])[0]
    assert error(soft.expected, exact) < 1e-3
    assert error(found, torch.autograd.grad(exact, leaf, grad.double())[0]) < 1e-3


@pytest.mark.parametrize("rows", [5, 70])
@pytest.mark.parametrize("count", [3, 4])
def test_float32_tables_under_autocast(device, rows, count):
    inputs = problem(rows, 200, device=device)[:count]
    target = targets(rows, 200, device)

    def ours(hidden, weight, embedding, bias=None):
        with torch.autocast(device.type, torch.bfloat16):
            loss = aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction="none")
            return aelfast.approximate_embedding(hidden, weight, embedding, bias), loss

    def formula(hidden, weight, embedding, bias=None):
        logits = reference.logits(hidden, weight, bias)
        return logits.softmax(1) @ embedding, F.cross_entropy(logits, target, reduction="none")

    results = with_gradients(ours, inputs)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * (count + 1)
    assert_accurate(
        results, *(with_gradients(formula, inputs, dtype) for dtype in (torch.bfloat16, torch.float64))
    )


@on_and_off_chip
def test_each_subset_of_gradients_and_no_input_is_written(device, width):
    hidden, weight, embedding, bias = problem(3, 40, width, width, dtype=torch.bfloat16, device=device)
    tables, target = Tables(weight, embedding, bias, Options(0.5)), torch.tensor([1, -1, 39], device=device)
    soft, grad, weights = (
        sweeps.soft_embed(hidden, tables),
        embedding[:3].clone(),
        torch.ones(3, device=device),
    )
    inputs = [hidden, weight, embedding, bias, target, grad, weights, *soft]
    copies = [tensor.clone() for tensor in inputs]
    for count, run in (
        (4, lambda needs: sweeps.soft_embed_backward(hidden, tables, soft, grad, needs)),
        (3, lambda needs: sweeps.cross_entropy(hidden, weight, bias, PLAIN, target, weights, 0.1, needs)[2]),
    ):
        every = run([True] * count)
        for needs in itertools.product([False, True], repeat=count):
            for need, found, wanted in zip(needs, run(needs), every, strict=True):
                assert error(found, wanted.double()) < 1e-6 if need else found is None
    assert all(map(torch.equal, inputs, copies))
