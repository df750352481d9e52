"""Execute the compiled kernels' PTX in a simulator, against float64.

The simulator lies beside the checkout, or these tests skip.
It also sees races between warps, stray accesses and missing waits. It knows no tensor memory, so no sm_100.
"""

import importlib.util
import re
import struct
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from aelfast.kernels.gpu import launch, merge, sweeps, tilings
from aelfast.kernels.gpu.rollout import rollout_sweep
from aelfast.kernels.gpu.tiles import DTYPES, record_floats
from aelfast.kernels.interface import Tables
from tests.accuracy import error, problem
from tests.gpu.checks import check_embedding, check_loss, check_sample, check_topk
from tests.gpu.compiler import CARDS, compiling, send_the_cpu_to_triton
from tests.gpu.processes import ROOT

SIMULATOR = ROOT.parent / "shared" / "gpu" / "ptxsim.py"
pytestmark = pytest.mark.skipif(not SIMULATOR.exists(), reason="the PTX simulator is absent")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
cards = pytest.mark.parametrize(
    "name", ["sm_90", *(pytest.param(name, marks=pytest.mark.wide) for name in ("sm_80", "sm_86", "sm_120"))]
)


class Address(int):
    """It remembers its tensor, whose bounds the simulator then keeps."""


@pytest.fixture
def simulating(monkeypatch):
    spec = importlib.util.spec_from_file_location("ptxsim", SIMULATOR)
    spec.loader.exec_module(simulator := importlib.util.module_from_spec(spec))
    data_ptr = torch.Tensor.data_ptr

    class Launch(simulator.Launch):
        def alu(self, op, operands, types):
            """Blackwell also has arithmetic on pairs of float32."""
            if op[-1] != "f32x2":
                return super().alu(op, operands, types)
            pairs = [self.get(each, "b64").copy().view("float32") for each in operands[1:]]
            return self.put(operands[0], self.math(op, pairs).view("uint64"))

    def remembering(tensor):
        address = Address(data_ptr(tensor))
        address.tensor = tensor
        return address

    @contextmanager
    def simulate(name, reachable=(), spoil=lambda ptx: ptx):
        faults = Counter()

        def run(launched):
            kernel, grid, arguments = launched
            kinds = kernel.src.signature.values()
            values = [value for value, kind in zip(arguments, kinds, strict=True) if kind != "constexpr"]
            tensors = [*reachable, *(value.tensor for value in values if isinstance(value, Address))]
            program, threads = simulator.Program(spoil(kernel.asm["ptx"])), 32 * kernel.metadata.num_warps
            Launch(program, values, tensors, grid, threads, kernel.metadata.shared, faults)

        with compiling(CARDS[name]._replace(processors=2), run):
            yield
        assert not [fault for fault in faults if not fault.startswith("note")]

    monkeypatch.setattr(torch.Tensor, "data_ptr", remembering)
    send_the_cpu_to_triton(monkeypatch)
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # torch.empty then holds NaNs.
    yield simulate
    torch._C._set_deterministic_algorithms(False)


@cards
def test_embedding(simulating, name):
    with simulating(name):
        check_embedding(problem(9, 331, dtype=BF16))


@cards
def test_loss(simulating, name):
    hidden, weight, _, bias = problem(70, 331, dtype=BF16)
    with simulating(name):
        check_loss([hidden, weight, bias], torch.randint(331, (70,)).index_fill(0, torch.tensor(3), -100))


@cards
def test_chosen_words(simulating, name):
    hidden, weight, _, bias = problem(2, 331, dtype=BF16)
    with simulating(name):
        check_topk(hidden, weight, bias, 3)
        check_sample(hidden, weight, bias)


@cards
@pytest.mark.parametrize(
    "dtype", [BF16, *(pytest.param(each, marks=pytest.mark.wide) for each in (FP16, FP32))], ids=str
)
def test_row_kernels(simulating, name, dtype):
    hidden, weight, embedding, bias = problem(2, 8301, 320, 320, dtype=dtype)
    with simulating(name):
        check_embedding([hidden, weight, embedding, bias])
        check_loss([hidden, weight, bias], torch.tensor([8300, 5]))
        check_topk(hidden.float(), weight.float(), bias.float(), 2)


def step_errors(simulating, name, batch, **options):
    """Of one step of a rollout each way, on every third row, with its arguments as csrc/cuda passes them."""
    hidden, weight, embedding, bias = problem(batch, 331, dtype=BF16)
    order, grad, exact = (
        torch.arange(0, batch, 3),
        torch.randn(batch, 300).to(BF16),
        hidden.double().requires_grad_(),
    )
    logits = exact @ weight.double().T + bias
    expected = logits.softmax(1) @ embedding.double()
    expected.backward(grad.double())
    top, lse, rows = logits.argmax(1), logits.logsumexp(1).float(), len(order)
    running, reachable, found = torch.cat([torch.tensor([rows]), order]).int(), [], []
    with simulating(name, reachable, **options):
        for backward, width in ((False, 300), (True, 200)):
            plan = tilings.soft_plan(BF16, -1, 200, 300, batch, 331, backward)
            staged = sweeps.stage(Tables(weight, embedding, bias), BF16, plan)
            records = torch.empty(plan.grid[0] * plan.tiles[0], record_floats(width))
            reachable[:] = *staged[:3], running, records, hidden, expected.float(), top, lse, grad
            scale = struct.unpack("i", struct.pack("f", 1))[0]
            slots = torch.tensor([batch, 331, scale, *(each.data_ptr() for each in reachable)])
            constants = DTYPES[BF16], backward, False, *sweeps.soft_constants(staged, plan)
            launch.launch(rollout_sweep, plan.grid, (slots,), (0,), constants, plan.warps)
            splits = plan.grid[0] // -(-rows // plan.tiles[0])
            if backward:
                sums = records[: splits * rows].view(splits, rows, -1).sum(0)
                found.append(error(sums[:, :200] - sums[:, 208:209] * weight[top[order]], exact.grad[order]))
            else:
                found.append(
                    error(merge.soft(records, splits, hidden[order], embedding).expected, expected[order])
                )
    return found


@cards
@pytest.mark.parametrize("batch", [9, pytest.param(200, marks=pytest.mark.wide)])
def test_a_rollouts_step(simulating, name, batch):
    assert max(step_errors(simulating, name, batch)) < 4e-3


@pytest.mark.wide
def test_the_simulator_sees_missing_barriers(simulating):
    with pytest.raises(AssertionError, match="race"):
        step_errors(simulating, "sm_90", 9, spoil=lambda ptx: re.sub(r"bar\.sync\s+0;", "", ptx))
