"""Builds the C++ module wherever there is a compiler, and the CUDA one wherever there is nvcc too.

Neither includes torch's headers, so one build runs under any version of torch. A module that cannot be built
is left out, and aelfast/_unbuilt.json keeps the reason for `aelfast doctor`.
"""

import json
import os
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

CPU, CUDA = (runpy.run_path(f"csrc/{part}/build.py") for part in ("cpu", "cuda"))
INCLUDES = [pybind11.get_include(), sysconfig.get_path("include")]


def build_cuda(output: Path, includes: list[str], folder: Path) -> None:
    built = folder / output.name
    if newer_group([*Path("csrc").glob("*.h"), *Path("csrc/cuda").rglob("*.*")], built):
        CUDA["build"](CUDA["find_nvcc"](), built, includes, folder)
    shutil.copy(built, output)


def lacking(name: str) -> str | None:
    """What this machine needs before it can build the module."""
    if not shutil.which(CPU["default_compiler"]()[0]):
        return "there was no C++ compiler"
    if not Path(INCLUDES[1], "Python.h").exists():
        return "there was no Python.h"
    if name == "aelfast._cuda" and not CUDA["find_nvcc"]():
        return "there was no nvcc of release {}.{} or later".format(*CUDA["OLDEST"])
    return None


class Build(build_ext):
    def run(self) -> None:
        self.unbuilt: dict[str, str] = {}
        self.parallel = (os.cpu_count() or 1) >= 8  # Either module alone keeps fewer cores busy.
        super().run()
        # These paths are in the checkout if the install is editable, where an older build may lie.
        for name in self.unbuilt:
            Path(self.get_ext_fullpath(name)).unlink(missing_ok=True)
        record = Path(self.get_ext_fullpath("aelfast._cpu")).with_name("_unbuilt.json")
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(self.unbuilt))

    def build_extension(self, extension: Extension) -> None:
        if reason := lacking(extension.name) or self.attempt(extension.name):
            print(f"aelfast: going on without {extension.name}: {reason}")
            self.unbuilt[extension.name] = reason

    def attempt(self, name: str) -> str | None:
        """Build the module, or say why not."""
        output = Path(self.get_ext_fullpath(name)).resolve()
        # Not build_temp, which is new for each editable install: a rebuild compiles only what has changed.
        folder = Path("build", output.name.removesuffix(output.suffix)).resolve()
        for needed in (output.parent, folder):
            needed.mkdir(parents=True, exist_ok=True)
        try:
            (CPU["build"] if name == "aelfast._cpu" else build_cuda)(output, INCLUDES, folder)
        except (subprocess.CalledProcessError, OSError):
            if os.environ.get("AELFAST_STRICT_BUILD"):
                raise
            return "the compiler failed (pip install -v shows its messages)"
        return None


setup(
    ext_modules=[Extension(name, [], optional=True) for name in ("aelfast._cpu", "aelfast._cuda")],
    cmdclass={"build_ext": Build},
    setup_requires=CUDA["WHEELS"] if os.environ.get("AELFAST_FETCH_NVCC") else [],
)
