"""Compile the kernels for each card, and check what only a launch would: memory, spills, ptxas, the ABI.

test_oldest_triton.py runs this file again. The tests marked `wide` are left to `make test-wide`.
"""

import itertools
import re
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from aelfast.decoding.gpu.beam import WIDEST
from aelfast.kernels import rules
from aelfast.kernels.gpu import beam, launch, sweeps, tilings
from aelfast.kernels.gpu.rollout import rollout_sweep
from aelfast.kernels.gpu.tiles import DTYPES, prepare_bias
from aelfast.kernels.interface import PLAIN, LogProbs, Options, Soft, Tables
from tests.gpu.compiler import CARDS, compiling, registers_and_spills

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INSTRUCTIONS = {"mma": "mma.sync", "wgmma": "wgmma.mma_async", "tcgen05": "tcgen05.mma"}
families = pytest.mark.parametrize("name", [name for name in CARDS if name != "sm_89"])  # It is as sm_86.
# `launch` warns of a wgmma whose descriptor nothing set, or whose operands are overwritten.
pytestmark = pytest.mark.filterwarnings("error:Triton's assembler")


class Case(NamedTuple):
    op: str
    rows: int
    dtype: torch.dtype = BF16
    hidden: int = 200
    width: int = 300
    stored: torch.dtype | None = None  # The tables' dtype, if it is another.
    words: int = 8192
    options: Options = PLAIN

    def run(self):
        rows, dtype, words = self.rows, self.dtype, self.words
        new = partial(torch.empty, dtype=self.stored or dtype)
        hidden, grad = new(rows, self.hidden, dtype=dtype), new(rows, self.width, dtype=dtype)
        tables = Tables(new(words, self.hidden), new(words, self.width), new(words), self.options)
        ids, floats = torch.zeros(rows, dtype=torch.int64), torch.empty(rows)
        soft = Soft(grad.float(), grad.float(), ids, floats)
        projection = hidden, tables.weight, tables.bias, self.options

        def embed(*needs):
            sweeps.soft_embed(hidden, tables)
            sweeps.soft_embed_backward(hidden, tables, soft, grad, needs)

        def log_probs():
            sweeps.log_probs(*projection, ids)
            sweeps.log_probs_backward(*projection, ids, LogProbs.empty(hidden), [floats] * 3, [True] * 3)

        def rollout(layout):
            laid_out = Tables(*(layout(table[:1])[:, : table.shape[1]] for table in tables[:2]), None)
            for backward in (False, True):
                if plan := tilings.soft_plan(dtype, -1, self.hidden, self.width, rows, words, backward):
                    constants = sweeps.soft_constants(sweeps.stage(laid_out, dtype, plan), plan)
                    launch.load(
                        rollout_sweep,
                        -1,
                        [torch.int64],
                        (0,),
                        (DTYPES[dtype], backward, False, *constants),
                        plan.warps,
                    )

        {
            "embed": lambda: embed(True, False, False, False),
            "embed tables": lambda: embed(True, True, True, True),
            "loss": lambda: sweeps.cross_entropy(*projection, ids, floats, 0.0, [True] * 3),
            "loss alone": lambda: sweeps.cross_entropy(*projection, ids, floats, 0.0, [False] * 3),
            "log probs": log_probs,
            "topk": lambda: sweeps.topk(*projection, 10),
            "sample": lambda: sweeps.sample(*projection, floats.double()),
            "rollout": lambda: rollout(torch.clone),
            "packed rollout": lambda: rollout(rules.padded),
        }[self.op]()


