"""Run the GPU's tests without one: Triton in its interpreter, and csrc/cuda on the host under sanitizers."""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pybind11
import pytest

from tests.gpu.processes import HERE, ROOT, assert_passed, run_tests

CUDA = ROOT / "csrc" / "cuda"
SANITIZERS = {"address,undefined": "libasan.so", "thread": "libtsan.so"}


def compile_all(sources, folder, *flags):
    # Kernels reinterpret shared memory, which nvcc allows.
    common = [
        "-std=c++17",
        "-fPIC",
        "-fno-strict-aliasing",
        "-Wno-psabi",
        f"-I{HERE / 'host'}",
        "-x",
        "c++",
        "-c",
    ]

    def compile_one(source):
        subprocess.run(["g++", *common, *flags, source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, sources))


def build_plain(folder):
    """The objects that no sanitizer looks into."""
    includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
    return compile_all([CUDA / "module.cpp"], folder, *includes) + compile_all(
        (HERE / "host").glob("*.cpp"), folder, "-O2", "-U_FORTIFY_SOURCE"
    )


def build_for_host(plain, sanitizer, folder, with_hopper=False):
    """The environment in which tests take the sanitized build for the CUDA module."""
    flags = f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    objects = compile_all(CUDA.glob("*.cu"), folder, "-O1", "-g1", *flags)
    objects += compile_all(CUDA.glob("hopper/*.cu"), folder, *(("-O1", "-g1", *flags) if with_hopper else ()))
    subprocess.run(["g++", "-shared", *flags, *plain, *objects, "-o", folder / "_cuda.so"], check=True)
    # The sanitizer can only wrap exceptions if the C++ library is there when it starts.
    names = SANITIZERS[sanitizer], "libstdc++.so"
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names
    ]
    return {
        "AELFAST_EMULATE": str(folder / "_cuda.so"),
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "TSAN_OPTIONS": "halt_on_error=1",
    }


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The selected runs, started together so that they share the cores."""
    items = [item for item in request.session.items if item.path == request.path]
    wanted = {item.callspec.params["name"] for item in items}
    plain = build_plain(tmp_path_factory.mktemp("host")) if wanted & {*SANITIZERS, "hopper"} else []

    def run(name, folder):
        if name == "hopper":
            return run_tests(
                ["test_hopper.py"], "-xs", **build_for_host(plain, "address,undefined", folder, True)
            )
        if name in SANITIZERS:
            files = ["test_recurrences.py", *(["test_health.py"] if name != "thread" else [])]
            return run_tests(files, "-xs", **build_for_host(plain, name, folder))
        files = [f"test_{name}.py", *(["test_around_loss.py"] if name == "sweeps" else [])]
        return run_tests(files, "-x", "-m", "not gpu and not wide", AELFAST_EMULATE="triton")

    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(run, name, tmp_path_factory.mktemp("run")) for name in wanted}


WIDE = [pytest.param(name, marks=pytest.mark.wide) for name in ("thread", "hopper")]


@pytest.mark.parametrize("name", ["sweeps", "adam", "decoding", "address,undefined", *WIDE])
def test_emulated(runs, name):
    result = runs[name].result()
    assert_passed(result)
    assert "skipped" not in result.stdout
