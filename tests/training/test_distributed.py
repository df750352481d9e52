"""Two real CPU processes, which talk over the loopback interface, against one."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aelfast.cli import main
from aelfast.runs import Run
from tests.helpers import PAIRS, train_arguments, write_pairs
from tests.training.support import ALL_STAGES, MANY_WORDS, SAMPLED, changed, every_stage, records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def launch(launcher, *program):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 "
        f"--master-addr 127.0.0.1 --master-port {port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}",
    }
    command = [sys.executable, "-m", *flags[launcher].split(), "-m", *program]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def comparable_jobs(folder, accumulate):
    """Runs with no random numbers in their steps. Under SGD, equal weights mean equal gradients."""
    stages = ALL_STAGES[:-1]
    settings = {
        "machine.accumulate": accumulate,
        "machine.log_every": 1,
        "matcher.word_dropout": 0,
        "ael.matcher_weight": 0,
        "ael.noise_variance": 0,
        "ael.guard": False,
    }
    for stage in set(stages) - {"tune_mmi"}:
        settings |= {f"{stage}.optimizer": "sgd", f"{stage}.learning_rate": 0.3, f"{stage}.batch_size": 7}
    folder.mkdir()
    five, many = write_pairs(folder / "five.tsv", PAIRS[::18]), write_pairs(folder / "many.tsv", PAIRS * 3)
    uneven = [("hi there", "yes"), ("tell me more", " ".join(["very", "long"] * 10))]
    beside = settings | {"mle.lm_weight": 0.5}
    return [
        every_stage(folder / "mixed", "--valid", five, stages=stages, steps=3, settings=beside),
        every_stage(
            folder / "sampled",
            "--valid",
            five,
            stages=stages[:4],
            steps=3,
            pairs=MANY_WORDS,
            settings=beside | SAMPLED,
        ),
        train_arguments(folder / "paper", "gan-ael-paper", "--valid", many, steps=6, settings=settings),
        train_arguments(folder / "uneven", "seq2seq", "--valid", five, pairs=uneven, settings=settings),
        train_arguments(
            folder / "one", "gan-ael", "--valid", five, settings=settings | {"ael.batch_size": 1}
        ),
    ]


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """One launch runs all the jobs, since starting takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    jobs = [{"arguments": arguments} for arguments in comparable_jobs(folder / "two", accumulate=2)]
    settings = {"regs.guard": False, "machine.accumulate": 2, "model.dropout": 0.1}
    whole, cut = (
        train_arguments(folder, "adver-regs", settings=settings, out=out) for out in ("whole", "cut")
    )
    other = train_arguments(folder, "adver-regs", settings=settings, out="whole")
    other[2] = str(write_pairs(folder / "other.tsv", PAIRS[:50]))
    jobs += [{"arguments": whole}, {"arguments": cut, "signal": ["regs", 2, signal.SIGTERM]}]
    jobs += [{"arguments": cut}, {"arguments": other}]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    result = launch("torchrun", "tests.training.ranks", str(folder))
    assert result.returncode == 0, result.stderr
    return folder, result.stderr


def test_two_processes_with_accumulation_train_as_one(two_processes):
    folder, _ = two_processes
    for arguments in comparable_jobs(folder / "one", accumulate=1):
        assert main(arguments) == 0
    for name in ("mixed", "sampled", "paper", "uneven", "one"):
        one, two = (folder / count / name / "run" for count in ("one", "two"))
        torch.testing.assert_close(Run.open(two).weights(), Run.open(one).weights(), rtol=1e-4, atol=1e-5)
        for found, expected in zip(records(two), records(one), strict=True):
            assert all(found.pop(key) == expected.pop(key) for key in ("stage", "split"))
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_signal_to_one_process_stops_both_and_they_resume_to_the_same_bits(two_processes):
    folder, said = two_processes
    assert said.count("resuming from stage regs, step 2") == 1
    assert not changed(folder / "cut", folder / "whole")


def test_processes_exchange_only_the_rows_that_they_touched(two_processes):
    sent = json.loads((two_processes[0] / "sent.json").read_text())
    assert sent and all(0 < rows < words for rows, words in sent)


def test_both_processes_end_every_job_alike(two_processes):
    first, second = (json.loads((two_processes[0] / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["statuses"] == [0, 0, 0, 0, 0, 0, 143, 0, 1]
    assert first == second


def test_accelerate_launch(tmp_path):
    result = launch("accelerate", "aelfast", *train_arguments(tmp_path, "gan-ael", steps=2))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("2 processes") == 1
    stages = [line.partition(":")[0] for line in result.stdout.splitlines()]
    assert stages == ["mle", "matcher", "discriminator", "ael"]