CHINESE, KOREAN = {"width": 100}, {"hidden": 50, "width": 50}
PAPERS = [
    Case("rollout", 64),
    Case("rollout", 256),
    Case("packed rollout", 64),
    Case("embed tables", 64),
    Case("embed", 64, stored=FP32),
    Case("loss", 1024),
    Case("topk", 320),
    Case("sample", 320),
    Case("rollout", 64, **CHINESE),
    Case("loss", 1024, **KOREAN),
]
MORE_OF_THE_PAPERS = [
    Case("packed rollout", 256),
    Case("embed", 256),
    Case("loss", 64, stored=FP32),
    Case("loss alone", 1024),
    Case("topk", 5),
    Case("rollout", 256, **CHINESE),
    Case("embed tables", 64, **CHINESE),
    Case("embed", 64, **KOREAN),
    Case("topk", 320, **KOREAN),
]
CAPPED, NOISY = Options(softcap=30.0), Options(seeds=torch.zeros(256, dtype=torch.int64))
OPTIONS = [
    Case("embed tables", 64, options=NOISY),
    Case("log probs", 1024),
    Case("loss", 1024, options=CAPPED),
    Case("sample", 320, options=CAPPED),
]
FLOAT16 = [Case("rollout", 64, FP16), Case("loss", 1024, FP16)]
OFF_CHIP = [Case(op, 3, FP32) for op in ("embed tables", "loss", "topk")]
LANGUAGE_MODELS = [
    Case(op, 3, dtype, 4096, 4096, words=200)
    for op in ("embed tables", "loss", "sample")
    for dtype in (BF16, FP16)
]


@pytest.fixture(autouse=True)
def no_products(monkeypatch):
    monkeypatch.setattr(sweeps.blocked, "_multiply", lambda *args, **options: None)


def faults(kernel, card, spills=0):
    """Loading has checked shared and tensor memory."""
    found = re.findall(r"C75\d\d", kernel.metadata.ptxas)  # Such as C7515: the products are serialised.
    if (spilled := registers_and_spills(kernel)[1]) > spills:
        found.append(f"spills {spilled} bytes")
    if kernel.name.endswith("_sweep"):
        found += [
            f"no {word}" for word in (INSTRUCTIONS[card.product], "cp.async") if word not in kernel.asm["ptx"]
        ]
    if kernel.name.endswith("_rows") and "ld.global.v4" not in kernel.asm["ptx"]:
        found.append("narrow loads")
    return [f"{kernel.name}: {fault}" for fault in found]


def check(cases, card, on_chip, spills=0):
    found = []
    for case in cases:
        with compiling(card) as kernels:
            case.run()
        found += [f"{case}: {fault}" for kernel in kernels.values() for fault in faults(kernel, card, spills)]
        suffixes = {kernel.name.rpartition("_")[2] for kernel in kernels.values()}
        assert suffixes & {"sweep", "rows"} == {"sweep" if on_chip else "rows"}, case
        assert "rollout" not in case.op or sum(each.name == "rollout_sweep" for each in kernels.values()) == 2
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("name", ["sm_86", "sm_90", "sm_100"])
def test_each_product_instruction(name):
    check([Case("rollout", 64), Case("loss", 1024)], CARDS[name], on_chip=True)


@pytest.mark.parametrize(
    "name", [name if name == "sm_90" else pytest.param(name, marks=pytest.mark.wide) for name in CARDS]
)
def test_the_papers_shapes(name):
    check(PAPERS, CARDS[name], on_chip=True)
    check(OFF_CHIP, CARDS[name], on_chip=False)


@pytest.mark.wide
@families
def test_more_shapes(name):
    check(MORE_OF_THE_PAPERS, CARDS[name], on_chip=True)
    check(OPTIONS, CARDS[name], on_chip=True, spills=16)  # On sm_120, in the log-probabilities.
    check(FLOAT16, CARDS[name], on_chip=True, spills=8)  # One value is put aside while the loop runs.
    check(LANGUAGE_MODELS, CARDS[name], on_chip=False)


