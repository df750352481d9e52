"""PackedTables: on language models' heads and hidden states, without bfloat16, and against ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import aelfast
from aelfast import kernels
from benchmarks import stock
from benchmarks.harness import Contest
from benchmarks.inputs import Shape, cases, forward_and_backward, tables
from tests.heads import MASKED_MODEL, MODELS, head_and_states

HEADS = dict(zip(("GPT-2", "SmolLM2", "XLM-R"), (*MODELS, MASKED_MODEL), strict=True))
SECONDS_A_RACE = 1.5


def _pack(contest: Contest, *parts: Any) -> aelfast.PackedTables:
    tolerance = kernels.tolerance(contest.device)
    if not kernels.takes_pack(parts[0], tolerance):
        pytest.skip("a pack is an exact copy here")
    return aelfast.PackedTables(*parts, tolerance=tolerance)


@pytest.mark.parametrize("op", ["embedding", "top 10", "sample"])
@pytest.mark.parametrize("rows", [1, 8, 64], ids="{} rows".format)
@pytest.mark.parametrize("model", HEADS)
def test_packed_head(contest: Contest, model: str, rows: int, op: str) -> None:
    """Rows differ in cost, so a timed call is 4 batches from different parts of the text."""
    head, states, _ = head_and_states(HEADS[model])
    weight, bias = (
        each if each is None else each.to(contest.device, contest.dtype) for each in (head.weight, head.bias)
    )
    packed, starts = _pack(contest, weight, bias, weight), torch.linspace(1, len(states) - rows, 4).long()
    batches = [states[start : start + rows].to(weight, copy=True) for start in starts]

    def work(function: Callable[..., Any], *rest: Any) -> Callable[[], object]:
        calls = [
            forward_and_backward(function, [x, *rest], [x])
            if op == "embedding"
            else partial(function, x, *rest)
            for x in batches
        ]
        return lambda: [call() for call in calls]

    ours, rivals, arguments = {
        "embedding": (work(packed.approximate_embedding), stock.embedders, (weight, weight, bias)),
        "top 10": (work(partial(packed.topk, k=10)), stock.topks, (weight, bias, 10)),
        "sample": (work(packed.sample), stock.samplers, (weight, bias)),
    }[op]
    theirs = {name: work(rival, *arguments) for name, rival in rivals(len(weight)).items()}
    contest(ours, theirs, target=2.5, budget=SECONDS_A_RACE)


@pytest.mark.usefixtures("without_bfloat16")
@cases((Shape(5), 3), (Shape(320), 3))
def test_packed_top_10_without_bfloat16(contest: Contest, shape: Shape, target: float) -> None:
    hidden, weight, _, bias = tables(shape, contest.device, contest.dtype)
    rivals = {name: partial(op, hidden, weight, bias, 10) for name, op in stock.topks(shape.words).items()}
    contest(
        partial(_pack(contest, weight, bias).topk, hidden, 10), rivals, target=target, budget=SECONDS_A_RACE
    )


def onnx_top_10(hidden: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Any]:
    """DynamicQuantizeMatMul on a weight in 8 bits with a step for each word, then LogSoftmax and TopK."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, steps = onnx.helper, weight.float().abs().amax(1) / 127
    constants = {
        "weight": (weight / steps[:, None]).round().to(torch.int8).T.contiguous(),
        "steps": steps,
        "bias": bias.float(),
        "k": torch.tensor([10]),
    }
    nodes = [
        helper.make_node(
            "DynamicQuantizeMatMul",
            ["hidden", "weight", "steps", "", "bias"],
            ["logits"],
            domain="com.microsoft",
        ),
        helper.make_node("LogSoftmax", ["logits"], ["all"]),
        helper.make_node("TopK", ["all", "k"], ["log_probs", "ids"]),
    ]
    graph = helper.make_graph(
        nodes,
        "top 10",
        [helper.make_tensor_value_info("hidden", onnx.TensorProto.FLOAT, hidden.shape)],
        list(map(helper.make_empty_tensor_value_info, ("log_probs", "ids"))),
        [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Within a run its threads still spin. After one, they would take cores from our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return partial(
        runtime.InferenceSession(model.SerializeToString(), options).run,
        None,
        {"hidden": hidden.float().numpy()},
    )


@cases((Shape(5), 2), (Shape(320), 2.5))
def test_packed_top_10_against_onnx_runtime(contest: Contest, shape: Shape, target: float) -> None:
    hidden, weight, _, bias = tables(shape, contest.device, contest.dtype)
    ours, theirs = partial(_pack(contest, weight, bias).topk, hidden, 10), onnx_top_10(hidden, weight, bias)
    # Both do the same job. Under AVX2, a few of the rival's log-probabilities are over half a nat out.
    assert (torch.from_numpy(theirs()[0]) - ours()[0]).abs().quantile(0.99) < 0.3
    contest(ours, {"ONNX Runtime in 8 bits": theirs}, target=target)
