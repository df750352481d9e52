"""Every op and module on fake CUDA tensors, eager and compiled. test_fake.py runs this file."""

import threading

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence

import aelfast
from aelfast.kernels.gpu import health
from aelfast.kernels.interface import Attention
from aelfast.ops.scan import scan
from tests.gpu.fake import DEVICE, fake_gpu, pretend_device
from tests.ops.subjects import KINDS, Subject, every_kind, results, rows

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
with_and_without_module = pytest.mark.parametrize("module", [True, False], ids=["nvcc", "no nvcc"])
RECURRENCES = {"decoder": "rollout_backward", "gru": "scan_backward", "attention": "scan_backward"}


def under_autocast(subject, dtype):
    def call(x):
        with torch.autocast(x.device.type, dtype, enabled=dtype != FP32):
            return subject(x)

    return call


@every_kind
@with_and_without_module
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_eager(kind, module, dtype):
    subject = Subject(kind)
    wanted = results(subject, rows(), under_autocast(subject, dtype))
    with fake_gpu(module=module) as gpu:
        subject, x = Subject(kind).to(DEVICE), rows(device=DEVICE)
        gpu.waits.clear()
        found = results(subject, x, under_autocast(subject, dtype))
        on_cudnn = kind == "gru" and not module  # Its stand-in runs on the CPU.
        assert gpu.waits == [] or on_cudnn
        found = [each.cpu() for each in found]
    torch.testing.assert_close(found, wanted, rtol=0.1, atol=0.1)
    if kind in RECURRENCES:
        fused = module and (kind != "decoder" or dtype != FP32)
        assert (RECURRENCES[kind] in gpu.launches) == fused
    else:
        on_chip = dtype != FP32 and kind != "top_k sample"  # Its bans need whole rows.
        assert any(name.endswith("_sweep" if on_chip else "_rows") for name in gpu.launches)


@with_and_without_module
def test_a_step_of_attention_under_autocast(module):
    with fake_gpu(module=module), torch.autocast("cuda", BF16):
        decoder, x = aelfast.nn.AttentionGRU(24, 24, 24, 5).to(DEVICE), rows(device=DEVICE)
        memory = decoder.prepare(x[:2, None], torch.ones(2, dtype=torch.int64))
        states, contexts = decoder.step(x, x, memory, torch.tensor([0, 1, 1, 0, 0], device=DEVICE))
    assert states.dtype == contexts.dtype == BF16


def test_ragged_attention_has_a_backward_pass():
    def gradient(device):
        torch.manual_seed(0)
        projected, state, weight, keys, values, score = (
            torch.randn(shape).to(device) for shape in ((3, 12), (2, 4), (14, 4), (2, 3, 2), (2, 3, 12), (2,))
        )
        lengths, order = torch.tensor([[3, 2], [1, 0]]).to(device)
        attention = Attention(keys, values.requires_grad_(), score, lengths, order)
        outputs = scan(projected, torch.tensor([2, 1]), state, weight, None, attention=attention)[0]
        return torch.autograd.grad(outputs.sum(), values)[0].cpu()

    with fake_gpu():
        torch.testing.assert_close(gradient(DEVICE), gradient("cpu"))


@pytest.mark.parametrize("packed", [False, True])
def test_bfloat16_autocast_keeps_cudnn_out_of_float16(packed):
    with fake_gpu(module=False) as gpu, torch.autocast("cuda", BF16):
        x = torch.randn(4, 2, 8, device=DEVICE)
        outputs, last = aelfast.nn.GRU(8, 6).to(DEVICE)(
            PackedSequence(x[:, 0], torch.tensor([2, 2])) if packed else x
        )
        assert outputs.data.dtype == last.dtype == BF16
    assert list(gpu.launches) == ["cuDNN in torch.float32"]


