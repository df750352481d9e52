"""End to end against eole's GRU model of the same size, each through its own command. Needs --eole.

eole 0.6.4 fails on a GRU with neither attention nor input feeding. It gets the latter: 120,000 more weights.
"""

import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
import torch

import aelfast
from aelfast import kernels
from aelfast.runs import Run
from benchmarks.harness import fastest, peak_flops
from benchmarks.inputs import Shape

SHAPE, PAIRS, QUERIES, LENGTH = Shape(64), 128, 128, 11
WARM_STEPS, STEPS = 3, 11
CPU = torch.device("cpu")


def command(*words: object, folder: Path) -> str:
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def batch_tokens(folder: Path) -> float:
    replies = (folder / "replies").read_text().splitlines()
    return PAIRS * sum(len(reply.split()) + 1 for reply in replies) / len(replies)


@pytest.fixture(scope="module")
def eole(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("--eole") or pytest.skip("--eole names no command")


@pytest.fixture(scope="module")
def folder(corpus_file: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder, text = tmp_path_factory.mktemp("eole"), corpus_file.read_text()
    queries, replies = zip(*(line.split("\t") for line in text.splitlines()), strict=True)
    files = {
        "queries": queries,
        "replies": replies,
        "some": queries[:QUERIES],
        "words": sorted(set(text.split())),
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder


@pytest.fixture(scope="module")
def eole_steps(eole: str, folder: Path) -> dict[str, float]:
    """Seconds for a batch of average length, in each of its two ways to train in bfloat16."""
    found, tokens = {}, batch_tokens(folder)
    for name, amp in (("bfloat16 weights", False), ("autocast", True)):
        model = {
            "architecture": "rnn", "rnn_type": "GRU", "layers": 1, "hidden_size": SHAPE.hidden,
            "input_feed": 1, "share_embeddings": True, "embeddings": {"word_vec_size": SHAPE.width},
            "encoder": {"rnn_type": "GRU"}, "decoder": {"rnn_type": "GRU", "global_attention": None},
        }  # fmt: skip
        training = {
            "model_path": f"model-{amp}", "train_steps": STEPS, "batch_size": PAIRS, "batch_type": "sents",
            "optim": "adam", "learning_rate": 1e-3, "max_grad_norm": 5, "dropout": [0.0], "num_workers": 0,
            "bucket_size": 8192, "compute_dtype": "bf16", "use_amp": amp,
        }  # fmt: skip
        config = {
            "data": {"pairs": {"path_src": "queries", "path_tgt": "replies"}}, "src_vocab": "words",
            "share_vocab": True, "src_vocab_size": SHAPE.words, "tgt_vocab_size": SHAPE.words,
            "report_every": 1, "seed": 1, "model": model, "training": training,
        }  # fmt: skip
        (folder / "config.yaml").write_text(json.dumps(config))
        log = command(eole, "train", "-config", "config.yaml", folder=folder)
        steps = re.findall(r"\[(\S+ \S+) INFO\] Step.*bsz: *\d+/ *(\d+)/", log)[WARM_STEPS - 1 :]
        span = datetime.fromisoformat(steps[-1][0]) - datetime.fromisoformat(steps[0][0])
        found[f"eole, {name}"] = span.total_seconds() / sum(int(count) for _, count in steps[1:]) * tokens
    return found


@pytest.fixture(scope="module")
def run(eole: str, folder: Path, corpus_file: Path) -> Path:
    settings = "text.min_count=1", "machine.log_every=1", "machine.device=cpu", "training.valid_pairs=100"
    arguments = "train", "seq2seq", corpus_file, "--valid", corpus_file, "--out", folder / "run"
    command(
        sys.executable,
        "-m",
        "aelfast",
        *arguments,
        "--max-steps",
        2 * STEPS,
        "--set",
        *settings,
        folder=Path.cwd(),
    )
    return folder / "run"


def record(benchmark: Any, ours: float, rivals: dict[str, float], target: float, rows: float) -> None:
    """The times come from the programs' own clocks, so `benchmark` has nothing left to time.

    The floor is that of multiplying as many `rows` by the output layer.
    """
    benchmark.pedantic(lambda: None)
    best = min(rivals, key=lambda name: rivals[name])
    benchmark.extra_info.update(
        speedup=rivals[best] / ours, target=target, ms=ours * 1e3, rival=best,
        rival_ms=rivals[best] * 1e3, trials_ms={name: taken * 1e3 for name, taken in rivals.items()},
        share_of_floor=2 * rows * SHAPE.words * SHAPE.hidden / peak_flops(CPU, torch.bfloat16) / ours,
        dtype="bfloat16", device="cpu", back_end=kernels.describe("cpu"), torch=torch.__version__,
    )  # fmt: skip


def test_mle_step_against_eole(benchmark: Any, run: Path, eole_steps: dict[str, float]) -> None:
    clock = [entry["seconds"] for entry in Run.open(run).log() if entry["split"] == "train"][WARM_STEPS - 1 :]
    record(benchmark, (clock[-1] - clock[0]) / (len(clock) - 1), eole_steps, 3, 3 * batch_tokens(run.parent))


@pytest.mark.usefixtures("eole_steps")
def test_beam_5_against_eole(benchmark: Any, eole: str, folder: Path, run: Path) -> None:
    """Every reply has the same length on both sides, so neither model's weights change the work."""
    rivals = {}
    for dtype in ("bf16", "fp32"):
        log = command(
            eole, "predict", "-model_path", "model-True", "-src", "some", "-output", "answers",
            "-report_time", "-beam_size", 5, "-batch_size", SHAPE.rows, "-batch_type", "sents",
            "-compute_dtype", dtype, "-min_length", LENGTH, "-max_length", LENGTH, "-max_length_ratio", 0,
            folder=folder,
        )  # fmt: skip
        rivals[f"eole, {dtype}"] = QUERIES * LENGTH / float(re.findall(r"Tokens per second: (\S+)", log)[-1])
    bot = aelfast.load(run, "cpu", min_length=LENGTH, max_length=LENGTH)
    queries = (folder / "some").read_text().splitlines()
    record(benchmark, fastest(lambda: bot.reply(queries), CPU), rivals, 5, QUERIES * (5 * LENGTH + 1))
