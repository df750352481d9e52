"""Builds aelfast._cpu with ninja: the kernels once for each instruction set that the compiler knows."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

HERE = Path(__file__).resolve().parent

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_BF16 = [*_AVX512, "-mavx512bf16", "-mavx512vnni"]
# Each set's flags, and a statement that the compiler and its assembler must accept.
SETS = {
    "portable": ([], ""),
    "neon_dotprod": (["-march=armv8.2-a+dotprod"], 'asm volatile("sdot v0.4s, v0.16b, v0.16b");'),
    "avx2": (_AVX2, '__builtin_cpu_supports("avx2");'),
    "avx_vnni": ([*_AVX2, "-mavxvnni"], 'asm volatile("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");'),
    "avx512": (_AVX512, '__builtin_cpu_supports("avx512vl");'),
    "avx512_bf16": (_BF16, '__builtin_cpu_supports("avx512bf16");'),
    "amx": ([*_BF16, "-DAELFAST_AMX"], '__builtin_cpu_supports("avx512bf16"); asm volatile("tilerelease");'),
}
FLAGS = [
    f"-I{HERE}",
    "-std=c++17",
    "-pthread",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
    "-fno-math-errno",
]

Units = Mapping[str, tuple[Path, Sequence[str]]]  # An object file's name: its source and its own flags.


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def accepts(compiler: Sequence[str], flags: Sequence[str], statement: str, folder: Path) -> bool:
    probe = folder / "probe.cpp"
    probe.write_text(f"int main() {{ {statement} }}\n")
    command = [*compiler, *flags, str(probe), "-o", str(folder / "probe")]
    return subprocess.run(command, capture_output=True).returncode == 0


def kernel_unit(name: str) -> tuple[Path, list[str]]:
    return HERE / "kernels.cpp", [*SETS[name][0], f"-DAELFAST_SET={name}"]


def make(command: Sequence[str], units: Units, linking: Sequence[str], target: Path) -> None:
    """Compile the units that are out of date, beside `target`, and link them into it."""
    with target.with_name("build.ninja").open("w") as file:
        writer, start = ninja.Writer(file), ninja.escape(shlex.join(command))
        writer.rule("compile", f"{start} $flags -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{start} {shlex.join(linking)} $in -o $out")
        for name, (source, flags) in units.items():
            variables = {"flags": ninja.escape(shlex.join(flags))}
            writer.build(f"{name}.o", "compile", str(source), variables=variables)
        writer.build(target.name, "link", [f"{name}.o" for name in units])
    subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", target.parent], check=True)


def build(output: Path, includes: Sequence[str], folder: Path, extra: Sequence[str] = ("-O3",)) -> None:
    """Write the module to `output`, with intermediate files in `folder`. All commands get `extra` flags."""
    compiler = default_compiler()
    sets = ["portable", *(name for name in list(SETS)[1:] if accepts(compiler, *SETS[name], folder))]
    openmp = ["-fopenmp"] if accepts(compiler, ["-fopenmp"], "\n#pragma omp parallel\n;", folder) else []
    command = [*compiler, *FLAGS, *openmp, *extra, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    # The sweeps do not pass through the bindings, so those are built for a short compilation.
    bindings = ["-O1", *(f"-I{path}" for path in includes), *(f"-DAELFAST_HAS_{name}" for name in sets)]
    units = {"module": (HERE / "module.cpp", bindings)}
    units |= {name: (HERE / "runtime" / f"{name}.cpp", []) for name in ("allocator", "thread_pool")}
    units |= {name: kernel_unit(name) for name in sets}
    linking = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    built = folder / f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
    make(command, units, linking, built)
    output.unlink(missing_ok=True)  # A running process may have the old file mapped.
    shutil.copy(built, output)
