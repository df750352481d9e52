"""Builds the C++ module wherever there is a compiler, and the CUDA one wherever there is nvcc too.

Neither includes torch's headers, so one build runs under any version of torch.
"""

import runpy
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPU, CUDA = (runpy.run_path(f"csrc/{part}/build.py") for part in ("cpu", "cuda"))


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output, folder = (
            Path(self.get_ext_fullpath(extension.name)).resolve(),
            Path(self.build_temp, extension.name).resolve(),
        )
        for needed in (output.parent, folder):
            needed.mkdir(parents=True, exist_ok=True)
        includes = [pybind11.get_include(), sysconfig.get_path("include")]
        if extension.name == "aelfast._cpu":
            CPU["build"](output, includes, folder)
        else:
            CUDA["build"](CUDA["find_nvcc"](), output, includes, folder)


def modules() -> list[str]:
    if not CPU["can_build"]():
        print("aelfast: no C++ compiler or no Python.h, so the ops will run in plain PyTorch")
        return []
    return ["aelfast._cpu", *(["aelfast._cuda"] if CUDA["find_nvcc"]() else [])]


setup(ext_modules=[Extension(name, []) for name in modules()], cmdclass={"build_ext": Build})
