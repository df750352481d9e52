import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from aelfast import kernels
from aelfast.cli import main
from aelfast.doctor import checks, conditions, speed
from aelfast.kernels import parts
from aelfast.kernels.gpu import health
from tests.builds.remote import ROOT

needs_native = pytest.mark.skipif(not kernels.HAS_NATIVE, reason="needs the native back end")


def verdicts(output):
    return [line for line in output.splitlines() if line.lstrip().startswith(tuple(checks.CASES))]


@needs_native
def test_every_op_is_native_and_right(capsys, monkeypatch):
    monkeypatch.setattr(checks, "devices", lambda: [torch.device("cpu")])
    assert main(["doctor"]) == 0
    lines = verdicts(capsys.readouterr().out)
    assert len(lines) >= len(checks.CASES)
    assert all("C++" in line and line.endswith("ok") for line in lines)


@needs_native
@pytest.mark.parametrize("spoilt", [False, True])
def test_the_table_of_speeds_and_errors(capsys, monkeypatch, spoilt):
    cases = [case._replace(rows=9) for case in speed.CASES[speed.PAPER]]
    monkeypatch.setattr(speed, "CASES", {speed.Shape(301, 24, 16): cases})
    monkeypatch.setattr(speed, "SECONDS_A_CASE", 0.0)
    monkeypatch.setattr(speed, "HEAP_BYTES", 1)
    monkeypatch.setattr(conditions, "arrange", lambda: None)  # It would change this process for good.
    monkeypatch.setattr(checks, "devices", lambda: [torch.device("cpu")])
    monkeypatch.setattr(checks, "check", lambda device: [])
    if spoilt:
        monkeypatch.setattr("aelfast.linear_topk", lambda hidden, *_: (hidden[:, :10], None))
    assert main(["doctor", "--speed"]) == spoilt
    table = capsys.readouterr().out.partition("times stock\n")[2].splitlines()
    assert [line[2:30].strip() for line in table] == [case.name for case in cases]
    assert [line.endswith("FAILED") for line in table] == [spoilt and "topk" in line for line in table]
    assert all(float(number) > 0 for line in table for number in line[30:].split()[:6])


@pytest.mark.gpu
def test_every_op_is_right_on_the_gpu():
    assert [check for check in checks.check(torch.device("cuda")) if not check.passed] == []
    assert not any(health.FAULTS.values())


@needs_native
@pytest.mark.parametrize(
    ("kernel", "spoil", "names"),
    [
        (
            "sweeps.soft_embed_backward",
            lambda gradients: gradients[2].mul_(1.1),
            ["approximate_embedding", "nn.AELDecoder"],
        ),
        (
            "sweeps.cross_entropy",
            lambda result: result[0].fill_(torch.nan),
            ["linear_cross_entropy", "linear_sample"],
        ),
        ("sweeps.topk", lambda result: result[1].div_(2, rounding_mode="floor"), ["linear_topk"]),
        ("sweeps.sample", lambda result: 1 / 0, ["linear_sample"]),
        ("recurrences.scan", lambda scan: scan.outputs[-1].zero_(), ["nn.GRU", "nn.AttentionGRU"]),
        (
            "recurrences.rollout_backward",
            lambda gradients: gradients.state.neg_(),
            ["nn.AELDecoder", "nn.PackedDecoder"],
        ),
    ],
)
def test_a_wrong_kernel_fails(capsys, monkeypatch, kernel, spoil, names):
    module, function = kernel.split(".")
    right = getattr(getattr(kernels.native, module), function)

    def wrong(*arguments):
        spoil(result := right(*arguments))
        return result

    monkeypatch.setattr(f"aelfast.kernels.native.{kernel}", wrong)
    monkeypatch.setattr(checks, "devices", lambda: [torch.device("cpu")])
    assert main(["doctor"]) == 1
    output = capsys.readouterr()
    failed = {line.split()[0].rstrip(",") for line in verdicts(output.out) if "FAILED" in line}
    assert names[0] in failed and failed <= set(names)
    assert "checks failed" in output.err


@needs_native
def test_a_build_without_openmp_is_named(capsys, monkeypatch):
    monkeypatch.setattr(kernels.native.binding.module, "OPENMP", False)
    assert main(["doctor"]) == 0
    assert "without OpenMP" in capsys.readouterr().out


def test_a_bad_setting_gets_one_line(capsys, monkeypatch):
    monkeypatch.setenv("AELFAST_BACKEND", "fast")
    assert main(["doctor"]) == 1
    assert capsys.readouterr().err.startswith("aelfast: error: AELFAST_BACKEND must be")


def test_triton_is_not_used_without_a_c_compiler(monkeypatch, tmp_path):
    if parts.triton_fault():
        pytest.skip("no usable triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in parts.triton_fault()


def test_a_module_that_does_not_load_and_one_that_was_not_built(tmp_path):
    package = shutil.copytree(ROOT / "aelfast", tmp_path / "aelfast", ignore=shutil.ignore_patterns("*.so"))
    (package / f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}").write_bytes(b"cut short")
    (package / "_unbuilt.json").write_text(json.dumps({"aelfast._cuda": "there was no nvcc"}))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    # Without the site module, an editable install's finder cannot supply the checkout's modules.
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    done = subprocess.run(
        [sys.executable, "-S", "-m", "aelfast", "doctor"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "aelfast._cpu does not load" in done.stderr
    assert "missing: it does not load" in done.stdout and "apt install g++" in done.stdout
    assert "there was no nvcc" in done.stdout and "AELFAST_FETCH_NVCC=1" in done.stdout
    assert all(checks.PLAIN in line and line.endswith("ok") for line in verdicts(done.stdout))
    assert len(verdicts(done.stdout)) == len(checks.CASES)
