"""Inputs at the edges: each gets torch's result, or a clear error."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import aelfast
from aelfast import kernels
from aelfast.kernels import reference
from tests.accuracy import check_against_formula, error, problem, with_gradients
from tests.ops.subjects import Subject, every_kind, results, rows


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("count", [0, 5])
def test_no_target_counts(device, reduction, count):
    hidden, weight, _, bias = problem(count, device=device)
    options = {"target": torch.full((count,), -100, device=device), "reduction": reduction}
    ours = with_gradients(
        lambda h, w, b: aelfast.linear_cross_entropy(h, w, linear_bias=b, **options), [hidden, weight, bias]
    )
    torch.testing.assert_close(
        ours[0], F.cross_entropy(F.linear(hidden, weight, bias), **options), equal_nan=True
    )
    assert not any(gradient.any() for gradient in ours[1:])


@pytest.mark.parametrize("word", [1003, -1, 2**40])
def test_a_target_outside_the_vocabulary(word):
    hidden, weight, *_ = problem()
    with pytest.raises(IndexError, match=f"target {word} is out of bounds"):
        aelfast.linear_cross_entropy(hidden, weight, torch.tensor([0, 1, word, 3, -100]))


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": 2},
        {"weight": torch.arange(7.0)},
        {"weight": torch.arange(7.0), "label_smoothing": 0.2},
        {"out_features": (2,)},
    ],
)
def test_the_loss_module_is_torchs(options):
    if not hasattr(nn, "LinearCrossEntropyLoss"):
        pytest.skip("this torch has no such module")
    theirs, ours = (
        kind(4, 7, bias=True, **options)
        for kind in (nn.LinearCrossEntropyLoss, aelfast.nn.LinearCrossEntropyLoss)
    )
    ours.load_state_dict(theirs.state_dict())
    hidden, target = torch.randn(9, 4), torch.randint(7, (9, *options.get("out_features", ())))
    torch.testing.assert_close(
        *(with_gradients(lambda h, loss=loss: loss(h, target), [hidden]) for loss in (ours, theirs))
    )


def test_leading_dimensions(device):
    hidden, weight, embedding, _ = problem(6, device=device)
    target = torch.arange(6, device=device)

    def outputs(hidden, target):
        return (
            aelfast.approximate_embedding(hidden, weight, embedding),
            aelfast.linear_cross_entropy(hidden, weight, target, reduction="none"),
            *aelfast.linear_topk(hidden, weight, 2),
            *aelfast.linear_sample(hidden, weight, uniform=target / 6),
        )

    flat = outputs(hidden, target)
    torch.testing.assert_close(
        outputs(hidden.view(2, 3, -1), target.view(2, 3)), [x.unflatten(0, (2, 3)) for x in flat]
    )
    torch.testing.assert_close(outputs(hidden[4], target[4]), [x[4] for x in flat])


@every_kind
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_runs_in_bf16_with_float32_gradients(device, kind, bias):
    subject, x = Subject(kind, bias).to(device), rows(device=device)
    exact = results(subject, x)
    with torch.autocast(device, torch.bfloat16):
        output = subject(x)
    mixed = results(subject, x, lambda _: output)
    if kind in ("embedding", "decoder", "attention"):
        assert output.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 for gradient in mixed[1:])
    assert 0 < error(output, exact[0].double().cpu()) < 0.02
    if kind not in ("topk", "sample"):  # Their words may differ.
        assert all(
            error(*pair) < 0.05 for pair in zip(mixed[1:], (x.double() for x in exact[1:]), strict=True)
        )


def test_fp16_does_not_underflow_before_the_loss_scale(device):
    hidden, weight, _, bias = problem(1920, 1003, 16, dtype=torch.float16, device=device)
    target = torch.randint(1003, (1920,), device=device)
    inputs = [hidden / 64, weight, bias / 2]
    ours = with_gradients(
        lambda h, w, b: aelfast.linear_cross_entropy(h, w, target, linear_bias=b) * 2**16, inputs
    )
    exact = with_gradients(lambda *x: F.cross_entropy(F.linear(*x), target) * 2**16, inputs, torch.float64)
    assert all(error(*pair) < 1e-3 for pair in zip(ours, exact, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("word", [0, 500, 1002])
def test_one_word_left(device, dtype, word):
    hidden, weight, embedding, bias = inputs = problem(dtype=dtype, device=device)
    bias.fill_(-torch.inf)[word] = 0
    output, *gradients = with_gradients(aelfast.approximate_embedding, inputs)
    assert torch.equal(output, embedding[word].expand(5, -1))
    assert all(gradient.isfinite().all() for gradient in gradients)
    target = torch.full((5,), word, device=device)
    losses = with_gradients(
        lambda h, w, b: aelfast.linear_cross_entropy(h, w, target, linear_bias=b), [hidden, weight, bias]
    )
    assert not any(part.abs().max() > 1e-5 or part.isnan().any() for part in losses)
    log_probs, ids = aelfast.linear_topk(hidden, weight, 3, bias)
    assert log_probs.tolist() == [[0, -torch.inf, -torch.inf]] * 5
    assert (ids[:, 0] == word).all() and (ids.sort().values.diff() > 0).all()
    assert (aelfast.linear_sample(hidden, weight, bias)[1] == word).all()


def test_words_masked_with_the_lowest_float(device):
    inputs = problem(device=device)
    inputs[3][:600] = torch.finfo(torch.float32).min
    check_against_formula(aelfast.approximate_embedding, reference.approximate_embedding, inputs)


@pytest.mark.parametrize("words", [1, 2, 3])
@pytest.mark.parametrize("count", [0, 1])
def test_tiny_sizes(device, words, count):
    hidden, weight, _, bias = inputs = problem(count, words, device=device)
    check_against_formula(aelfast.approximate_embedding, reference.approximate_embedding, inputs)
    torch.testing.assert_close(
        aelfast.linear_topk(hidden, weight, words, bias),
        tuple(F.linear(hidden, weight, bias).log_softmax(1).topk(words)),
    )
    assert aelfast.linear_topk(hidden, weight, 0)[1].shape == (count, 0)
    assert aelfast.linear_sample(hidden, weight)[1].shape == (count,)
    with pytest.raises(RuntimeError, match="out of range"):
        aelfast.linear_topk(hidden, weight, words + 1)


@every_kind
def test_no_rows(device, kind):
    subject = Subject(kind).to(device)
    assert not any(gradient.any() for gradient in results(subject, rows(0, device)))


@pytest.mark.parametrize("kind", ["embedding", "losses", "topk", "sample", "decoder", "gru", "attention"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_row(device, kind, dtype):
    subject, x = Subject(kind).to(device, dtype), rows(5, device, dtype)
    clean = results(subject, x)
    x.data[2, 3] = torch.nan
    spoiled = results(subject, x)
    for before, after in zip(clean[:2], spoiled[:2], strict=True):
        assert after[2].isnan().any()
        assert torch.equal(before[[0, 1, 3, 4]], after[[0, 1, 3, 4]])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_ids_stay_in_range_when_logits_are_not_finite(device, value):
    hidden, weight, *_ = problem(device=device)
    hidden[1] = value
    for _, ids in (aelfast.linear_topk(hidden, weight, 4), aelfast.linear_sample(hidden, weight)):
        assert ((ids >= 0) & (ids < len(weight))).all()


def test_only_the_gradients_asked_for_are_made(device, monkeypatch):
    inputs = problem(5, 200, 8, 6, device=device)
    back_end, made = kernels.sweeps(inputs[0]), []
    for name, find in (("soft_embed_backward", lambda x: x), ("cross_entropy", lambda x: x[2])):

        def spy(*args, kernel=getattr(back_end, name), find=find):  # noqa: B008
            result = kernel(*args)
            made.append([part is not None for part in find(result)])
            return result

        monkeypatch.setattr(back_end, name, spy)

    def loss(hidden, weight, bias):
        return aelfast.linear_cross_entropy(hidden, weight, torch.arange(5, device=device), linear_bias=bias)

    for op, tensors in ((aelfast.approximate_embedding, inputs), (loss, [*inputs[:2], inputs[3]])):
        every = torch.autograd.grad(op(*(x.requires_grad_() for x in tensors)).sum(), tensors)
        for needs in list(itertools.product([False, True], repeat=len(tensors)))[1:]:
            leaves = [x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)]
            found = torch.autograd.grad(op(*leaves).sum(), list(itertools.compress(leaves, needs)))
            assert made[-1] == list(needs)
            torch.testing.assert_close(found, list(itertools.compress(every, needs)))
    with torch.no_grad():
        loss(*tensors)
    assert made[-1] == [False] * 3


@every_kind
def test_inputs_are_left_alone_and_a_graph_can_be_used_twice(device, kind):
    subject, x = Subject(kind).to(device), rows(device=device)
    watched = [x, *subject.parameters()]
    before = [tensor.clone() for tensor in watched]
    output = subject(x)
    upstream = torch.randn_like(output)
    kept = upstream.clone()
    first, second = (torch.autograd.grad(output, watched, upstream, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([*watched, upstream, *first], [*before, kept, *second], rtol=0, atol=0)


@every_kind
def test_a_result_can_be_changed_in_place(device, kind):
    subject, x = Subject(kind).to(device), rows(device=device)
    torch.testing.assert_close(
        results(subject, x, lambda x: subject(x).mul_(2)), results(subject, x, lambda x: subject(x) * 2)
    )


@every_kind
def test_new_values_are_used(device, kind):
    subject, twin, x = Subject(kind).to(device), Subject(kind).to(device), rows(device=device)
    old = subject(x)
    for parameter in subject.parameters():
        parameter.data.mul_(1.5)
    twin.load_state_dict(subject.state_dict())
    assert not torch.equal(subject(x), old)
    assert torch.equal(subject(x), twin(x))


def _decoder():
    return Subject("decoder").inner


X, W, E, T = torch.zeros(5, 24), torch.zeros(9, 24), torch.zeros(9, 4), torch.zeros(5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aelfast.approximate_embedding(X, W[:, 1:], E), r"weight has shape \(9, 23\).*hidden"),
        (
            lambda: aelfast.approximate_embedding(X, W, E[1:]),
            r"embedding has shape \(8, 4\), but needs \(9, any\)",
        ),
        (lambda: aelfast.approximate_embedding(X, W, E, T.float()), "bias has shape"),
        (
            lambda: aelfast.approximate_embedding(X, W.half(), E),
            "weight is torch.float16, but hidden is torch.float32",
        ),
        (lambda: aelfast.approximate_embedding(X.bfloat16(), W, E), "weight is torch.float32"),
        (
            lambda: aelfast.approximate_embedding(X, W, E.to("meta")),
            "embedding is on meta, but hidden is on cpu",
        ),
        (lambda: aelfast.approximate_embedding(X.long(), W, E), "hidden must be a floating-point"),
        (lambda: aelfast.approximate_embedding(X, W[:0], E[:0]), "weight .* is empty"),
        (lambda: aelfast.approximate_embedding(X, W, E, temperature=0), "temperature"),
        (lambda: aelfast.linear_cross_entropy(X, W, T[1:]), "target has shape"),
        (lambda: aelfast.linear_cross_entropy(X, W, T.float()), "target must hold integer"),
        (lambda: aelfast.linear_cross_entropy(X, W.double(), T), "linear_weight is torch.float64"),
        (lambda: aelfast.linear_cross_entropy(X, W, T, reduction="avg"), "reduction"),
        (lambda: aelfast.linear_cross_entropy(X, W, T, label_smoothing=2), "label_smoothing"),
        (lambda: aelfast.linear_topk(X, W, -1), "k=-1"),
        (lambda: aelfast.linear_sample(X, W, temperature=torch.nan), "temperature"),
        (lambda: aelfast.nn.GRU(23, 4)(X), "input_size=23"),
        (lambda: aelfast.nn.GRU(24, 4)(X, torch.zeros(1, 5, 4)), "hx has shape"),
        (lambda: aelfast.nn.GRU(24, 4)(X.half()), "weight_ih_l0 is torch.float32"),
        (lambda: aelfast.nn.GRU(24, 4)(PackedSequence(X, torch.tensor([1, 2, 2]))), "batch_sizes"),
        (lambda: aelfast.nn.GRU(24, 4)(PackedSequence(X, torch.tensor([4, 3, 1]))), "batch_sizes"),
        (lambda: _decoder()(X[1:], X, 2), "first_input has shape"),
        (lambda: _decoder()(X, X[:, 1:], 2), "state has shape"),
        (lambda: _decoder()(X, X, 2, T[1:]), "lengths has shape"),
        (lambda: _decoder()(X, X, -1), "steps"),
        (
            lambda: aelfast.nn.AELDecoder(nn.GRUCell(3, 4), nn.Linear(5, 9), nn.Embedding(9, 3)),
            "cell maps 3 to 4",
        ),
        (lambda: aelfast.nn.ApproximateEmbedding(nn.Linear(5, 9), nn.Embedding(8, 3)), "9 words"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rows_times_words_past_two_to_the_31(default_device):
    hidden, weight, embedding, _ = problem(14_400, 150_000, 2, 2, device=default_device)
    target = torch.arange(14_400, device=default_device) * 10
    last = hidden[-3:] @ weight.T
    torch.testing.assert_close(
        aelfast.approximate_embedding(hidden, weight, embedding)[-3:], last.softmax(1) @ embedding
    )
    losses = aelfast.linear_cross_entropy(hidden, weight, target, reduction="none")
    torch.testing.assert_close(losses[-3:], F.cross_entropy(last, target[-3:], reduction="none"))
