"""What the trainer's tests share."""

import errno
import os
from itertools import islice, product

import pytest
import torch

from aelfast import models
from aelfast.cli import main
from aelfast.runs import Run
from aelfast.text.corpus import prepare
from aelfast.text.readers import ReadOptions
from aelfast.training.cluster import Cluster
from aelfast.training.recipe import resolve
from aelfast.training.stages import build_stages
from aelfast.training.steps import Stepper
from aelfast.training.validation import Validation
from tests.helpers import PAIRS, SENTENCES, TINY, train_arguments, write_pairs

ALL_STAGES = [
    "mimic",
    "lm_pretraining",
    "mle",
    "language_model",
    "tune_mmi",
    "matcher",
    "discriminator",
    "ael",
    "regs",
]
EVERY_STEP = {"machine.checkpoint_seconds": 0, "machine.log_every": 1}

# Pairs with more words than a sampled softmax draws, and the settings that train on one.
_WORDS = ["".join(letters) for letters in islice(product("bdgkmpst", "aeiou", repeat=3), 2000)]
MANY_WORDS = [(f"{a} {b} now", f"yes {c} {d}") for a, b, c, d in zip(*[iter(_WORDS)] * 4, strict=True)]
SAMPLED = {"training.softmax": "sampled", "text.min_count": 1}


def every_stage(folder, *flags, stages=ALL_STAGES, settings=None, **options):
    """The arguments of one run that goes through `stages` on a mixed-unit model."""
    grid = {"tune_mmi.weights": [0.1, 0.5], "tune_mmi.words": [1, 3], "tune_mmi.length_bonuses": [0]}
    settings = {"stages": stages, "decoding.beam": 2, "decoding.max_length": 6, **grid, **(settings or {})}
    return train_arguments(folder, "mixed-two-step", *flags, settings=settings, **options)


def refusal(arguments, capsys):
    """The one line with which `aelfast` refuses `arguments`."""
    capsys.readouterr()
    assert main(arguments) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("aelfast: error: ")
    return line


def records(run, stage=None, split=None):
    """The log, without what depends on the clock."""
    return [
        {key: value for key, value in record.items() if key not in ("time", "seconds", "tokens_per_second")}
        for record in Run.open(run).log()
        if stage in (None, record["stage"]) and split in (None, record["split"])
    ]


def changed(first, second):
    """The names of the weights that differ in any bit between two runs, among those that both have."""
    first, second = Run.open(first).weights(), Run.open(second).weights()
    return {name for name in first.keys() & second.keys() if not torch.equal(first[name], second[name])}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def before_step(patch, stage, step, action):
    """Call `action` just before `stage` takes its step number `step`, counted from 1."""
    take = Stepper.step

    def step_after_action(self, index, rate_share):
        if (self.stage.name, index + 1) == (stage, step):
            action()
        return take(self, index, rate_share)

    patch.setattr(Stepper, "step", step_after_action)


class Died(BaseException):
    """Stands for a death that leaves no time to save."""


def die():
    raise Died


def interrupted(arguments, stage, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Died):
        before_step(patch, stage, step, die)
        main(arguments)


def fill_disk(patch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", no_space)
    patch.setattr("aelfast.training.logs._append", no_space)


def cut_in_half(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_last_eighth(file):
    content = file.read_bytes()
    file.write_bytes(content[: -len(content) // 8].ljust(len(content), b"\0"))


def signalled(arguments, stage, step, number):
    """A process's whole work: train, and get the signal `number` during that step."""
    before_step(pytest.MonkeyPatch(), stage, step, lambda: os.kill(os.getpid(), number))
    raise SystemExit(main(arguments))


def make_stage(folder, recipe, name, settings=None, pairs=PAIRS):
    """A stage of a tiny `recipe`, on new networks, ready to be stepped by hand."""
    config = resolve(recipe, TINY | (settings or {}))
    data, text = str(write_pairs(folder / "pairs.tsv", pairs)), folder / "text.txt"
    text.write_text("\n".join(SENTENCES))
    corpus = prepare([data], [data], [str(text)], config.text, ReadOptions(), 0)
    cluster = Cluster(config.machine)
    cluster.seed(0)
    networks = models.build(config.model, corpus.codec).to(cluster.device)
    stages = build_stages(config, networks, corpus, Validation(corpus.valid, config.training, cluster))
    return Stepper(stages[config.stages.index(name)], cluster)


def gradients(networks):
    return {name: p.grad.clone() for name, p in networks.named_parameters() if p.grad is not None}
