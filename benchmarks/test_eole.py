"""End to end against eole's GRU model of the same size, both sides warm. Needs --eole.

eole 0.6.4 fails on a GRU with neither attention nor input feeding. It gets the latter: 120,000 more weights.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

import pytest
import torch

import aelfast
from aelfast.doctor.timing import Race, Work, race
from aelfast.runs import Run
from benchmarks.harness import Contest
from benchmarks.inputs import Shape

SHAPE, PAIRS, QUERIES, LENGTH = Shape(64), 128, 128, 11
# Batches differ in length, so training is timed over spans of steps. The first span warms up.
SPAN, SPANS = 4, 3
STEPS = SPAN * (1 + SPANS)


def command(*words: object, folder: Path) -> str:
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def spans(clock: list[float], sizes: list[float]) -> list[float]:
    """Seconds for a unit of size in each warm span, from the clock at the end of each step and its size."""
    ends = range(SPAN - 1, STEPS, SPAN)
    return [(clock[last] - clock[first]) / sum(sizes[first + 1 : last + 1]) for first, last in pairwise(ends)]


def batch_tokens(folder: Path) -> float:
    replies = (folder / "replies").read_text().splitlines()
    return PAIRS * sum(len(reply.split()) + 1 for reply in replies) / len(replies)


@pytest.fixture(scope="module")
def eole(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("--eole") or pytest.skip("--eole names no command")


@pytest.fixture(autouse=True)
def _on_a_cpu_in_bfloat16(device: torch.device, dtype: torch.dtype) -> None:
    if (device.type, dtype) != ("cpu", torch.bfloat16):
        pytest.skip("eole is set up for a CPU with bfloat16")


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
def eole_steps(eole: str, folder: Path) -> dict[str, list[float]]:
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
        stamps, sizes = zip(*re.findall(r"\[(\S+ \S+) INFO\] Step.*bsz: *\d+/ *(\d+)/", log), strict=True)
        clock = [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]
        found[f"eole, {name}"] = spans(clock, [int(size) / tokens for size in sizes])
    return found


@pytest.fixture(scope="module")
def run(eole: str, folder: Path, corpus_file: Path) -> Path:
    settings = "text.min_count=1", "machine.log_every=1", "machine.device=cpu", "training.valid_pairs=100"
    settings += ("training.softmax=full",)
    arguments = "train", "seq2seq", corpus_file, "--valid", corpus_file, "--out", folder / "run"
    command(
        sys.executable,
        "-m",
        "aelfast",
        *arguments,
        "--max-steps",
        STEPS,
        "--set",
        *settings,
        folder=Path.cwd(),
    )
    return folder / "run"


def test_mle_step_against_eole(contest: Contest, run: Path, eole_steps: dict[str, list[float]]) -> None:
    """The times are from each program's own log, and each ran alone."""
    clock = [entry["seconds"] for entry in Run.open(run).log() if entry["split"] == "train"]
    trials = {name: median(times) for name, times in eole_steps.items()}
    best = min(trials, key=trials.__getitem__)
    result = Race(best, trials, spans(clock, [1] * STEPS), eole_steps[best])
    contest.record(result, 3, flops=6 * batch_tokens(run.parent) * SHAPE.words * SHAPE.hidden)


@contextmanager
def predicting(eole: str, folder: Path, dtype: str) -> Iterator[Work]:
    """`eole predict`, with its model loaded once."""
    words = (
        Path(eole).with_name("python"), Path(__file__).with_name("eole_predict.py"),
        "-model_path", "model-True", "-src", "some", "-output", f"answers-{dtype}",
        "-beam_size", 5, "-batch_size", SHAPE.rows, "-batch_type", "sents",
        "-compute_dtype", dtype, "-min_length", LENGTH, "-max_length", LENGTH, "-max_length_ratio", 0,
    )  # fmt: skip
    with subprocess.Popen(
        list(map(str, words)), cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def predict() -> None:
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == f"{QUERIES}\n"

        yield predict


@pytest.mark.usefixtures("eole_steps")
def test_beam_5_against_eole(contest: Contest, eole: str, folder: Path, run: Path) -> None:
    """Every reply has the same length on both sides, so neither model's weights change the work."""
    bot = aelfast.load(run, "cpu", min_length=LENGTH, max_length=LENGTH)
    queries = (folder / "some").read_text().splitlines()
    with ExitStack() as stack:
        rivals = {
            f"eole, {dtype}": stack.enter_context(predicting(eole, folder, dtype))
            for dtype in ("bf16", "fp32")
        }
        result = race(lambda: bot.reply(queries), rivals, contest.device)
    contest.record(result, 5, flops=2 * QUERIES * (5 * LENGTH + 1) * SHAPE.words * SHAPE.hidden)
