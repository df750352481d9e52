"""The GPU's tools, as far as they go without a GPU or a network."""

import gzip
import json
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from aelfast.doctor import timing
from aelfast.kernels.gpu import blocked, launch, merge, sweeps, table, tiles, tilings
from tests.gpu.compiler import CARDS
from tools import gpu_check, gpu_kit, gpu_tilings


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "WORK", tmp_path)
    return tmp_path


def test_the_check_fails_without_a_gpu():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-m", "tools.gpu_check"],
        cwd=gpu_check.ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, "gpu-check: torch finds no CUDA device\n")


def test_a_command_past_its_deadline_is_stopped_and_fails(work):
    result = gpu_check.run("slow", ["sleep", "600"], time.monotonic() + 0.1)
    assert result["timed_out"] and not result["passed"]


@pytest.mark.parametrize(
    ("body", "passed", "failures"), [("pass", True, 0), ("assert 0", False, 1), ("pytest.skip()", False, 0)]
)
def test_tests_pass_only_if_some_ran_and_none_failed(work, body, passed, failures):
    (work / "test_one.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test_one(): {body}\n")
    result = gpu_check.run_tests(
        "one", [work / "test_one.py"], time.monotonic() + 400, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert (result["passed"], len(result["failures"])) == (passed, failures)


def test_parts_run_apart_share_one_record(work, monkeypatch):
    outcomes = {"good": {"passed": True, "output": ""}, "bad": {"passed": False, "output": ""}}
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: {"gpu": "none"})
    monkeypatch.setattr(gpu_check, "build", lambda _: outcomes["good"])
    monkeypatch.setattr(
        gpu_check, "parts", lambda: {name: lambda _, name=name: outcomes[name] for name in outcomes}
    )
    for name, status in (("good", 0), ("bad", 1)):
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", name, "--out", str(work / "out")])
        with pytest.raises(SystemExit, match=str(status)):
            gpu_check.main()
    parts = json.loads((work / "out" / "gpu-check.json").read_text())["parts"]
    assert {name: part["passed"] for name, part in parts.items()} == {
        "build": True,
        "good": True,
        "bad": False,
    }


def test_all_the_parts_of_a_call_share_one_deadline(work, monkeypatch, capsys):
    deadlines, clock = [], iter(range(0, 10_000, 200))
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: {"gpu": "none"})

    def part(deadline):
        deadlines.append(deadline)
        return {"passed": True}

    assert set(gpu_check.FIRST_CALL) < set(gpu_check.parts())
    monkeypatch.setattr(gpu_check, "build", part)
    monkeypatch.setattr(gpu_check, "parts", lambda: dict.fromkeys(gpu_check.FIRST_CALL, part))
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(work)])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    assert (
        deadlines == [gpu_check.CALL_SECONDS] * 3 and "headline: FAILED to start" in capsys.readouterr().out
    )


def test_each_word_of_the_core_selection_finds_a_test():
    *files, _, words = gpu_check.CORE_TESTS
    sources = "".join((gpu_check.ROOT / name).read_text() for name in files)
    names = " ".join(re.findall(r"def (test_\w+)", sources))
    assert [each for each in words.split(" or ") if each.split()[0] not in names] == []


def test_the_sweep_of_tilings_tries_each_and_cublas(monkeypatch):
    shapes = []
    monkeypatch.setattr(gpu_tilings, "WORDS", 100)
    monkeypatch.setattr(gpu_tilings, "REPEATS", 1)
    monkeypatch.setattr(sweeps.hopper, "plan", lambda *_: None)
    monkeypatch.setattr(timing, "alone", lambda work, device: len(work()))
    monkeypatch.setattr(tilings, "card", lambda device: CARDS["sm_90"])
    for module in (sweeps, blocked, launch, merge, table, tiles):
        monkeypatch.setattr(
            module, "launch", lambda kernel, *args: shapes.append((kernel.fn.__name__, args[3:]))
        )
    device = torch.device("cpu")
    for _, sweep in gpu_tilings.passes(device):
        shapes.clear()
        *tried, last = (name for name, _, _ in gpu_tilings.trials(sweep, device))
        launched = {rest[0][-3:] for name, rest in shapes if name.endswith("_sweep")}
        assert len(launched) == len(tried) > 1 and last == "cuBLAS"
        assert any(name.endswith("_rows") for name, _ in shapes)


def test_a_kit_over_the_limit_leaves_the_last_one(tmp_path, monkeypatch):
    corpus, kit = tmp_path / "pairs.tsv", tmp_path / "kit"
    corpus.write_text("hi\tyo\n")
    monkeypatch.setattr(gpu_kit, "KIT", kit)
    monkeypatch.setattr(gpu_kit, "download", lambda folder: None)
    monkeypatch.setattr(gpu_kit, "checkout_bytes", lambda: gpu_kit.LIMIT - 1000)
    monkeypatch.setattr(sys, "argv", ["gpu_kit.py", str(corpus)])
    gpu_kit.main()
    corpus.write_bytes(os.urandom(2000))
    with pytest.raises(SystemExit, match="smaller corpus"):
        gpu_kit.main()
    assert gzip.decompress((kit / "corpus" / "pairs.tsv.gz").read_bytes()) == b"hi\tyo\n"
