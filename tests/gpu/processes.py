"""Runs some of these tests in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def environment_with(**variables):
    return {**os.environ, "OMP_NUM_THREADS": "1", **variables}


def run_tests(names, *arguments, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    return subprocess.run(
        [*command, *(HERE / name for name in names), *arguments],
        cwd=ROOT, env=environment_with(**variables), capture_output=True, text=True,
    )  # fmt: skip


def assert_passed(result):
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[:8000]
