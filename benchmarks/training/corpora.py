"""The two corpora, and the rivals' settings on each."""

import random
import string
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

HELD_OUT = 2000


class Case(NamedTuple):
    """The files are `prefix` + .train.tsv, .valid.tsv and .test.tsv."""

    name: str
    prefix: Path
    steps: int
    min_count: int
    # The adaptive softmax's options: of those tried, the ones with the best perplexity.
    adaptive: str
    # How many times sooner we should be than the released command and than the adaptive softmax.
    targets: tuple[float, float]

    def file(self, split: str) -> str:
        return f"{self.prefix}.{split}.tsv"


def dialogue(prefix: Path) -> Case:
    return Case("dialogue", prefix, 2600, 0, "--cutoffs 1500 6000 --div-value 1.5", (4, 2))


def halves(sentences: Path, folder: Path) -> Case:
    """Each sentence's first half, answered by its second. Every string between spaces is a word."""
    # Respelled, so that the English tokeniser keeps it whole in any script.
    spellings = defaultdict(map("".join, product(string.ascii_lowercase, repeat=5)).__next__)
    lines = map(str.split, sentences.read_text(encoding="utf-8").split("\n"))
    rows = [[spellings[word] for word in words] for words in lines if len(words) > 1]
    pairs = [f"{' '.join(row[: len(row) // 2])}\t{' '.join(row[len(row) // 2 :])}\n" for row in rows]
    random.Random(0).shuffle(pairs)
    case = Case("halves", folder / "halves", 1500, 1, "--cutoffs 2000 10000 50000 --div-value 2", (15, 3))
    splits = {
        "test": pairs[:HELD_OUT],
        "valid": pairs[HELD_OUT : 2 * HELD_OUT],
        "train": pairs[2 * HELD_OUT :],
    }
    for split, some in splits.items():
        Path(case.file(split)).write_text("".join(some))
    return case