def fullest_launches(card):
    """For each tiling that `card` ever gets, the most shared memory expected of it, and how to load that."""
    fullest, expected, candidates, load = {}, [], tilings.candidates, launch.load

    def note_tiling(carried, gpu, few):
        for tiling in (found := candidates(carried, gpu, few))[:1]:
            expected.append(tilings.shared_bytes(tiling, carried, gpu))
        return found

    def note_launch(kernel, device, dtypes, numbers, constants, warps):
        if kernel.fn.__name__.endswith("_sweep"):
            size, key = expected.pop(0), constants[-3:]
            if size >= fullest.get(key, (0,))[0]:
                fullest[key] = size, partial(load, kernel, device, dtypes, numbers, constants, warps)
        elif kernel.fn.__name__.endswith("_rows"):  # Another pass of this op had no tiling.
            expected.clear()
        return SimpleNamespace(run=lambda *_: None, function=0, packed_metadata=0)

    ops, widths = ("embed", "loss", "topk", "rollout"), (16, 128, 200, 256, 304, 400, 512, 768)
    for op, rows, stored, hidden, width in itertools.product(ops, (1, 65), (BF16, FP32), widths, widths):
        if op in ("embed", "rollout") or width == 16:
            with compiling(card), pytest.MonkeyPatch.context() as patch:
                patch.setattr(launch, "load", note_launch)
                patch.setattr(tilings, "candidates", note_tiling)
                expected.clear()
                Case(op, rows, BF16, hidden, width, stored, words=200).run()
    return fullest.values()


@pytest.mark.wide
@families
def test_every_tiling_at_its_fullest(name):
    for expected, load in fullest_launches(CARDS[name]):
        with compiling(CARDS[name]):
            kernel = load()
        assert kernel.metadata.shared <= expected and not faults(kernel, CARDS[name], spills=256), load


@pytest.mark.wide
@pytest.mark.parametrize(("hidden", "width"), [(128, 16), (16, 32), (32, 128), (48, 112), (131, 77)])
def test_narrow_products_on_hopper(hidden, width):
    cases = [Case(op, rows, BF16, hidden, width) for op, rows in (("rollout", 64), ("embed tables", 65))]
    check(cases, CARDS["sm_90"], on_chip=True)


@pytest.mark.parametrize(("width", "spills"), [(5, 0), pytest.param(WIDEST, 128, marks=pytest.mark.wide)])
def test_a_beams_step(width, spills):
    scores, doubles = torch.empty(width, width + 4), torch.empty(width, dtype=torch.float64)
    ids, alive, lengths = (torch.empty(1, dtype=dtype) for dtype in (torch.int64, torch.int8, torch.int32))
    with compiling(CARDS["sm_90"]) as kernels:
        beam.extend(
            scores, ids, doubles, ids, ids, alive, lengths, doubles, doubles,
            end=3, n_best=1, shortest=1, rising=0,
        )  # fmt: skip
    (kernel,) = kernels.values()
    assert not faults(kernel, CARDS["sm_90"], spills)


def test_the_rollouts_sweep_takes_what_csrc_passes():
    with compiling(CARDS["sm_90"]) as kernels:
        Case("rollout", 64).run()
    for kernel in [each for each in kernels.values() if each.name == "rollout_sweep"]:
        ptx, metadata = kernel.asm["ptx"], kernel.metadata
        # Pointers that come from memory must still be known to be aligned, or the copies would be narrow.
        assert "cp.async.cg" in ptx and "ld.global.b16" not in ptx
        parameters = re.findall(r"\.param \.[ub](\d+)", ptx.split(".entry")[1].split(")")[0])
        assert parameters == ["64", "32", "64", "64"]  # Arguments, step, and two scratch pointers.
        assert (metadata.global_scratch_size, metadata.profile_scratch_size, metadata.num_ctas) == (0, 0, 1)


def test_a_direct_launch_passes_what_tritons_own_does():
    launches, biases, bias = [], torch.empty(256), torch.empty(131)
    with compiling(CARDS["sm_90"], launches.append):
        launch.launch(prepare_bias, (2, 1), (biases, bias), (131, 0.5))
        prepare_bias[2, 1](biases, bias, 131, 0.5)
    ours, theirs = launches
    addresses = tuple(each.data_ptr() if torch.is_tensor(each) else each for each in theirs.arguments)
    assert (ours.grid, ours.arguments) == (theirs.grid, addresses)


def test_no_kernel_depends_on_the_number_of_rows_or_words():
    def compiled(counts, words):
        with compiling(CARDS["sm_90"]) as kernels:
            for rows, op in itertools.product(counts, ("embed", "sample")):
                Case(op, rows, words=words).run()
        return {kernel.hash for kernel in kernels.values()}

    assert compiled([1, 16, 33, 64], 129) == compiled([5], 160)
