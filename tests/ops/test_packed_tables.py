"""PackedTables as an object: its arguments, its copies, and its ops inside the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import aelfast
from aelfast import kernels
from tests.accuracy import error, with_gradients
from tests.ops.conftest import ALL_SETS
from tests.tables import HIDDEN, make_tables

WORDS = 5003
METHODS = ["approximate_embedding", "cross_entropy", "topk", "sample"]
needs_int8 = pytest.mark.skipif(len(ALL_SETS) < 2, reason="needs an instruction set with 8-bit products")


@pytest.fixture(scope="module")
def parts():
    weight, embedding, bias = make_tables("steep", WORDS)
    return weight, bias, embedding


def call(tables, method, hidden):
    ids = (hidden > 0).sum(-1)
    if method == "cross_entropy":
        return tables.cross_entropy(hidden, ids.where(ids % 3 > 0, -100))
    if method == "approximate_embedding":
        return tables.approximate_embedding(hidden, temperature=0.9)
    return (tables.topk(hidden, 3) if method == "topk" else tables.sample(hidden, uniform=ids / 100))[0]


@needs_int8
@pytest.mark.parametrize(
    ("method", "options", "packed"),
    [
        ("approximate_embedding", {"straight_through": True}, True),
        ("approximate_embedding", {"softcap": 9.0}, False),
        ("approximate_embedding", {"gumbel": True}, False),
        ("cross_entropy", {"softcap": 9.0}, False),
        ("cross_entropy", {"temperature": 0.7}, False),
    ],
)
def test_an_option_is_honoured_by_the_pack_or_by_the_dense_kernels(parts, method, options, packed):
    order = parts[1].argsort(descending=True)  # The pack's own, so that a word gets the same Gumbel noise.
    weight, bias, embedding = (part[order] for part in parts)
    tables, hidden = (
        aelfast.PackedTables(weight, bias, embedding, tolerance=0.003),
        torch.randn(9, HIDDEN) / 3,
    )
    ops = {
        "approximate_embedding": (aelfast.approximate_embedding, {"embedding": embedding, "bias": bias}, {}),
        "cross_entropy": (aelfast.linear_cross_entropy, {"linear_bias": bias}, {"target": torch.arange(9)}),
    }
    op, own, shared = ops[method]

    def results(function):
        torch.manual_seed(1)
        return with_gradients(lambda x: function(x, **shared, **options), [hidden])

    ours, dense = results(getattr(tables, method)), results(lambda x, **more: op(x, weight, **own, **more))
    assert max(error(mine, theirs.double()) for mine, theirs in zip(ours, dense, strict=True)) < 0.003
    assert bool(tables.stats[method].int8) == packed


@pytest.mark.parametrize("tolerance", [0, 0.003])
def test_equals_the_ops_on_any_leading_shape(default_device, parts, tolerance):
    weight, bias, embedding = (part.to(default_device) for part in parts)
    tables = aelfast.PackedTables(weight, bias, embedding, tolerance=tolerance)
    hidden = torch.randn(3, 4, HIDDEN, device=default_device) / 3
    ids = (hidden > 0).sum(-1)
    ops = {
        "approximate_embedding": lambda x: aelfast.approximate_embedding(
            x, weight, embedding, bias, temperature=0.9
        ),
        "cross_entropy": lambda x: aelfast.linear_cross_entropy(
            x, weight, ids.where(ids % 3 > 0, -100), linear_bias=bias
        ),
        "topk": lambda x: aelfast.linear_topk(x, weight, 3, bias)[0],
    }
    for method, op in ops.items():
        found = with_gradients(lambda x, method=method: call(tables, method, x), [hidden])
        for mine, theirs in zip(found, with_gradients(op, [hidden]), strict=True):
            assert mine.shape == theirs.shape and error(mine, theirs.double()) <= max(tolerance, 1e-5), method
    assert all(len(call(tables, method, hidden[:0])) == 0 for method in METHODS if method != "cross_entropy")


@needs_int8
@pytest.mark.parametrize("method", METHODS)
def test_compiles_to_one_graph(parts, method):
    torch.compiler.reset()
    tables = aelfast.PackedTables(*parts, tolerance=0.003)
    compiled = torch.compile(
        lambda x: call(tables, method, x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    hidden = torch.randn(9, HIDDEN) / 3
    found = with_gradients(compiled, [hidden])
    assert tables.stats[method].int8
    torch.testing.assert_close(found, with_gradients(lambda x: call(tables, method, x), [hidden]))


@pytest.mark.parametrize("method", METHODS[:3])
def test_second_derivatives(parts, method):
    def penalty(tolerance):
        hidden = torch.randn(4, HIDDEN, generator=torch.Generator().manual_seed(0)).div(3).requires_grad_()
        result = call(aelfast.PackedTables(*parts, tolerance=tolerance), method, hidden)
        (first,) = torch.autograd.grad(result.sum(), hidden, create_graph=True)
        return torch.autograd.grad(first.square().sum(), hidden)[0]

    assert error(penalty(0.003), penalty(0).double()) < 1e-4


def test_is_a_snapshot_that_can_be_copied_and_cast(parts):
    mine, hidden = [part.clone() for part in parts], torch.randn(4, HIDDEN) / 3
    tables = aelfast.PackedTables(*mine, tolerance=0.003)
    before = tables.approximate_embedding(hidden)
    for part in mine:
        part.neg_()
    for each in (tables, copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))):
        assert each.approximate_embedding(hidden).equal(before)
    assert not tables.state_dict()
    assert error(before, tables.double().approximate_embedding(hidden)) < 0.003


@needs_int8
def test_an_embedding_can_join_later_and_shares_the_rest(parts):
    output, hidden = aelfast.PackedTables(*parts[:2], tolerance=0.003), torch.randn(4, HIDDEN) / 3
    both = output.with_embedding(parts[2])
    assert both.weight.data_ptr() == output.weight.data_ptr()
    assert both.approximate_embedding(hidden).equal(
        aelfast.PackedTables(*parts, tolerance=0.003).approximate_embedding(hidden)
    )
    assert output.stats["approximate_embedding"] == (4, 0)
    with pytest.raises(ValueError, match="without an embedding"):
        output.approximate_embedding(hidden)


def test_tables_that_are_not_finite_stay_exact(parts):
    weight, hidden = parts[0].clone(), torch.ones(2, HIDDEN)
    weight[77, 0] = -torch.inf
    tables = aelfast.PackedTables(weight, parts[1], tolerance=0.003)
    torch.testing.assert_close(
        tables.topk(hidden, 3)[0], F.linear(hidden, weight, parts[1]).log_softmax(1).topk(3)[0]
    )
    assert tables.stats["topk"] == (0, 0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda w, b, e: aelfast.PackedTables(w.clone().requires_grad_()), "weight requires one"),
        (lambda w, b, e: aelfast.PackedTables(w, b[1:]), "bias has shape"),
        (lambda w, b, e: aelfast.PackedTables(w, b, e[1:]), "embedding has shape"),
        (lambda w, b, e: aelfast.PackedTables(w, b, e.half()), "embedding is torch.float16"),
        (lambda w, b, e: aelfast.PackedTables(b), "must be a matrix"),
        (lambda w, b, e: aelfast.PackedTables(w.long()), "floating-point"),
        (lambda w, b, e: aelfast.PackedTables(w, tolerance=-1), "tolerance must be"),
        (lambda w, b, e: aelfast.PackedTables(w, tolerance=torch.nan), "tolerance must be"),
        (lambda w, b, e: aelfast.PackedTables(w).topk(e, 1), "hidden of shape"),
        (lambda w, b, e: aelfast.PackedTables(w).topk(w[:2], WORDS + 1), "out of range"),
        (lambda w, b, e: aelfast.PackedTables(w).sample(w[:2], banned=[WORDS]), "banned has an id"),
        (lambda w, b, e: aelfast.PackedTables(w).cross_entropy(w[:2], b[:2]), "integer word ids"),
    ],
)
def test_bad_arguments_are_named(parts, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(*parts)


@needs_int8
def test_the_trainers_tolerance_follows_the_hardware_and_the_asked_precision(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setenv("AELFAST_ISA", ALL_SETS[1])
    assert [kernels.tolerance(cpu, asked) for asked in ("auto", "float32")] == [0.003, None]
    assert "int8" in kernels.describe_precision(cpu, torch.float32, 0.003)
    monkeypatch.setenv("AELFAST_INT8", "no")
    with pytest.raises(ValueError, match="AELFAST_INT8 must be"):
        kernels.describe_precision(cpu, torch.float32, 0.003)
