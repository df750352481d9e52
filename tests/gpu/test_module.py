"""The CUDA module's machine code, and the search for ptxas's faults in Triton's."""

import re
import runpy
import subprocess
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import triton

from aelfast.kernels.gpu import launch, sass
from tests.gpu.compiler import CARDS, compiling
from tests.gpu.processes import ROOT

SOUND = """
    UMOV UR6, 0x400
    UMOV UR7, 0x40000040
.L_x_0:
    F2FP.BF16.F32.PACK_AB R24, R3, R2
    HGMMA.64x16x16.F32.BF16 R56, R24, gdesc[UR4].tnspB, R56, gsb0
    WARPGROUP.DEPBAR.LE gsb0, 0x0
    @P0 BRA `(.L_x_0)
"""


def parsed(listing):
    return sass.parse(re.sub(r"^    (.*)", r"        /*0000*/ \1 ;", listing, flags=re.MULTILINE))


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("", "", []),
        ("UMOV UR7", "UMOV UR9", ["HGMMA"]),
        ("UMOV UR6, 0x400", "UIADD3 UR6, UP0, UR6, 0x20, URZ", ["UIADD3"]),
        ("gsb0, 0x0", "gsb0, 0x1", ["F2FP"]),  # The next turn overwrites R24 while the product runs.
    ],
)
def test_faults_of_ptxas_are_found(old, new, found):
    assert [re.match(r"\w+", fault)[0] for fault in sass.faults(parsed(SOUND.replace(old, new)))] == found


def test_a_kernel_with_such_a_fault_is_assembled_again_without_optimisation(monkeypatch):
    def warmup(*arguments, **options):
        return SimpleNamespace(name="sweep", options=options, asm={"ptx": "wgmma.mma_async", "cubin": b""})

    monkeypatch.setattr(sass, "disassemble", lambda cubin: parsed(SOUND.replace("UMOV UR7", "UMOV UR9")))
    with compiling(CARDS["sm_90"]), pytest.warns(UserWarning, match="wrong code"):
        assert (
            launch._compile(SimpleNamespace(warmup=warmup, fn=warmup), [], 4).options["ptx_options"]
            == "--opt-level 0"
        )


def test_the_cuda_module_has_code_for_every_family_and_keeps_its_arrays_in_registers():
    build = runpy.run_path(str(ROOT / "csrc/cuda/build.py"))
    if (nvcc := build["find_nvcc"]()) is None:
        pytest.skip("no nvcc")
    spec = find_spec("aelfast._cuda")
    assert spec, "nvcc is here, but aelfast._cuda was not built"
    command = [triton.knobs.nvidia.cuobjdump.path, spec.origin]
    listing = subprocess.check_output([*command, "--list-elf", "--list-ptx"], text=True)
    blackwell = ("sm_100.cubin", "sm_120.cubin") if build["_release"](nvcc) >= build["BLACKWELL"] else ()
    assert all(target in listing for target in ("sm_80.cubin", "sm_90.cubin", "sm_90.ptx", *blackwell))
    report = subprocess.check_output([*command, "--dump-resource-usage"], text=True)
    kernels = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", report)
    # Kernels at their limit of registers keep a few words on the stack. An array there takes more.
    assert [name for name, _, stack in kernels if int(stack) > 32] == []
    # Two blocks of the cell's 384 threads then share a processor.
    assert max(int(registers) for name, registers, _ in kernels if "cell_kernel" in name) <= 80
    from aelfast.kernels.gpu.extension import module

    assert module.cached_graphs() >= 0  # It loads without a driver.


def test_hoppers_products_run_behind_the_rest_of_their_loops(tmp_path):
    if (spec := find_spec("aelfast._cuda")) is None:
        pytest.skip("no CUDA module")
    command = [triton.knobs.nvidia.cuobjdump.path, spec.origin, "--extract-elf", "sm_90a"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    (cubin,) = tmp_path.iterdir()
    code = " ".join(
        each.opcode + each.operands * ("DEPBAR" in each.opcode)
        for each in sass.disassemble(cubin.read_bytes())
    )
    # Each of the 12 kernels weighs a tile between a wait that leaves a product running, and a wait for that.
    weighings = re.findall(r"DEPBAR.LEgsb0, 0x1 (.*?)DEPBAR.LEgsb0, 0x0", code)
    assert len(weighings) == 12
    assert all("MUFU.EX2" in each and "STL" not in each and "LDL" not in each for each in weighings)
