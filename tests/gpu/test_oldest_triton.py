"""The compiled kernels' tests again, under the oldest Triton that the package allows."""

import subprocess
import sys

import pytest

from tests.gpu.processes import ROOT, assert_passed, environment_with, run_tests

FOLDER = ROOT / ".venv" / "oldest-triton"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="`make test` installs the oldest Triton")


def test_it_is_the_oldest_that_the_package_allows():
    program = "import triton; print(triton.__version__.rpartition('.')[0])"
    environment = environment_with(PYTHONPATH=str(FOLDER))
    version = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip()
    assert f'"triton>={version};' in (ROOT / "pyproject.toml").read_text()


def test_kernels_compile_and_launch_on_hopper():
    names = "each_product_instruction[sm_90]", "the_rollouts_sweep_takes_what_csrc_passes"
    names += ("a_direct_launch_passes_what_tritons_own_does",)
    assert_passed(run_tests([f"test_compile.py::test_{name}" for name in names], PYTHONPATH=str(FOLDER)))


@pytest.mark.wide
def test_every_compiled_kernel():
    assert_passed(run_tests(["test_compile.py", "test_ptx.py"], "-m", "", PYTHONPATH=str(FOLDER)))
