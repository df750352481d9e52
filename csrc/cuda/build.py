"""Build aelfast._cuda with nvcc. setup.py calls this; it needs only the standard library."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
OLDEST = (12, 5)  # The first release with cudaGetDriverEntryPointByVersion.
# A whole compiler, for those with a driver but no toolkit. Its parts must be of one release.
WHEELS = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")]
FLAGS = [
    "-std=c++17",
    "-O3",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]
TARGETS = [
    "-gencode=arch=compute_80,code=sm_80",  # sm_86 and sm_89 run this too.
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",  # Later cards compile the PTX.
]
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]  # For hopper/: no other family has wgmma.
BLACKWELL = (12, 8)  # Without this code, those cards need a driver as new as nvcc.
BLACKWELL_TARGETS = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (100, 120)]


def find_nvcc() -> str | None:
    """The first nvcc that is new enough: under CUDA_HOME, on PATH, or from NVIDIA's wheels."""
    folders = [Path(os.environ[name]) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders += map(Path, os.get_exec_path())
    folders += [Path(entry) / "nvidia" / "cu13" / "bin" for entry in sys.path]
    found = (shutil.which("nvcc", path=folder) for folder in folders)
    return next((nvcc for nvcc in found if nvcc and _release(nvcc) >= OLDEST), None)


def build(nvcc: str, output: Path, includes: list[str], build_dir: Path) -> None:
    """Compile and link `output`. `includes` are the folders of Python's and pybind11's headers."""
    build_dir.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    targets = TARGETS + (BLACKWELL_TARGETS if _release(nvcc) >= BLACKWELL else [])

    def compile_one(source: Path) -> Path:
        target = build_dir / f"cuda_{source.stem}.o"
        # Not for the link, where the threads would race to write one temporary file.
        flags = [*FLAGS, "--threads=4", *(HOPPER_TARGETS if source.parent.name == "hopper" else targets)]
        subprocess.run(
            [nvcc, *flags, *(f"-I{path}" for path in includes), "-c", source, "-o", target], check=True
        )
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [SOURCES / "module.cpp", *sorted(SOURCES.rglob("*.cu"))]))
    # The wheels keep their libraries in lib/, where nvcc does not look. Hiding the static runtime's symbols
    # keeps it apart from torch's own, whatever that one's version.
    libraries = Path(nvcc).resolve().parents[1] / "lib"
    link = ["-shared", "-cudart=static", f"-L{libraries}", "-Xlinker=--exclude-libs,ALL"]
    subprocess.run([nvcc, *FLAGS, *targets, *link, *objects, "-o", output], check=True)


def _release(nvcc: str) -> tuple[int, ...]:
    report = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"release (\d+)\.(\d+)", report)
    return tuple(map(int, found.groups())) if found else ()
