"""Compile the kernels for real cards, and check what only a launch would: shared memory, spills, the ABI."""

import itertools
import re
import runpy
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

from aelfast.kernels.gpu import launch, limits, sweeps
from aelfast.kernels.gpu.rollout import DTYPES, rollout_sweep
from aelfast.kernels.interface import Soft, Tables
from tests.gpu.compiler import CARDS, compiling, registers_and_stack, resources

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
cards = pytest.mark.parametrize("name", CARDS)


class Case(NamedTuple):
    op: str
    rows: int
    dtype: torch.dtype = BF16
    hidden: int = 200
    width: int = 300
    stored: torch.dtype | None = None  # The tables' dtype, if it is another.

    def run(self):
        rows, dtype, words = self.rows, self.dtype, 512
        new = partial(torch.empty, dtype=self.stored or dtype)
        hidden, grad = new(rows, self.hidden, dtype=dtype), new(rows, self.width, dtype=dtype)
        tables = Tables(new(words, self.hidden), new(words, self.width), new(words), 1.0)
        ids, floats = torch.empty(rows, dtype=torch.int64), torch.empty(rows)
        soft = Soft(grad.float(), grad.float(), ids, floats)
        projection = hidden, tables.weight, tables.bias

        def step(backward, packed=False):
            staged = sweeps.stage(tables, dtype, rounded=True)
            plan = sweeps.soft_plan(staged, dtype, rows, self.hidden if backward else self.width, backward)
            rollout_sweep[(plan.blocks,)](
                ids,
                0,
                DTYPES[dtype],
                backward,
                packed and plan.takes_pack,
                **sweeps.soft_constants(staged, plan),
            )

        {
            "embed": lambda: sweeps.soft_embed(hidden, tables),
            "embed back": lambda: sweeps.soft_embed_backward(
                hidden, tables, soft, grad, [True, False, False, False]
            ),
            "embed tables": lambda: sweeps.soft_embed_backward(hidden, tables, soft, grad, [True] * 4),
            "loss": lambda: sweeps.cross_entropy(*projection, ids, floats, 0.1, [True] * 3),
            "loss alone": lambda: sweeps.cross_entropy(*projection, ids, floats, 0.0, [False] * 3),
            "topk": lambda: sweeps.topk(*projection, 10),
            "sample": lambda: sweeps.sample(*projection, 1.0, floats.double()),
            "step": lambda: step(False),
            "step back": lambda: step(True),
            "packed step": lambda: step(False, True),
            "packed step back": lambda: step(True, True),
        }[self.op]()


PAPERS = [
    *(
        Case(op, rows)
        for op in ("step", "step back", "packed step", "packed step back")
        for rows in (64, 256)
    ),
    Case("embed", 64),
    Case("embed", 64, stored=FP32),
    Case("embed tables", 64),
    Case("loss", 1024),
    Case("topk", 320),
]
OTHERS = [
    Case("sample", 320),
    Case("loss alone", 1024),
    Case("step", 64, FP16),
    Case("step back", 64, FP16),
    Case("loss", 1024, FP16),
    Case("step", 64, FP32),
    Case("embed tables", 64, FP32),
    Case("loss", 1024, FP32),
    Case("topk", 1, FP32, hidden=51),
]


def compile_and_check(run, card, spill_bytes):
    with compiling(card) as kernels:
        run()
    for kernel in kernels:
        label = f"{kernel.name} of {run}"
        assert kernel.metadata.shared <= card.shared_bytes, label
        assert registers_and_stack(kernel)[1] <= spill_bytes, label
        if kernel.name.endswith("_sweep"):
            assert ("wgmma.mma_async" if card.hopper else "mma.sync") in kernel.asm["ptx"], label
            assert "cp.async" in kernel.asm["ptx"], label
    return kernels


