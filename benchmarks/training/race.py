"""Runs the contestants, each as a whole program on one thread with an empty corpus cache."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch

import aelfast
from aelfast.runs import Run
from aelfast.text.batches import Batch
from aelfast.text.readers import ReadOptions, read_pairs
from benchmarks.training.corpora import Case

ROOT = Path(__file__).resolve().parents[2]
RELEASED = "5dc0c89"  # The last commit with only the full softmax.
COMMON_WORDS = 2000
# Shorter runs, as shares of the steps, give our curve. The rate decays within each.
SHARES = 0.25, 0.5, 0.75, 0.9, 0.95


def build_released(folder: Path) -> Path:
    if not list(folder.glob("aelfast/_cpu*")):
        archive = io.BytesIO(subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT))
        with tarfile.open(fileobj=archive) as files:
            files.extractall(folder, filter="data")
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)
    return folder


def timed(checkout: Path, scratch: Path, *words: object) -> tuple[dict[str, float], str]:
    """The CPU time and peak memory of `python -m words` on the code in `checkout`, and its last line."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        settings = {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment = os.environ | settings | {"AELFAST_CACHE": cache, "PYTHONPATH": str(checkout)}
        command = [
            sys.executable,
            Path(__file__).with_name("usage.py"),
            sys.executable,
            "-m",
            *map(str, words),
        ]
        output = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    *_, printed, usage = output.splitlines()
    return json.loads(usage), printed


def train(case: Case, checkout: Path, scratch: Path, seed: int, steps: int) -> dict[str, Any]:
    out = scratch / "run"
    files = case.file("train"), "--valid", case.file("valid"), "--out", out
    options = "--max-steps", steps, "--seed", seed, "--set", f"text.min_count={case.min_count}"
    cost = timed(checkout, scratch, "aelfast", "train", "seq2seq", *files, *options)[0]
    log = [entry for entry in Run.open(out).log() if entry["split"] == "valid"]
    found = {"steps": steps, "curve": [(entry["seconds"], entry["perplexity"]) for entry in log]}
    found |= {"valid": min(entry["perplexity"] for entry in log), **cost}
    found |= held_out_scores(out, case.file("test")) if steps == case.steps else {}
    shutil.rmtree(out)
    return found


def held_out_scores(run: Path, file: str) -> dict[str, float]:
    """The exact perplexity of the replies' words, and of those outside the commonest."""
    bot, pairs = aelfast.load(run, "cpu"), list(read_pairs([file], ReadOptions(), "en"))
    generator, losses, ids = bot.networks.generator, [], []
    output = generator.frozen_output(bot.precision)
    for start in range(0, len(pairs), 128):
        queries, replies = zip(*pairs[start : start + 128], strict=True)
        batch = Batch(bot.codec.encode_queries(queries), bot.codec.encode_replies(replies))
        with torch.autocast("cpu", enabled=bot.precision == torch.bfloat16):
            log_probs = generator.score(batch, output).log_probs
        real = torch.arange(log_probs.shape[1]) < batch.reply.lengths[:, None]
        losses.append(-log_probs[real].double())
        ids.append(batch.reply.ids[real])
    loss, rare = torch.cat(losses), torch.cat(ids) >= COMMON_WORDS  # Ids are in order of frequency.
    return {"words": len(bot.codec), "test": loss.mean().exp().item(), "rare": loss[rare].mean().exp().item()}


def adaptive(case: Case, scratch: Path, seed: int) -> dict[str, Any]:
    files = case.file("train"), case.file("valid")
    options = "--steps", case.steps, "--seed", seed, "--min-count", case.min_count, *case.adaptive.split()
    cost, printed = timed(ROOT, scratch, "benchmarks.training.adaptive", *files, *options)
    curve = json.loads(printed)
    return cost | {"seconds": curve[-1][0], "valid": curve[-1][1], "curve": curve}


def race(case: Case, released: Path, scratch: Path, seeds: list[int]) -> dict[str, Any]:
    """The adaptive softmax and our shorter runs take the first seed alone."""
    found: dict[str, Any] = {"targets": case.targets, "seeds": seeds, "ours": [], "released": []}
    for seed in seeds:
        found["ours"].append(train(case, ROOT, scratch, seed, case.steps))
        found["released"].append(train(case, released, scratch, seed, case.steps))
    found["shorter"] = [train(case, ROOT, scratch, seeds[0], round(share * case.steps)) for share in SHARES]
    return found | {"adaptive": adaptive(case, scratch, seeds[0]) | {"options": case.adaptive}}
