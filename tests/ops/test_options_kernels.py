"""Each option reaches its C++ kernel, is a well-formed op, and is the same on any number of threads."""

from unittest import mock

import pytest
import torch
from torch import nn

import aelfast
from aelfast import kernels
from tests.accuracy import problem, with_gradients
from tests.ops.test_composition import opcheck

WORDS, HIDDEN = 700, 16
SHAPING = {"temperature": 0.7, "softcap": 9.0}


def ids(hidden):
    return torch.arange(len(hidden), device=hidden.device)


def gumbel(hidden, weight, bias):
    return aelfast.approximate_embedding(hidden, weight, weight, bias, gumbel=True, **SHAPING)


def rollout(hidden, weight, bias):
    projection, embedding = nn.Linear(HIDDEN, WORDS), nn.Embedding.from_pretrained(weight.detach())
    decoder = aelfast.nn.AELDecoder(nn.GRUCell(HIDDEN, HIDDEN), projection, embedding, gumbel=True, **SHAPING)
    return decoder.to(hidden.device)(hidden, hidden, 2, 1 + ids(hidden) % 2)


def loss(hidden, weight, bias):
    return aelfast.linear_cross_entropy(hidden, weight, ids(hidden), linear_bias=bias, **SHAPING)


def log_probs(hidden, weight, bias):
    return torch.stack(aelfast.linear_log_probs(hidden, weight, ids(hidden), bias, **SHAPING))


def large_k(hidden, weight, bias):
    return aelfast.linear_topk(hidden, weight, 200, bias, banned=ids(hidden)[:, None], **SHAPING)[0]


def nucleus(hidden, weight, bias):
    return aelfast.linear_sample(hidden, weight, bias, banned=ids(hidden)[:, None], top_p=0.9, **SHAPING)[0]


KERNELS = {
    gumbel: {"soft_embed", "soft_embed_backward"},
    rollout: {"rollout", "rollout_backward"},
    loss: {"cross_entropy"},
    log_probs: {"log_probs", "log_probs_backward"},
    large_k: {"topk", "cross_entropy"},
    nucleus: {"sample_nucleus"},
}
each_option = pytest.mark.parametrize("call", KERNELS)


def inputs(rows, device="cpu"):
    hidden, weight, _, bias = problem(rows, WORDS, HIDDEN, device=device)
    return hidden, weight, bias


@each_option
@pytest.mark.skipif(not kernels.describe("cpu").startswith("native"), reason="needs the native back end")
def test_its_kernels_run(call):
    spy = mock.Mock(wraps=kernels.native.sweeps.run)
    with (
        mock.patch.object(kernels.native.sweeps, "run", spy),
        mock.patch.object(kernels.native.recurrences, "run", spy),
    ):
        with_gradients(call, inputs(20))
    assert {each.args[0] for each in spy.call_args_list} >= KERNELS[call]


@pytest.mark.parametrize("call", [gumbel, rollout, loss, large_k, nucleus])
def test_opcheck(default_device, call):
    hidden, weight, bias = (each.requires_grad_() for each in inputs(5, default_device))
    opcheck(lambda x: call(x, weight, bias), hidden)


@pytest.mark.parametrize(
    ("rows", "room", "saved"), [(7, 400, 7), (323, 400, 323), (323, 100, 64), (7, 60, 0)]
)
def test_log_probs_gives_the_same_bits_from_saved_logits(device, monkeypatch, rows, room, saved):
    if not kernels.describe(device).startswith("native"):
        pytest.skip("only a CPU's kernels save logits")
    hidden, weight, _, bias = problem(rows, WORDS, 128)
    monkeypatch.setattr(kernels.rules, "SAVED_BYTES", 0)
    expected = with_gradients(log_probs, (hidden, weight, bias))
    monkeypatch.setattr(kernels.rules, "SAVED_BYTES", 4 * WORDS * room)
    torch.testing.assert_close(with_gradients(log_probs, (hidden, weight, bias)), expected, rtol=0, atol=0)

    entropy = aelfast.linear_log_probs(hidden.requires_grad_(), weight, ids(hidden))[1]
    entropy.grad_fn.saved_tensors[-1].data.fill_(torch.nan)
    entropy.sum().backward()
    assert hidden.grad.isnan().any(1).tolist() == [True] * saved + [False] * (rows - saved)


def test_saved_logits_pass_opcheck_and_compile_to_one_graph_for_all_row_counts():
    hidden, weight, _, bias = problem(70, WORDS, 128)
    opcheck(lambda x: log_probs(x, weight, bias), hidden.requires_grad_())
    torch.compiler.reset()
    compiled = torch.compile(log_probs, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 70, 130):
        hidden, weight, _, bias = problem(rows, WORDS, 128)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            found = with_gradients(compiled, (hidden, weight, bias))
        torch.testing.assert_close(found, with_gradients(log_probs, (hidden, weight, bias)))


@each_option
def test_any_number_of_threads(call):
    """The rows fill two blocks, and each has its own noise and bans."""
    usual, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            found.append(with_gradients(call, inputs(270)))
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
