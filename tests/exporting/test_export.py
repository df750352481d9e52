import io
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import aelfast
from tests.decoding.test_sampling import assert_follows
from tests.ops.subjects import KINDS, Subject, rows

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore")
either_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Calling(nn.Module):
    """`function(*modules, *inputs)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def to_onnx(model, inputs, dynamic, dynamo=True):
    """A function that runs `model` in ONNX Runtime. Each input has its `dynamic` dimensions."""
    names = [f"input{index}" for index in range(len(inputs))]
    if dynamo:
        shapes = (tuple(dict.fromkeys(dimensions, Dim.DYNAMIC) for dimensions in dynamic),)
        program = torch.onnx.export(
            model.eval(), inputs, input_names=names, dynamic_shapes=shapes, verbose=False
        )
        graph = program.model_proto
    else:
        file, axes = io.BytesIO(), dict(zip(names, dynamic, strict=True))
        torch.onnx.export(model.eval(), inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
        graph = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in graph.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)

    def run(*tensors):
        found = session.run(None, {name: x.detach().numpy() for name, x in zip(names, tensors, strict=True)})
        return [torch.tensor(part) for part in found]

    return run


def every_subject():
    return Calling(lambda *parts: [subject(parts[-1]) for subject in parts[:-1]], *map(Subject, KINDS))


@either_exporter
def test_every_op_and_module_runs_in_onnx_runtime_at_any_batch_size(dynamo):
    model = every_subject()
    run = to_onnx(model, (rows(5).detach(),), [[0]], dynamo)
    for count in (1, 9):
        torch.testing.assert_close(run(rows(count)), model(rows(count)))


def test_packed_tables_write_their_exact_tables():
    torch.manual_seed(0)
    weight, bias, embedding = torch.randn(6000, 24) / 8, -torch.randperm(6000).log1p(), torch.randn(6000, 24)

    def every_method(tables, x):
        words = (x < 0).sum(1)
        return [
            tables.approximate_embedding(x),
            tables.cross_entropy(x, words),
            *tables.topk(x, 3, banned=words[:, None]),
            *tables.sample(x, top_k=5, uniform=words / 25),
        ]

    packed, exact = (aelfast.PackedTables(weight, bias, embedding, tolerance=each) for each in (0.01, 0))
    run = to_onnx(Calling(every_method, packed), (rows(5).detach(),), [[0]])
    torch.testing.assert_close(run(rows(9)), every_method(exact, rows(9)))


def test_the_losss_options_and_a_target_outside_the_vocabulary():
    def losses(layer, x, target):
        loss = partial(aelfast.linear_cross_entropy, x, layer.weight, target, ignore_index=2)
        return [loss(label_smoothing=0.1, softcap=2.0), loss(weight=layer.bias.exp(), temperature=0.5)]

    model = Calling(losses, nn.Linear(24, 7))
    run = to_onnx(model, (rows(5).detach(), torch.arange(5)), [[0], [0]])
    torch.testing.assert_close(run(rows(7), torch.arange(7)), model(rows(7), torch.arange(7)))
    for outside in (-1, 7):
        with pytest.raises(Exception, match=r"invalid index|[Oo]ut of range"):
            run(rows(1), torch.tensor([outside]))


def test_draws_follow_the_softmax_and_are_fresh_in_each_run():
    def draws(layer, x):
        hard = aelfast.approximate_embedding(
            x, layer.weight, torch.eye(6), gumbel=True, straight_through=True
        )
        return [hard.argmax(1), aelfast.linear_sample(x, layer.weight)[1]]

    torch.manual_seed(0)
    model, x = Calling(draws, nn.Linear(24, 6)), rows(1).detach().repeat(4000, 1)
    onnxruntime.set_seed(0)
    run = to_onnx(model, (x[:5],), [[0]])
    expected = (x[0] @ model.parts[0].weight.T).softmax(0).tolist()
    for words, again in zip(run(x), run(x), strict=True):
        assert not torch.equal(words, again)
        assert_follows(words[:, None].tolist(), {(word,): p for word, p in enumerate(expected)})


@either_exporter
def test_a_gru_takes_any_length(dynamo):
    # After one export of any GRU, torch's own included, this cache makes the next one's length static.
    torch.ops.aten.gru.input._dispatch_cache.clear()
    gru = aelfast.nn.GRU(6, 7, 2, batch_first=True, bidirectional=True)
    model = Calling(lambda gru, x, state: list(gru(x, state)), gru)
    run = to_onnx(model, (torch.randn(3, 5, 6), torch.randn(4, 3, 7)), [[0, 1], [1]], dynamo)
    for batch, length in [(1, 1), (4, 11)]:
        inputs = torch.randn(batch, length, 6), torch.randn(4, batch, 7)
        torch.testing.assert_close(run(*inputs), model(*inputs))


def test_a_packed_sequence_goes_through_the_exporter_that_takes_torchs():
    def encode(gru, x, lengths):
        outputs, last = gru(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return [pad_packed_sequence(outputs)[0], last]

    model = Calling(encode, aelfast.nn.GRU(6, 7))
    run = to_onnx(model, (torch.randn(5, 3, 6), torch.tensor([2, 5, 3])), [[0, 1], [0]], dynamo=False)
    inputs = torch.randn(8, 4, 6), torch.tensor([8, 1, 4, 6])
    torch.testing.assert_close(run(*inputs), model(*inputs))


def test_a_saved_archive_keeps_our_ops_and_loads_after_one_import(tmp_path):
    model, x = every_subject(), rows(9).detach()
    program = torch.export.export(model, (rows(5).detach(),), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    assert "aelfast.fused_scan" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "expected.pt")
    script = """
import pkgutil, sys, torch
import aelfast.ops

for module in pkgutil.iter_modules(aelfast.ops.__path__, "aelfast.ops."):
    assert module.name in sys.modules, module.name
x, expected = torch.load(sys.argv[1] + "/expected.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/model.pt2").module()(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
