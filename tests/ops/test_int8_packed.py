"""PackedTables keep their tolerance: by both methods, on every 8-bit instruction set, and on any tables."""

import pytest
import torch
import torch.nn.functional as F

import aelfast
from aelfast import kernels
from tests.accuracy import assert_accurate, error, with_gradients
from tests.heads import MODELS, real_head
from tests.ops.conftest import ALL_SETS
from tests.tables import HIDDEN, KINDS, make_tables

TOLERANCE = 0.003
FIRST_AND_LAST = list(dict.fromkeys(ALL_SETS[1:2] + ALL_SETS[-1:]))
pytestmark = pytest.mark.skipif(len(ALL_SETS) < 2, reason="needs an instruction set with 8-bit products")


def like_a_language_model(words=6011, hidden=70, rows=11):
    """Rows, and a head with no bias. The words' frequencies lie along a feature that dwarfs the others."""
    weight, states = torch.randn(words, hidden) / hidden**0.5, torch.randn(rows, hidden) * 2
    weight[:, 3], states[:, 3] = -2.5 * torch.arange(1.0, words + 1).log()[torch.randperm(words)] / 150, 150
    return states, weight


def formulas(weight, embedding, bias, target):
    """The plain ops, in the dtype of their rows."""

    def log_probs(x):
        return F.linear(x, weight.to(x), None if bias is None else bias.to(x)).log_softmax(1)

    return (
        log_probs,
        lambda x: log_probs(x).exp() @ embedding.to(x),
        lambda x: F.nll_loss(log_probs(x), target, reduction="none"),
    )


def check_tolerance(hidden, weight, embedding, bias, tolerance=TOLERANCE):
    """Of every op. Returns the tables' stats."""
    tables = aelfast.PackedTables(weight, bias, embedding, tolerance=tolerance)
    exact = formulas(weight, embedding, bias, None)[0](hidden.double())
    target = exact.exp().multinomial(1)[:, 0]
    ours = tables.approximate_embedding, lambda x: tables.cross_entropy(x, target, reduction="none")
    for op, formula in zip(ours, formulas(weight, embedding, bias, target)[1:], strict=True):
        errors = list(
            map(error, with_gradients(op, [hidden]), with_gradients(formula, [hidden], torch.float64))
        )
        assert max(errors) <= tolerance, errors

    log_probs, ids = tables.topk(hidden, 7)
    torch.testing.assert_close(exact.gather(1, ids), exact.topk(7).values, rtol=1e-5, atol=1e-3)
    drawn, words = tables.sample(hidden)
    # An error in a log-probability is the relative one in the probability.
    for gaps in (log_probs - exact.gather(1, ids), drawn - exact.gather(1, words[:, None])[:, 0]):
        assert gaps.square().mean().sqrt() <= tolerance
    return tables.stats


def assert_no_fallback(stats):
    assert all(paths.int8 and not paths.fallback for paths in stats.values()), stats


def test_tiles_in_float32(int8_set):
    weight, embedding, bias = make_tables("steep", 6011)
    assert_no_fallback(check_tolerance(torch.randn(11, HIDDEN) / 3, weight, embedding, bias))


@pytest.mark.parametrize("tied", [False, True])
def test_importance_sampling_in_float32(int8_set, tied):
    hidden, weight = like_a_language_model()
    assert_no_fallback(
        check_tolerance(hidden, weight, weight if tied else torch.randn(len(weight), 37), None)
    )


def test_a_gradient_that_is_too_fine_for_a_few_rows_sample_falls_back_alone(int8_set):
    """The upstream gradient meets only the rare words' embeddings, of which few are drawn."""
    hidden, weight = like_a_language_model(rows=3)
    embedding = torch.randn(len(weight), 8)
    embedding[weight[:, 3] > weight[:, 3].median(), 0] = 0
    tables = aelfast.PackedTables(weight, None, embedding, tolerance=TOLERANCE)
    ours, plain = tables.approximate_embedding, formulas(weight, embedding, None, None)[1]
    found = with_gradients(lambda x: ours(x)[:, 0], [hidden])[1]
    assert error(found, with_gradients(lambda x: plain(x)[:, 0], [hidden], torch.float64)[1]) < TOLERANCE
    assert tables.stats["approximate_embedding"] == (3, 3)


def test_rows_too_wide_for_one_pass_of_the_tile_registers(int8_set):
    hidden, weight = like_a_language_model(5003, 1030, 2)
    tables = aelfast.PackedTables(weight.bfloat16())
    assert tables.topk(hidden, 3)[1].equal(
        F.linear(hidden.bfloat16().float(), tables.weight.float()).topk(3)[1]
    )
    assert tables.stats["topk"] == (2, 0)


@pytest.mark.parametrize("used_on", FIRST_AND_LAST)
@pytest.mark.parametrize("packed_on", FIRST_AND_LAST)
def test_the_largest_bytes_do_not_overflow_wherever_they_were_packed(monkeypatch, packed_on, used_on):
    """Every feature of a row or a word has the same size and sign, so each sum is as large as can be."""
    weight, hidden = torch.randn(6011, 1).expand(-1, 70) / 70, torch.tensor([[1.0], [-1.0]]).expand(-1, 70)
    bias = -torch.arange(1.0, 6012).log()
    monkeypatch.setenv("AELFAST_ISA", packed_on)
    tables = aelfast.PackedTables(weight, bias, tolerance=TOLERANCE)
    monkeypatch.setenv("AELFAST_ISA", used_on)
    exact = F.linear(hidden, weight, bias).log_softmax(1).topk(3)
    torch.testing.assert_close(tables.topk(hidden, 3), tuple(exact), rtol=0, atol=TOLERANCE)
    assert tables.stats["topk"] == (2, 0)


