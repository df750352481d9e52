"""Runs the tests on fake CUDA tensors, in a process whose CUDA runtime reports a device."""

import subprocess

import pytest
import torch

from aelfast import kernels
from tests.gpu.processes import HERE, assert_passed, run_tests


@pytest.mark.skipif(
    not (torch.version.cuda and kernels.HAS_NATIVE and kernels.HAS_CUDA), reason="needs every part"
)
def test_on_fake_cuda_tensors(tmp_path):
    runtime = tmp_path / "libcuda.so.1"
    source = HERE / "host" / "one_device.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", source, "-o", runtime], check=True
    )
    assert_passed(
        run_tests(["faked_ops.py", "faked_training.py"], "--show-capture=no", LD_PRELOAD=str(runtime))
    )
