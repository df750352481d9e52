"""LazyAdam against torch's dense Adam."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from aelfast import kernels
from aelfast.nn import SampledCrossEntropyLoss
from aelfast.optim import LazyAdam, clip_grad_norm_


def sparse_gradients(shape, steps, device="cpu", dtype=torch.float32):
    """Row r has a gradient in about one step of r + 1. Some rows come twice in a step."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        ids = (torch.rand(2, shape[0], generator=generator) < 0.5 / torch.arange(1, shape[0] + 1)).nonzero()[
            :, 1
        ]
        values = torch.randn(len(ids), *shape[1:], generator=generator)
        yield torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=True).to(device, dtype)


def train(kind, gradients, start, **options):
    parameter = nn.Parameter(start.clone())
    optimizer = kind([parameter], lr=0.01, eps=1e-12, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step % 50 + 1) / 50)
    for gradient in gradients:
        parameter.grad = gradient if kind is LazyAdam else gradient.to_dense()
        optimizer.step()
        schedule.step()
    return parameter, optimizer


@pytest.mark.parametrize("shape", [(300,), (300, 37), (40, 2, 16)], ids=str)
def test_it_ends_where_dense_adam_does_under_a_schedule(device, shape, monkeypatch):
    start, gradients = torch.randn(shape).to(device), list(sparse_gradients(shape, 200, device))
    native = mock.Mock(wraps=kernels.native.adam_rows)
    monkeypatch.setattr(kernels.native, "adam_rows", native)
    (lazy, optimizer), (dense, _) = (train(kind, gradients, start) for kind in (LazyAdam, torch.optim.Adam))
    assert not torch.allclose(lazy, dense, atol=1e-3)
    optimizer.catch_up()
    torch.testing.assert_close(lazy, dense, rtol=0, atol=2e-5)
    assert native.called == kernels.describe(device).startswith("native")


@pytest.mark.parametrize(("betas", "steps"), [((0.0, 0.99), 30), ((0.99, 0.999), 1100)])
def test_other_betas_and_long_runs(betas, steps):
    start = torch.randn(200, 3, dtype=torch.float64)
    gradients = list(sparse_gradients(start.shape, steps, dtype=torch.float64))
    lazy, optimizer = train(LazyAdam, gradients, start, betas=betas)
    optimizer.catch_up()
    torch.testing.assert_close(lazy, train(torch.optim.Adam, gradients, start, betas=betas)[0])


def test_dense_gradients_and_a_mix_of_both():
    start, gradients = torch.randn(30, 4), list(sparse_gradients((30, 4), 12))
    expected = train(torch.optim.Adam, gradients, start)[0]
    for dense in (range(12), range(0, 12, 2), range(1, 12, 2)):
        mixed = [g.to_dense() if step in dense else g for step, g in enumerate(gradients)]
        found, optimizer = train(LazyAdam, mixed, start)
        optimizer.catch_up()
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_saved_state_goes_on_to_the_same_bits(dtype):
    gradients = list(sparse_gradients((50, 8), 310, dtype=dtype))
    parameter, optimizer = train(LazyAdam, gradients[:301], torch.randn(50, 8).to(dtype))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(parameter)
    resumed = LazyAdam([twin])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for gradient in gradients[301:]:
        parameter.grad = twin.grad = gradient
        optimizer.step(), resumed.step()
    optimizer.catch_up(), resumed.catch_up()
    assert torch.equal(parameter, twin)


def test_a_graph_that_saved_the_table_notices_the_step():
    table = nn.Parameter(torch.ones(5, 3))
    loss, table.grad = (table * table).sum(), torch.ones(5, 3).to_sparse(1)
    LazyAdam([table]).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_bad_arguments():
    table = nn.Parameter(torch.ones(5, 3))
    with pytest.raises(ValueError, match="betas"):
        LazyAdam([table], betas=(0.99, 0.9))
    table.grad = torch.sparse_coo_tensor([[7]], torch.ones(1, 3), (5, 3), check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        LazyAdam([table]).step()
    assert (table == 1).all()


def test_a_gradient_that_is_sparse_in_both_dimensions():
    start, gradients = torch.randn(30, 4), list(sparse_gradients((30, 4), 3))
    found = train(LazyAdam, [g.to_dense().to_sparse() for g in gradients], start)[0]
    torch.testing.assert_close(found, train(LazyAdam, gradients, start)[0])


@pytest.mark.parametrize("limit", [0.5, 1000.0])
def test_clipping_equals_torchs_on_dense_copies(limit):
    ours, theirs = ([nn.Parameter(torch.zeros(30, 4)) for _ in range(3)] for _ in range(2))
    for index, gradient in enumerate(sparse_gradients((30, 4), 2)):
        ours[index].grad, theirs[index].grad = gradient.to_dense() if index else gradient, gradient.to_dense()
    torch.testing.assert_close(clip_grad_norm_(ours, limit), nn.utils.clip_grad_norm_(theirs, limit))
    torch.testing.assert_close([p.grad.to_dense() for p in ours[:2]], [p.grad for p in theirs[:2]])


class Largest(TorchDispatchMode):
    """The largest dense tensor that an op has made."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        in_rows = op.is_view or op.__name__.startswith(("index_fill_", "index_put_"))
        if isinstance(result, torch.Tensor) and not result.is_sparse and not in_rows:
            self.size = max(self.size, result.numel())
        return result


def test_nothing_in_a_step_passes_over_a_table(device):
    words = 50_000
    embedding, projection = nn.Embedding(words, 4, sparse=True), nn.Linear(4, words)
    projection.weight = embedding.weight
    model = nn.ModuleList([embedding, projection]).to(device)
    loss = SampledCrossEntropyLoss(projection, 1 / torch.arange(1.0, words + 1), samples=100)
    optimizer = LazyAdam(model.parameters())

    def step():
        ids = torch.randint(words, (2, 20), device=device)
        loss(embedding(ids[0]), ids[1]).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with Largest() as largest:
        step()
    assert 100 <= largest.size < 1000