def test_a_nan_stays_in_its_row_without_a_bias(int8_set):
    hidden, weight = like_a_language_model(rows=3)
    hidden[1, 0], tables = torch.nan, aelfast.PackedTables(weight, None, weight, tolerance=TOLERANCE)
    chosen = tables.topk(hidden, 2), tables.sample(hidden)
    assert all(0 <= word < len(weight) for _, ids in chosen for word in ids.flatten().tolist())
    for result in (chosen[0][0], chosen[1][0], *with_gradients(tables.approximate_embedding, [hidden])):
        assert result.isnan().view(3, -1).any(1).tolist() == [False, True, False]
    assert tables.stats["topk"] == tables.stats["sample"] == (2, 1)


@pytest.mark.parametrize("name", FIRST_AND_LAST)
@pytest.mark.parametrize("method", ["tiles", "importance sampling"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_tolerance_on_any_tables(monkeypatch, name, method, kind):
    monkeypatch.setenv("AELFAST_ISA", name)
    weight, embedding, bias = make_tables(kind, 14_001)
    hidden = torch.randn(24, HIDDEN) / 2
    if (
        method == "importance sampling"
    ):  # The bias moves into the weight. A steeper one leaves few likely words.
        weight[:, -1], hidden[:, -1], bias = bias.clamp(min=-50) * 1.6 / 20, 20, None
    stats = check_tolerance(hidden, weight, embedding, bias)
    assert all(map(sum, stats.values()))
    if kind == "steep":
        assert_no_fallback(stats)


@pytest.mark.parametrize("name", MODELS)
def test_real_heads(name):
    hidden, weight, target = real_head(name)
    hidden, weight, target = hidden[10:26].bfloat16(), weight.bfloat16(), target[10:26]
    tables, wide = aelfast.PackedTables(weight, None, weight), weight.double()
    ours = tables.approximate_embedding, lambda x: tables.cross_entropy(x, target, reduction="none")
    stock, exact = (formulas(each, each, None, target) for each in (weight, wide))
    for op, *plain in zip(ours, stock[1:], exact[1:], strict=True):
        found, truth = with_gradients(op, [hidden]), with_gradients(plain[1], [hidden], torch.float64)
        assert_accurate(found, with_gradients(plain[0], [hidden]), truth)
        assert error(found[0], truth[0]) < 0.006 and error(found[1], truth[1]) < 0.014
    log_probs, ids = tables.topk(hidden, 10)
    best = exact[0](hidden.double()).topk(10)
    assert ids.equal(best.indices)
    torch.testing.assert_close(log_probs.double(), best.values, rtol=0, atol=0.006)
    alone = tables.topk(hidden[5:6], 10)
    assert alone[0].equal(log_probs[5:6]) and alone[1].equal(ids[5:6])
    tables.sample(hidden)
    assert_no_fallback(tables.stats)


def test_samples_without_a_bias_follow_the_softmax():
    """Words far under the threshold, which most draws leave out, come as often as they should."""
    hidden, weight = like_a_language_model(rows=1)
    hidden[:, 3] = 70
    tables, draws = aelfast.PackedTables(weight, tolerance=0.02), 6000
    expected, order = (F.linear(hidden, weight)[0].softmax(0) * draws).sort(descending=True)
    counts = tables.sample(hidden.expand(draws, -1))[1].bincount(minlength=len(weight))[order]
    for some in (slice(1), slice(1, 10), slice(10, 100), slice(100, 1000), slice(1000, None)):
        assert abs(counts[some].sum() - expected[some].sum()) < 4 * expected[some].sum() ** 0.5
    distinct = (1 - (-expected[1000:]).exp()).sum()
    assert distinct > 100 and abs(counts[1000:].count_nonzero() - distinct) < 4 * distinct**0.5
    assert tables.stats["sample"] == (draws, 0)


@pytest.mark.parametrize("how", ["tolerance", "dtype", "setting", "setting after packing"])
def test_exact_tables(monkeypatch, how):
    weight, embedding, bias = make_tables("steep", 6011)
    hidden, tolerance = torch.randn(5, HIDDEN), {"tolerance": 0, "dtype": None}.get(how, TOLERANCE)
    monkeypatch.setenv("AELFAST_INT8", "0" if how == "setting" else "")
    tables = aelfast.PackedTables(weight, bias, embedding, tolerance=tolerance)
    monkeypatch.setenv("AELFAST_INT8", "0" if "setting" in how else "")
    dense = aelfast.approximate_embedding(hidden, weight, embedding, bias)
    assert error(tables.approximate_embedding(hidden), dense.double()) < 1e-6
    assert not any(map(sum, tables.stats.values()))
    assert "int8" not in kernels.describe_precision(hidden.device, hidden.dtype, tolerance)
