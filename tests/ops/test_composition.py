"""The ops inside the rest of PyTorch."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import aelfast
from tests.accuracy import problem
from tests.ops.subjects import KINDS, Subject, every_kind, results, rows

assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)


@every_kind
def test_compiles_to_one_graph_for_all_row_counts(default_device, kind):
    torch.compiler.reset()
    subject = Subject(kind).to(default_device)
    compiled = torch.compile(subject, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (5, 7, 70):
        x = rows(count, default_device)
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            torch.testing.assert_close(
                results(subject, x, compiled), results(subject, x), rtol=1e-4, atol=1e-4
            )


def test_inductor_under_autocast(default_device):
    subjects = torch.nn.ModuleList(map(Subject, ["embedding", "loss", "decoder", "gru"])).to(default_device)

    def everything(x):
        with torch.autocast(default_device, torch.bfloat16):
            return torch.cat([subject(x).flatten().float() for subject in subjects])

    x = rows(device=default_device)
    compiled = results(subjects, x, torch.compile(everything, fullgraph=True))
    torch.testing.assert_close(compiled, results(subjects, x, everything), rtol=0.02, atol=0.05)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aelfast":
            self.calls.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def opcheck(subject, x):
    with Recorder() as forward:
        output = subject(x)
    with Recorder() as backward:
        output.sum().backward()
    assert forward.calls
    for op, args in forward.calls.items():
        leaves = [
            a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args
        ]
        torch.library.opcheck(op, leaves)
    for op, args in backward.calls.items():
        with torch.no_grad():
            torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@every_kind
def test_opcheck(default_device, kind):
    opcheck(Subject(kind).to(default_device), rows(device=default_device))


@every_kind
def test_gradcheck(kind):
    subject = Subject(kind, hidden=3, words=5).double()
    names, parameters = zip(*subject.named_parameters(), strict=True)

    def call(x, *values):
        return functional_call(subject, dict(zip(names, values, strict=True)), x)

    inputs = rows(2, dtype=torch.float64, hidden=3), *parameters
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@every_kind
@pytest.mark.parametrize("tied", [False, True])
def test_gradients_and_a_gradient_penalty_match_float64(default_device, kind, tied):
    def penalty(device, dtype):
        subject, x = Subject(kind, tied=tied).to(device, dtype), rows(5, device, dtype)
        leaves = [x, *subject.parameters()]
        slopes = torch.autograd.grad(subject(x).sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)
        first = results(subject, x)[1:]
        torch.testing.assert_close(slopes, first, rtol=1e-3, atol=1e-3)
        return [tensor.double().cpu() for tensor in (*first, *second)]

    for ours, exact in zip(
        penalty(default_device, torch.float32), penalty("cpu", torch.float64), strict=True
    ):
        assert (ours - exact).norm() <= 1e-3 * exact.norm()


@every_kind
def test_checkpointing_copies_and_inference_mode_give_the_same_bits(device, kind):
    subject, x = Subject(kind).to(device), rows(device=device)
    expected = results(subject, x)
    assert_same_bits(results(subject, x, partial(checkpoint, subject, use_reentrant=False)), expected)
    for twin in (copy.deepcopy(subject), pickle.loads(pickle.dumps(subject))):
        assert_same_bits(results(twin, x), expected)
    with torch.inference_mode():
        torch.testing.assert_close(subject(x), expected[0])


def test_python_threads_give_the_same_bits(default_device):
    jobs = [(Subject(kind).to(default_device), rows(70, default_device)) for kind in KINDS] * 3
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda job: results(*job), jobs)), [results(*job) for job in jobs])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "loss"])
def test_a_rows_result_does_not_depend_on_the_batch(kind):
    subject, x = Subject(kind).bfloat16(), rows(70, dtype=torch.bfloat16)
    # An attention's contexts are torch's own batched matmul.
    whole, parts = subject(x), torch.cat([subject(part) for part in x.split([1, 3, 66])])
    assert_same_bits(*((result[..., :24] if kind == "attention" else result) for result in (whole, parts)))


@every_kind
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(kind, threads):
    subject, x, usual = Subject(kind, words=1003), rows(70), torch.get_num_threads()
    expected = results(subject, x)
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(results(subject, x), expected, rtol=1e-3, atol=1e-3)
    finally:
        torch.set_num_threads(usual)


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.ops.two_ranks", str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for rank in ranks:
            complaints = rank.communicate(timeout=300)[1]
            assert rank.returncode == 0, complaints
    finally:
        for rank in ranks:
            rank.kill()


def test_an_op_loads_only_the_layers_below_it():
    program = (
        "import sys, aelfast; assert 'torch' not in sys.modules; import torch; known = set(sys.modules);"
        "x = torch.ones(2, 2, requires_grad=True); aelfast.approximate_embedding(x, x, x).sum().backward();"
        "print(*set(sys.modules) - known)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    layers = {name.split(".")[1] for name in loaded if name.startswith("aelfast.")}
    assert layers <= {"kernels", "ops", "_cpu", "_cuda"}
    assert not {"triton", "torch._dynamo", "sympy"} & set(loaded)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [5, 70])
def test_the_loss_gives_the_same_gradients_through_a_retained_graph(default_device, dtype, count):
    hidden, weight, _, bias = problem(count, dtype=dtype, device=default_device)
    leaves = [tensor.requires_grad_() for tensor in (hidden, weight, bias)]
    target = torch.arange(count, device=default_device)
    loss = aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias)
    first, second = (torch.autograd.grad(loss * factor, leaves, retain_graph=True) for factor in (2, 4))
    torch.testing.assert_close(second, tuple(2 * gradient for gradient in first))
