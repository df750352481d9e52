"""Time and memory to prepare a corpus, from half a million to five million pairs.

    python benchmarks/corpus_scale.py [PAIRS ...]

Each figure is of a whole new process, from Python's start and torch's import to the first batch.
The text is synthetic: words drawn by Zipf's law from a million, with capitals and punctuation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WORDS = 1_000_000
START = """
import sys
from aelfast.text.config import TextConfig
from aelfast.text.corpus import prepare
from aelfast.text.readers import ReadOptions
pairs = prepare(sys.argv[1], None, None, TextConfig(), ReadOptions(), seed=0).train
pairs.batch(pairs.indices(0, 128, seed=0))
"""


def write_corpus(path: Path, pairs: int) -> None:
    """Utterances of 10 words and 1.6 marks on average, as in English chat."""
    random = np.random.default_rng(0)
    parts = [consonant + vowel for consonant in "bcdfghklmnprstvw" for vowel in "aeiou"]
    words = [
        "".join(parts[rank // 80**place % 80] for place in range(4) if rank >= 80**place)
        for rank in range(1, WORDS + 1)
    ]
    shares = np.cumsum(1 / (np.arange(WORDS) + 10) ** 1.4)
    with path.open("w") as file:
        for start in range(0, pairs, 10_000):
            ends = np.cumsum(2 + random.negative_binomial(3, 3 / 11, 2 * min(10_000, pairs - start)))
            ranks = np.searchsorted(shares, random.random(ends[-1]) * shares[-1])
            marks = random.choice([" ", ", ", ". "], ends[-1], p=[0.93, 0.05, 0.02])
            marks[ends[0::2] - 1], marks[ends[1::2] - 1] = "?\t", ".\n"
            capitals = np.roll(marks != " ", 1) | (random.random(ends[-1]) < 0.05)
            drawn = zip(ranks.tolist(), capitals.tolist(), marks.tolist(), strict=True)
            file.write(
                "".join((words[rank].title() if big else words[rank]) + mark for rank, big, mark in drawn)
            )


def measure(corpus: Path, cache: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and peak resident gigabytes."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", START, corpus], env=os.environ | {"AELFAST_CACHE": str(cache)}
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"preparing {corpus} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", nargs="*", type=int, default=[500_000, 1_000_000, 2_000_000, 5_000_000])
    sizes = parser.parse_args().pairs
    print("| Pairs | File | First start, CPU (clock) | Pairs a CPU second | Peak memory | Second start |")
    print("|---|---|---|---|---|---|")
    for pairs in sizes:
        with tempfile.TemporaryDirectory() as folder:
            corpus, cache = Path(folder, "pairs.tsv"), Path(folder, "cache")
            write_corpus(corpus, pairs)
            clock, cpu, peak = measure(corpus, cache)
            clock_again, cpu_again, _ = measure(corpus, cache)
            print(
                f"| {pairs:,} | {corpus.stat().st_size / 1e6:.0f} MB | {cpu:.1f} s ({clock:.1f}) "
                f"| {round(pairs / cpu, -3):,.0f} | {peak:.2f} GB | {cpu_again:.1f} s ({clock_again:.1f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
