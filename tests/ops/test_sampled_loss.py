"""The sampled softmax: its sample, its formula and its gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from aelfast.nn import SampledCrossEntropyLoss
from aelfast.nn.sampled_loss import Sampler, sampled_cross_entropy
from tests.accuracy import check_against_formula, error, problem

WORDS = 1003
ZIPF = 1 / torch.arange(1.0, WORDS + 1)
NONE = torch.zeros(0, dtype=torch.int64)


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=60).filter(any), st.integers(1, 70))
def test_a_sample_has_its_size_and_every_target(counts, samples):
    sampler = Sampler(torch.tensor(counts), samples)
    ids, log_weights = sampler.draw(NONE)
    assert len(ids) == len(ids.unique()) == min(samples, len(counts))
    assert (log_weights >= 0).all() and log_weights.isfinite().all()
    targets = torch.tensor([len(counts) - 1, 0, 0])
    ids, log_weights = sampler.draw(targets)
    assert not log_weights[torch.isin(ids, targets)].any() and torch.isin(targets, ids).all()


def test_every_words_expected_weight_is_one():
    counts = (200 * ZIPF[:120] ** 1.2).floor()[torch.randperm(120)]
    sampler, totals = Sampler(counts, 40), torch.zeros(120)
    for _ in range(4000):
        ids, log_weights = sampler.draw(torch.tensor([5, 77]))
        totals[ids] += log_weights.exp()
    assert not counts.all()
    torch.testing.assert_close(totals / 4000, torch.ones(120), atol=0.12, rtol=0)
    assert totals[counts.argmax()] == totals[5] == 4000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_is_the_cross_entropy_with_weighted_words(device, dtype, reduction):
    hidden, weight, _, bias = problem(70, device=device, dtype=dtype)
    target = torch.randint(WORDS, (70,), device=device)
    candidates = Sampler(ZIPF, 200).draw(target)
    offsets = torch.full((WORDS,), -torch.inf).index_put((candidates.ids,), candidates.log_weights).to(device)
    target[::5] = -100

    def formula(*inputs):
        logits = F.linear(*inputs)
        return F.cross_entropy(logits + offsets.to(logits), target, reduction=reduction)

    check_against_formula(
        lambda *x: sampled_cross_entropy(*x, target, candidates, reduction=reduction, sparse=False),
        formula,
        [hidden, weight, bias],
    )


def make(bias=True, **options):
    hidden, weight, _, prior = problem(64, hidden=32)
    projection = nn.Linear(32, WORDS, bias)
    projection.load_state_dict({"weight": weight / 2} | ({"bias": prior} if bias else {}))
    target = torch.multinomial(ZIPF, 64, True)
    return SampledCrossEntropyLoss(projection, ZIPF, **{"samples": 200} | options), hidden, target


def gradients(module, loss):
    return torch.autograd.grad(loss, list(module.parameters()))


@pytest.mark.parametrize("bias", [False, True])
def test_evaluation_and_a_sample_of_all_words_are_exact(bias):
    module, hidden, target = make(bias, samples=WORDS)
    exact = F.cross_entropy(module.projection(hidden), target)
    torch.testing.assert_close(module(hidden.view(8, 8, 32), target.view(8, 8).int()), exact)
    module.sampler = Sampler(ZIPF, 10)
    assert not torch.isclose(module(hidden, target), exact)
    torch.testing.assert_close(module.eval()(hidden, target), exact)


def test_the_mean_gradient_is_near_the_exact_one():
    module, hidden, target = make()
    exact = gradients(module, F.cross_entropy(module.projection(hidden), target))
    found = [gradients(module, module(hidden, target)) for _ in range(200)]
    for index, truth in enumerate(exact):
        assert all(own[index].is_sparse and own[index]._nnz() <= 264 for own in found)
        mean = torch.stack([own[index].to_dense() for own in found]).mean(0)
        assert error(mean, truth.double()) < 0.02 < error(found[0][index].to_dense(), truth.double())


@pytest.mark.parametrize("autocast", [False, True])
def test_parts_that_share_a_sample_add_up_and_dense_gradients_are_the_same(autocast):
    module, hidden, target = make(reduction="sum")
    candidates = module.draw(target, torch.Generator().manual_seed(1))
    with torch.autocast("cpu", enabled=autocast):
        whole = gradients(module, module(hidden, target, candidates))
        module.sparse = False
        parts = sum(
            module(*part, candidates) for part in zip(hidden.split(40), target.split(40), strict=True)
        )
    for dense, sparse in zip(gradients(module, parts), whole, strict=True):
        assert dense.dtype == torch.float32 and not dense.is_sparse
        assert error(dense, sparse.to_dense().double()) < (0.005 if autocast else 1e-5)


def test_a_pruned_projection_learns():
    module, hidden, target = make()
    prune.l1_unstructured(module.projection, "weight", 0.5)
    module(hidden, target).backward()
    gradient, mask = module.projection.weight_orig.grad, module.projection.weight_mask
    assert gradient.any() and not (gradient * (1 - mask)).any()


def test_no_rows_and_only_ignored_rows():
    module, hidden, target = make(reduction="sum")
    assert module(hidden[:0], target[:0]) == module(hidden, torch.full_like(target, -100)) == 0


def test_bad_input_names_its_cause():
    module, hidden, target = make()
    with pytest.raises(IndexError, match="target 1003 is out of bounds"):
        module(hidden, torch.full_like(target, WORDS))
    with pytest.raises(IndexError, match="not among the candidates"):
        module(hidden, torch.arange(WORDS - 64, WORDS), module.draw(target))
    with pytest.raises(ValueError, match="integer word ids"):
        module(hidden, target.float())
    with pytest.raises(ValueError, match="counts has 1002 words"):
        SampledCrossEntropyLoss(module.projection, ZIPF[1:])
    with pytest.raises(ValueError, match="none negative"):
        SampledCrossEntropyLoss(module.projection, -ZIPF)
    module.projection.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has a hook"):
        module(hidden, target)
