"""This checkout's extension modules, which every other test would quietly go without."""

import runpy
import shutil

import pytest

from aelfast import kernels
from tests.builds.remote import BUILD, ROOT


def test_the_cpu_module_was_built():
    if not shutil.which(BUILD["default_compiler"]()[0]):
        pytest.skip("no C++ compiler")
    assert kernels.NATIVE_FAULT is None


def test_the_cuda_module_was_built():
    if not runpy.run_path(str(ROOT / "csrc" / "cuda" / "build.py"))["find_nvcc"]():
        pytest.skip("no nvcc")
    assert kernels.CUDA_FAULT is None
