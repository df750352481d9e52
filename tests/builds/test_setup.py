"""setup.py on machines that lack something. tools/check_install.py does the installs that take minutes."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.builds.remote import BUILD, ROOT


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def backend(hook, folder, **environment):
    """Call one of the hooks that pip calls. Its product lands in dist/."""
    program = f"from setuptools.build_meta import {hook}; {hook}('dist')"
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True,
        env={**os.environ, "AELFAST_STRICT_BUILD": "", "AELFAST_FETCH_NVCC": "", **environment},
    )  # fmt: skip


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("aelfast", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    done = backend("build_sdist", folder)
    assert done.returncode == 0, done.stderr
    return next((folder / "dist").glob("*.tar.gz"))


@pytest.fixture
def source(sdist, tmp_path):
    shutil.unpack_archive(
        sdist, tmp_path / "source", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    )
    return next((tmp_path / "source").iterdir())


def wheel_of(source, **environment):
    """The wheel's file names, and the reasons that it records."""
    done = backend("build_wheel", source, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        return set(wheel.namelist()), json.loads(wheel.read("aelfast/_unbuilt.json"))


def sources_under(root, folder):
    paths = (
        path for path in (root / folder).rglob("*") if path.is_file() and path.suffix not in (".pyc", ".so")
    )
    return {str(path.relative_to(root)) for path in paths if path.name != "_unbuilt.json"}


def test_everything_ships_and_no_compiler_is_needed(source):
    assert sources_under(source, "csrc") == sources_under(ROOT, "csrc")
    assert not list(source.rglob("*.so"))
    names, reasons = wheel_of(source, CXX="no-such-compiler")
    assert (
        {"aelfast/py.typed", "aelfast/training/recipes/gan-ael.toml"}
        <= sources_under(ROOT, "aelfast")
        <= names
    )
    assert reasons == dict.fromkeys(["aelfast._cpu", "aelfast._cuda"], "there was no C++ compiler")


def test_compilers_that_fail_do_not_fail_the_install_unless_asked_to(source, tmp_path):
    script(tmp_path / "bin" / "nvcc", 'test "$1" = --version && echo "release 13.0"')
    broken = {"CUDA_HOME": str(tmp_path), "CXX": script(tmp_path / "bin" / "c++", "exit 1")}
    assert backend("build_wheel", source, AELFAST_STRICT_BUILD="1", **broken).returncode != 0
    names, reasons = wheel_of(source, **broken)
    assert not any(name.endswith(".so") for name in names)
    assert [reason.startswith("the compiler failed") for reason in reasons.values()] == [True, True]


def test_what_the_compiler_refuses_is_left_out(tmp_path, monkeypatch):
    """This compiler knows neither OpenMP nor AVX-512, and writes its arguments as its output."""
    body = 'case "$*" in *-fopenmp*|*-mavx512f*|*dotprod*) exit 1;; esac; '
    body += 'for last; do :; done; echo "$*" > "$last"'
    monkeypatch.setenv("CXX", script(tmp_path / "bin" / "c++", body))
    BUILD["build"](tmp_path / "module.so", [], tmp_path)
    linked = [word for word in (tmp_path / "module.so").read_text().split() if word.endswith(".o")]
    assert linked == ["module.o", "allocator.o", "thread_pool.o", "portable.o", "avx2.o", "avx_vnni.o"]