def fullest_launches(card):
    """For each tiling that `card` ever gets, the most shared memory expected of it, and that launch."""
    fullest, chosen, choose = {}, [], launch.choose_tiling

    def note_tiling(load, gpu, few):
        tiling = choose(load, gpu, few)
        chosen.append((tiling, launch.shared_bytes(tiling, load, gpu.hopper)))
        return tiling

    def note_launch(kernel, *args, grid, warmup, **kwargs):
        if chosen:
            tiling, size = chosen.pop()
            key = tiling, kernel is rollout_sweep
            if size >= fullest.get(key, (0,))[0]:
                fullest[key] = size, partial(kernel[grid], *args, **kwargs)

    with compiling(card), pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", note_launch)
        patch.setattr(launch, "choose_tiling", note_tiling)
        dtypes = (BF16, None), (BF16, FP32), (FP32, None)
        ops = "embed", "embed tables", "loss", "topk", "packed step", "packed step back"
        widths = 16, 128, 200, 256, 304, 400, 512
        for op, rows, (dtype, stored), hidden, width in itertools.product(
            ops, (1, 65), dtypes, widths, widths
        ):
            if limits.takes_sweep(dtype, hidden, width) and not ("packed" in op and dtype == FP32):
                Case(op, rows, dtype, hidden, width, stored).run()
    return [(step, *launched) for (_, step), launched in fullest.items()]


@cards
def test_the_papers_shapes(name):
    # At most a few values are put aside while the loop runs. The tiles were not chosen for Ampere.
    for case in PAPERS:
        spills = 128 if not CARDS[name].hopper else 256 if "packed" in case.op else 16
        compile_and_check(case.run, CARDS[name], spill_bytes=spills)


@pytest.mark.parametrize("name", ["sm_86", "sm_90"])
def test_other_dtypes_and_ops(name):
    for case in OTHERS:
        compile_and_check(case.run, CARDS[name], spill_bytes=128)


@cards
def test_every_tiling_at_its_fullest(name):
    for step, expected, run in fullest_launches(CARDS[name]):
        (kernel,) = compile_and_check(run, CARDS[name], spill_bytes=800 if step else 256)
        assert kernel.metadata.shared <= expected + step * launch.PACK_BYTES


@pytest.mark.parametrize("op", ["step", "step back"])
def test_the_rollouts_sweep_takes_what_csrc_passes(op):
    kernel = compile_and_check(Case(op, 64).run, CARDS["sm_90"], 16)[-1]
    parameters = re.findall(r"\.param \.[ub](\d+)", kernel.asm["ptx"].split(".entry")[1].split(")")[0])
    # Pointers that come from memory must still be known to be aligned, or the copies would be narrow.
    assert "cp.async.cg" in kernel.asm["ptx"] and "ld.global.b16" not in kernel.asm["ptx"]
    assert parameters == ["64", "32", "64", "64"]  # Arguments, step, and two scratch pointers.
    metadata = kernel.metadata
    assert (metadata.global_scratch_size, metadata.profile_scratch_size, metadata.num_ctas) == (0, 0, 1)


def test_row_counts_share_their_kernels():
    def compiled(counts):
        with compiling(CARDS["sm_90"]) as kernels:
            for rows, op in itertools.product(counts, ("embed", "embed back", "loss", "sample")):
                Case(op, rows, hidden=16, width=16).run()
        return {kernel.hash for kernel in kernels}

    assert compiled([*range(1, 71), 128, 1024]) == compiled([5, 70, 1024])


def test_the_cuda_module_was_built_for_both_generations_without_spills():
    if runpy.run_path(str(Path(__file__).parents[2] / "csrc/cuda/build.py"))["find_nvcc"]() is None:
        pytest.skip("no nvcc")
    spec = find_spec("aelfast._cuda")
    assert spec, "nvcc is here, but aelfast._cuda was not built"
    tool = triton.knobs.nvidia.cuobjdump.path
    listing = subprocess.check_output([tool, "--list-elf", "--list-ptx", spec.origin], text=True)
    assert all(target in listing for target in ("sm_80.cubin", "sm_90.cubin", "sm_90.ptx"))
    kernels = resources(spec.origin)
    assert any("scan_forward_kernel" in name for name, _, _ in kernels)
    assert [name for name, _, stack in kernels if stack] == []
    from aelfast.kernels.gpu.extension import module

    assert module.cached_graphs() >= 0  # It loads without a driver.
