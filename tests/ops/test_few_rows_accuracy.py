"""The CPU's kernels for a few rows that train their tables."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import aelfast
from aelfast import kernels
from tests.accuracy import check_against_formula, problem, with_gradients

CASES = [
    (1, torch.bfloat16, "long-tailed"),
    (2, torch.float32, "sharp"),
    (5, torch.float16, "flat"),
    (7, torch.float32, "long-tailed"),
    (8, torch.bfloat16, "sharp"),
]


@pytest.fixture
def kernels_run(monkeypatch):
    """Gives the names of the kernels that have run. Tables of any size gain here."""
    if not kernels.describe("cpu").startswith("native"):
        pytest.skip("needs the native back end")
    monkeypatch.setattr(kernels.rules, "FEW_ROWS_FROM", 0)
    with mock.patch.object(kernels.native.sweeps, "run", wraps=kernels.native.sweeps.run) as run:
        yield lambda: {call.args[0] for call in run.call_args_list}


def inputs(device, rows, dtype, shape):
    if device != "cpu":
        pytest.skip("only a CPU has these kernels")
    return problem(rows, 1103, 37, 19, shape, dtype)


@pytest.mark.parametrize(("rows", "dtype", "shape"), CASES, ids=str)
def test_embedding(device, kernels_run, rows, dtype, shape):
    check_against_formula(
        partial(aelfast.approximate_embedding, temperature=0.8),
        lambda h, w, e, b: (F.linear(h, w, b) / 0.8).softmax(1) @ e,
        inputs(device, rows, dtype, shape),
    )
    assert kernels_run() == {"few_soft_embed", "few_soft_embed_backward"}


@pytest.mark.parametrize(("rows", "dtype", "shape"), CASES, ids=str)
def test_loss(device, kernels_run, rows, dtype, shape):
    hidden, weight, _, bias = inputs(device, rows, dtype, shape)
    target = torch.tensor([1102, 0, 7, 500, 3, 3, 1, 9])[:rows]
    for options in ({"reduction": "none"}, {"ignore_index": 7, "label_smoothing": 0.1}):
        check_against_formula(
            lambda h, w, b, o=options: aelfast.linear_cross_entropy(h, w, target, linear_bias=b, **o),
            lambda h, w, b, o=options: F.cross_entropy(F.linear(h, w, b), target, **o),
            [hidden, weight, bias],
        )
    assert kernels_run() == {"few_cross_entropy"}


def test_a_nan_stays_in_its_row_and_an_ignored_one_counts_for_nothing(device, kernels_run):
    hidden, weight, embedding, _ = inputs(device, 3, torch.float32, "flat")
    hidden[1, 0], target = torch.nan, torch.tensor([4, -100, 5])
    for result in with_gradients(aelfast.approximate_embedding, [hidden, weight, embedding])[:2]:
        assert result.isnan().any(1).tolist() == [False, True, False]
    found = with_gradients(lambda h, w: aelfast.linear_cross_entropy(h, w, target), [hidden, weight])
    assert all(result.isfinite().all() for result in found)
    assert all(name.startswith("few_") for name in kernels_run())


def test_one_row_that_alone_gets_a_gradient(kernels_run, monkeypatch):
    if "avx2" not in kernels.native.instruction_sets():
        pytest.skip("needs AVX2")
    monkeypatch.setenv("AELFAST_ISA", "avx2")
    hidden, weight, embedding, bias = inputs("cpu", 1, torch.float32, "sharp")
    check_against_formula(
        lambda h: aelfast.approximate_embedding(h, weight, embedding, bias),
        lambda h: F.linear(h, weight.to(h), bias.to(h)).softmax(1) @ embedding.to(h),
        [hidden],
    )
    assert kernels_run() == {"few_soft_embed", "few_soft_embed_backward"}


def test_without_gradients_a_row_keeps_the_bits_of_any_batch(kernels_run):
    hidden, weight, embedding, bias = inputs("cpu", 20, torch.float32, "long-tailed")
    embed = partial(
        aelfast.approximate_embedding, weight=weight.requires_grad_(), embedding=embedding, bias=bias
    )
    with torch.no_grad():
        assert embed(hidden[:2]).equal(embed(hidden)[:2])
    assert kernels_run() == {"soft_embed"}