@pytest.mark.parametrize(
    ("dtype", "steps", "hidden", "defers", "fused"),
    [
        (FP16, 16, 136, True, True),
        (FP16, 15, 136, True, False),
        (FP16, 16, 128, True, False),
        (FP16, 16, 264, True, False),
        (FP32, 16, 136, True, False),
        (FP32, 3, 8, False, True),
    ],
    ids=str,
)
def test_a_gru_is_left_to_cudnn_where_that_is_faster(dtype, steps, hidden, defers, fused):
    with fake_gpu() as gpu:
        gru = aelfast.nn.GRU(8, hidden).to(DEVICE, dtype)
        gru.defers_to_cudnn = defers
        gru(torch.randn(steps, 2, 8, device=DEVICE, dtype=dtype))
    assert list(gpu.launches) == ["scan_forward" if fused else f"cuDNN in {dtype}"]


def test_the_plain_rollout_stops_soon_after_every_row_has_ended():
    with fake_gpu(module=False) as gpu:
        decoder = aelfast.nn.AELDecoder(nn.GRUCell(4, 4), nn.Linear(4, 9), nn.Embedding(9, 4), end_id=2)
        nn.init.constant_(decoder.projection.bias[2], 50)
        x = torch.randn(3, 4, device=DEVICE)
        embeddings, _, lengths = decoder.to(DEVICE).rollout(x, x, 30)
        assert lengths.tolist() == [1, 1, 1] and embeddings.shape[1] == 30 and not embeddings[:, 1:].any()
    assert gpu.launches["merge_expected"] == 4


@pytest.mark.parametrize("part", health.PARTS)
@pytest.mark.parametrize("kind", ["embedding", "decoder", "attention"])
def test_a_part_that_failed_its_check_is_not_used(kind, part):
    wanted = results(Subject(kind).bfloat16(), rows(dtype=BF16))
    with fake_gpu() as gpu:
        health.FAULTS[part, 0] = "the driver is too old"
        found = [each.cpu() for each in results(Subject(kind).to(DEVICE, BF16), rows(5, DEVICE, BF16))]
    torch.testing.assert_close(found, wanted, rtol=0.1, atol=0.1)
    barred = {
        health.SWEEPS: ("merge", "rollout"),
        health.SCAN: ("scan", "rollout"),
        health.ROLLOUT: "rollout",
        health.HOPPER: "hopper",
    }
    assert not [name for name in gpu.launches if name.startswith(barred[part])]


def test_the_fake_gpu_sees_mixed_devices_and_waits():
    with fake_gpu() as gpu:
        x = torch.ones(3, device=DEVICE)
        with pytest.raises(AssertionError, match="both the CPU and the GPU"):
            x + torch.ones(3)
        torch.ones(3).to(DEVICE, non_blocking=True)
        assert not gpu.waits
        x.tolist(), float(x[0]), x[x > 0], x.nonzero(), torch.ones(3).to(DEVICE), x[[0, 1]]
        assert len(gpu.waits) == 6


@pytest.fixture
def tracing(monkeypatch):
    """torch's own fake tensors, which its compiler takes. Gives the thread that checked each part."""
    checked = {}

    def start(module):
        torch.compiler.reset()
        pretend_device(monkeypatch, "sm_90", module)
        monkeypatch.setattr(health, "FAULTS", {})
        monkeypatch.setattr(
            health, "_fault", lambda part, device: checked.update({part: threading.current_thread()})
        )
        return checked

    with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
        yield start


@pytest.mark.parametrize(
    ("kind", "module"), [*((kind, True) for kind in KINDS), *((kind, False) for kind in RECURRENCES)]
)
def test_compiled(tracing, kind, module):
    checked, ops = tracing(module), set()

    def note(graph, inputs):
        ops.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    with torch.device(DEVICE):
        subject, x = Subject(kind), torch.empty(5, 24, requires_grad=True)
    call = under_autocast(subject, BF16)
    compiled = torch.compile(call, fullgraph=True, dynamic=module, backend=aot_autograd(fw_compiler=note))
    found = results(subject, x, compiled)
    assert [each.shape for each in found[1:]] == [each.shape for each in (x, *subject.parameters())]
    assert all(each.device == DEVICE for each in found)
    assert any(op.startswith("aelfast.fused") for op in ops) == (module and kind in RECURRENCES)
    assert bool(checked) == (kind in RECURRENCES and (module or kind == "decoder"))
    assert threading.current_thread() not in checked.values()
