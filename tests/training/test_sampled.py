"""The likelihood stages on a sampled softmax."""

import re
import string
from itertools import count, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import aelfast
from aelfast.cli import main
from aelfast.models.generator import Generator
from aelfast.models.word_types import WordTypes
from aelfast.nn.sampled_loss import SAMPLES
from aelfast.training import meter
from aelfast.training.stages import likelihood
from tests.helpers import train_arguments, write_pairs
from tests.training.support import (
    MANY_WORDS,
    SAMPLED,
    Died,
    before_step,
    changed,
    die,
    every_stage,
    gradients,
    make_stage,
    records,
)

STAGES = ["mimic", "lm_pretraining", "mle", "language_model"]


@pytest.mark.parametrize(
    ("words", "width", "softmax", "device", "sampled"),
    [(4096, 200, "auto", "cpu", True), (4096, 200, "auto", "cuda", False), (4096, 200, "full", "cpu", False),
     (3000, 200, "auto", "cpu", False), (4096, 50, "auto", "cpu", False),
     (3000, 50, "sampled", "cuda", True)],
)  # fmt: skip
def test_it_is_the_default_for_large_tables_on_a_cpu(tmp_path, words, width, softmax, device, sampled):
    names = map("".join, product(string.ascii_lowercase, repeat=3))
    pairs = [(next(names), next(names)) for _ in range(words // 2)]
    settings = SAMPLED | {"training.softmax": softmax, "model.hidden_size": width}
    stage = make_stage(tmp_path, "seq2seq", "mle", settings, pairs).stage
    assert stage.prefers_sampling(torch.device(device)) == sampled


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("seq2seq", "mle"), ("mmi-anti", "language_model"), ("mixed", "mle"), ("mixed-lm", "lm_pretraining")],
)
def test_a_step_has_few_rows_and_the_same_gradient_in_any_parts(tmp_path, recipe, name):
    found = []
    for parts in (1, 3):
        stepper = make_stage(tmp_path, recipe, name, SAMPLED | {"machine.accumulate": parts}, MANY_WORDS)
        stepper._shared.manual_seed(0)
        stepper.add_gradients(stepper.stage.phases(0)[0], np.arange(7))
        for table in stepper.stage.model.tables():
            assert table.grad.is_sparse and table.grad.coalesce()._nnz() < SAMPLES + 200 < len(table)
        found.append({key: value.to_dense() for key, value in gradients(stepper.stage.networks).items()})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_run_resumes_to_the_same_bits_and_on_the_loss_that_it_began_with(tmp_path, stage):
    settings = SAMPLED | {"machine.checkpoint_seconds": 0, "mle.lm_weight": 0.5, "training.valid_pairs": 8}
    settings |= {"machine.precision": "bfloat16", f"{stage}.validate_every": 2}
    stages = STAGES[: STAGES.index(stage) + 1]
    if "mle" not in stages:
        del settings["mle.lm_weight"]
    whole, cut = (
        every_stage(tmp_path, stages=stages, settings=settings, pairs=MANY_WORDS, steps=6, out=out)
        for out in ("whole", "cut")
    )
    assert main(whole) == 0
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Died):
        before_step(patch, stage, 4, die)
        main(cut)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(likelihood.Likelihood, "prefers_sampling", lambda *_: False)  # As on another device.
        assert main(cut) == 0
    assert not changed(tmp_path / "whole", tmp_path / "cut")


def test_it_learns_as_the_full_softmax_does_and_reports_only_exact_perplexities(tmp_path):
    valid, found = write_pairs(tmp_path / "valid.tsv", MANY_WORDS[:40]), {}
    for softmax in ("sampled", "full"):
        settings = SAMPLED | {"training.softmax": softmax, "mle.batch_size": 64}
        flags = "seq2seq", "--valid", valid
        assert (
            main(
                train_arguments(tmp_path, *flags, pairs=MANY_WORDS, steps=60, settings=settings, out=softmax)
            )
            == 0
        )
        logged = records(tmp_path / softmax, split="train")
        assert {"perplexity" in record for record in logged} == {softmax == "full"}
        assert logged[-1]["loss"] < logged[0]["loss"] - 0.5
        found[softmax] = records(tmp_path / softmax, split="valid")[-1]["perplexity"]
    assert found["sampled"] == pytest.approx(found["full"], rel=0.15)
    assert aelfast.load(tmp_path / "sampled").perplexity(MANY_WORDS[:40]) == pytest.approx(
        found["sampled"], 0.01
    )


def test_costly_validations_are_rare_until_the_pairs_repeat(tmp_path):
    stage = make_stage(tmp_path, "seq2seq", "mle", SAMPLED | {"mle.batch_size": 1}, MANY_WORDS).stage
    assert stage.pairs.steps_per_epoch(1) == 500
    assert [step for step in range(1, 1000) if stage.validates_at(step, 1000)] == [625, 750, 875]
    stage.sampled = False
    assert sum(stage.validates_at(step, 1000) for step in range(1, 1001)) == 20


@pytest.mark.parametrize("autocast", [False, True])
def test_projecting_each_word_once_changes_nothing(tmp_path, monkeypatch, autocast):
    stage = make_stage(tmp_path, "seq2seq", "mle").stage
    model, batch, calls = stage.generator, stage.pairs.batch(np.arange(0, 80, 2)), []
    spread, found = WordTypes.spread, []
    monkeypatch.setattr(WordTypes, "spread", lambda *args: calls.append(len(args[1])) or spread(*args))
    for predict in (type(model)._predict, Generator._predict):
        with torch.autocast("cpu", enabled=autocast):
            features = predict(model, batch)[0]
        slopes = torch.autograd.grad(features.sin().sum(), list(model.parameters()), allow_unused=True)
        found.append([features.float(), *(slope.to_dense() for slope in slopes if slope is not None)])
    assert len(calls) == 2 and max(calls) < len(features) / 4
    for ours, plain in zip(*found, strict=True):
        assert (ours - plain).norm() <= (0.01 if autocast else 1e-5) * plain.norm()


def test_a_log_file_gets_the_time_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=count(0, 5).__next__))
    assert main(train_arguments(tmp_path, steps=10, settings={"machine.log_every": 1})) == 0
    lines = re.findall(r"mle: step (\d+) of 10, loss [\d.]+, (\S+) left", capsys.readouterr().err)
    assert lines == [("2", "00:40"), ("8", "00:10")]
