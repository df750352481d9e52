"""What only a real GPU can show: the papers' sizes, streams, graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aelfast
from aelfast.kernels import reference
from tests.accuracy import SHAPES, assert_accurate, problem, with_gradients
from tests.gpu.checks import (
    DTYPES,
    check_embedding,
    check_loss,
    check_rollout,
    check_sample,
    check_scan,
    check_topk,
    rollout_inputs,
    run_rollout,
    scan_problem,
)
from tests.ops import subjects

WORDS = 150_000
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@dtypes
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "words", "width"), [(64, WORDS, 300), (320, 100_000, 100)])
def test_sweeps_at_full_size(device, dtype, shape, rows, words, width):
    hidden, weight, embedding, bias = problem(rows, words, 200, width, shape, dtype, device)
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], torch.randint(words, (rows,), device=device), reduction="none")
    check_topk(hidden, weight, bias, 10)
    check_sample(hidden, weight, bias)


@dtypes
@pytest.mark.parametrize(("batch", "steps", "hard"), [(64, 30, False), (256, 6, True)])
def test_rollout_at_full_size(device, dtype, batch, steps, hard):
    inputs, noise = rollout_inputs(batch, steps, WORDS, 200, 300, dtype, device)
    check_rollout(inputs, noise, torch.randint(steps + 1, (batch,), device=device), hard, end_id=3)


@dtypes
def test_scans_at_full_size(device, dtype):
    lengths = sorted(torch.randint(1, 31, (128,)).tolist(), reverse=True)
    check_scan(lengths, 200, dtype, device)
    check_scan(lengths, 256, dtype, device, attention_width=256, positions=40)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_language_models_head_at_full_size(device, dtype):
    hidden, weight, embedding, bias = problem(1500, 50_257, 768, 768, dtype=dtype, device=device)
    check_embedding([hidden, weight, embedding, bias])
    check_loss([hidden, weight, bias], torch.randint(50_257, (1500,), device=device))
    check_topk(hidden, weight, bias, 10)


@pytest.mark.parametrize("kind", ["decoder", "gru", "attention"])
def test_compiled_modules(device, kind):
    subject, x = subjects.Subject(kind).to(device, torch.bfloat16), subjects.rows(5, device, torch.bfloat16)
    compiled = torch.compile(subject, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        subjects.results(subject, x, compiled), subjects.results(subject, x), rtol=0.05, atol=0.05
    )


def test_rows_times_words_past_two_to_the_31(device):
    hidden, weight, embedding, bias = problem(14_400, WORDS, dtype=torch.bfloat16, device=device)
    target, last = torch.randint(WORDS, (14_400,), device=device), slice(-8, None)
    target[:-8] = -100

    def ours(hidden, weight, bias):
        loss = aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias)
        best = aelfast.linear_topk(hidden.detach(), weight.detach(), 5, bias.detach())[0]
        return aelfast.approximate_embedding(hidden, weight, embedding, bias)[last], loss + best[last].mean()

    def formula(hidden, weight, bias):
        logits = reference.logits(hidden[last], weight, bias)
        best = logits.detach().log_softmax(1).topk(5).values
        return logits.softmax(1) @ embedding.to(logits.dtype), F.cross_entropy(
            logits, target[last]
        ) + best.mean()

    inputs = [hidden, weight, bias]
    assert_accurate(
        with_gradients(ours, inputs),
        *(with_gradients(formula, inputs, dtype) for dtype in (None, torch.float64)),
    )


def everything(device, steps=4):
    """Inputs, and a function of their current values that runs every kernel, forward and backward."""
    inputs, noise = rollout_inputs(9, steps, 3000, 200, 300, torch.bfloat16, device)
    scan_inputs, scan, _ = scan_problem([3, 3, 2], 200, torch.bfloat16, device)
    lengths, target = torch.arange(9, device=device) % (steps + 1), torch.arange(9, device=device)
    uniform = torch.rand(9, dtype=torch.float64, device=device)

    def run():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs + scan_inputs]
        state, (weight, embedding, bias) = leaves[1], leaves[6:9]
        results = [
            run_rollout(leaves[:9], noise, lengths, end_id=1)[0],
            *scan(*leaves[9:]),
            aelfast.approximate_embedding(state, weight, embedding, bias),
            aelfast.linear_cross_entropy(state, weight, target, linear_bias=bias),
        ]
        gradients = torch.autograd.grad(sum(result.float().square().sum() for result in results), leaves)
        with torch.no_grad():
            chosen = (
                *aelfast.linear_topk(state, weight, 3, bias),
                *aelfast.linear_sample(state, weight, bias, uniform=uniform),
            )
        return [*(result.detach() for result in results), *gradients, *chosen]

    return inputs + scan_inputs, run


def assert_same(found, wanted):
    assert [
        index for index, pair in enumerate(zip(found, wanted, strict=True)) if not torch.equal(*pair)
    ] == []


@contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def capture(function):
    with side_stream():
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def test_the_same_inputs_give_the_same_bits(device):
    _, run = everything(device)
    first = run()
    for _ in range(20):
        assert_same(run(), first)


def test_a_side_stream_with_no_host_sync(device):
    inputs, run = everything(device)
    wanted, saved = run(), [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    with side_stream():
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would now see zeros.
        for tensor, values in zip(inputs, saved, strict=True):
            tensor.copy_(values)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(found, wanted)


def test_inside_the_callers_graph(device):
    inputs, run = everything(device)
    graph, results = capture(run)
    for _ in range(2):
        for tensor in inputs:
            tensor.mul_(0.75)
        graph.replay()
        assert_same(results, run())


def test_replays_draw_fresh_noise(device):
    decoder = aelfast.nn.AELDecoder(nn.GRUCell(16, 24), nn.Linear(24, 500), nn.Embedding(500, 16), 0.5)
    decoder.to(device, torch.bfloat16)
    first_input, state = (torch.randn(4, width).to(device, torch.bfloat16) for width in (16, 24))
    with torch.no_grad():
        graph, result = capture(lambda: decoder(first_input, state, 3))
    graph.replay()
    first = result.clone()
    graph.replay()
    assert first.isfinite().all() and not result.equal(first)


@pytest.mark.parametrize("own_streams", [False, True])
def test_several_threads(device, own_streams):
    runs = [everything(device, steps)[1] for steps in (4, 4, 5, 6)]
    wanted = [run() for run in runs]
    torch.cuda.synchronize()

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            for _ in range(10):
                found = runs[index]()
                torch.cuda.synchronize()
                assert_same(found, wanted[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, range(4)))


def test_the_graph_cache_is_bounded(device):
    from aelfast.kernels.gpu.extension import module

    inputs, noise = rollout_inputs(2, 140, 100, 16, 16, torch.bfloat16, device)
    lengths = torch.full((2,), 140, device=device)
    outputs = [run_rollout(inputs, noise[:steps], lengths.clamp(max=steps))[0] for steps in range(140, 0, -1)]
    assert module.cached_graphs() == 128
    assert all(output.equal(outputs[0][: len(output)]) for output in outputs)


def test_a_device_that_is_not_current(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    _, run = everything(torch.device("cuda", 1))
    found = run()
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same(found, run())
