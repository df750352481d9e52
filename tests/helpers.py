"""A tiny corpus and tiny runs, for the tests of anything that needs a trained model."""

from itertools import product
from pathlib import Path

from aelfast.cli import main

THINGS = ["tea", "coffee", "music", "films", "books", "dogs", "cats", "rain", "snow", "chess"]
NAMES = ["Anna", "Boris", "Carla", "Dmitri", "Elena", "Farid"]
PAIRS = [
    *((f"do you like {thing}?", f"yes, i like {thing}.") for thing in THINGS),
    *((f"tell me about {thing}", f"{thing}? i know very little about {thing}, sorry.") for thing in THINGS),
    *((f"my name is {name}.", f"hello, {name}!") for name in NAMES),
    *((f"does {name} like {thing}?", f"no, {name} hates {thing}.") for name, thing in product(NAMES, THINGS)),
    ("hi", "hello"),
    ("how are you?", "fine, thanks."),
    ("bye", "see you"),
]
SENTENCES = [f"today {name} talks about {thing}." for name, thing in product(NAMES, THINGS)]

TINY = {
    "model.embedding_size": 8,
    "model.hidden_size": 12,
    "model.matcher_size": 16,
    "model.filters": 4,
    "model.head_size": 4,
    "model.syllable_size": 3,
    "model.syllable_filters": [2, 3, 3],
    "text.min_length": 1,
    "decoding.max_length": 12,
    "machine.device": "cpu",
    "machine.precision": "float32",
    "regs.completions": 2,
    "regs.discriminator_steps": 2,
    "mle.learning_rate": 0.02,
    **{
        f"{stage}.batch_size": 8
        for stage in ("mimic", "lm_pretraining", "mle", "language_model", "discriminator", "ael", "regs")
    },
}


def write_pairs(path, pairs=PAIRS):
    Path(path).write_text("".join(f"{query}\t{reply}\n" for query, reply in pairs), encoding="utf-8")
    return Path(path)


def train_arguments(folder, recipe="seq2seq", *flags, steps=5, pairs=PAIRS, settings=None, out="run"):
    """The arguments of `aelfast` that train a tiny `recipe` into `folder / out`, on files in `folder`.

    `settings` are by dotted name, and go on top of `TINY`. `flags` are passed on as they are.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    arguments = ["train", recipe, write_pairs(folder / "pairs.tsv", pairs), "--out", folder / out]
    if recipe in ("mixed-lm", "mixed-two-step") and "--text" not in flags:
        (folder / "text.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
        arguments += ["--text", folder / "text.txt"]
    assignments = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in (TINY | (settings or {})).items()
    ]
    return [str(item) for item in (*arguments, "--max-steps", steps, *flags, "--set", *assignments)]


def train_tiny(folder, recipe="seq2seq", *flags, out="run", **options):
    """Train as `train_arguments` says, in this process, and give the run folder. 200 steps learn `PAIRS`."""
    assert main(train_arguments(folder, recipe, *flags, out=out, **options)) == 0
    return Path(folder) / out
