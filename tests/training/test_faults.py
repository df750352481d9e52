import errno
import multiprocessing
import os
import signal
from itertools import pairwise

import pytest
import torch
from filelock import FileLock

import aelfast
from aelfast.cli import main
from aelfast.runs import Run
from aelfast.training.checkpoints import Checkpoints
from aelfast.training.stages.likelihood import Mle
from tests.helpers import PAIRS, train_arguments, train_tiny
from tests.training.support import (
    ALL_STAGES,
    Died,
    before_step,
    changed,
    die,
    every_stage,
    records,
    refusal,
    signalled,
    snapshot,
)

EVERY_STEP = {"machine.checkpoint_seconds": 0, "machine.log_every": 1}
# Dropout and noise make the result depend on the random numbers, and no guard hides a stage's weights.
RANDOM = {"model.dropout": 0.2, "ael.guard": False, "regs.guard": False, "mle.validate_every": 3}


def interrupted(arguments, stage, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Died):
        before_step(patch, stage, step, die)
        main(arguments)


@pytest.fixture(scope="module")
def processes():
    """Real processes that start at once, because they are forked from one that has imported the trainer."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training.support", "aelfast.training.trainer", "torch._dynamo"])
    return context


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert main(every_stage(folder, steps=4, settings=RANDOM | {"machine.log_every": 1})) == 0
    return folder / "run"


@pytest.mark.parametrize(
    ("number", "status", "step"), [(signal.SIGINT, 130, 2), (signal.SIGTERM, 143, 2), (signal.SIGKILL, -9, 1)]
)
def test_a_signal_in_every_stage_leaves_the_same_bits(
    tmp_path, undisturbed, processes, capfd, number, status, step
):
    often = EVERY_STEP if number == signal.SIGKILL else {"machine.log_every": 1}
    arguments = every_stage(tmp_path, steps=4, settings=RANDOM | often)
    for stage in ALL_STAGES:
        process = processes.Process(target=signalled, args=(arguments, stage, 2, number))
        process.start()
        process.join()
        assert process.exitcode == status
    capfd.readouterr()
    assert main(arguments) == 0
    assert f"resuming from stage regs, step {step}" in capfd.readouterr().err
    assert not changed(tmp_path / "run", undisturbed)
    assert records(tmp_path / "run") == records(undisturbed)
    assert Run.open(tmp_path / "run").config.decoding == Run.open(undisturbed).config.decoding


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe", ["gan-ael", "gan-ael-paper", "adver-regs"])
def test_20_steps_equal_7_a_kill_and_13(tmp_path, recipe, precision, capsys):
    settings = RANDOM | {"machine.precision": precision, "regs.reward": "prefixes", "decoding.max_length": 4}
    whole = train_tiny(tmp_path, recipe, steps=20, settings=settings, out="whole")
    arguments = train_arguments(tmp_path, recipe, steps=20, settings=settings | EVERY_STEP)
    stages = Run.open(whole).config.stages
    for stage in stages:
        interrupted(arguments, stage, 8)
    assert main(arguments) == 0
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("resuming")]
    assert said == [f"resuming from stage {stage}, step 7" for stage in stages]
    assert not changed(tmp_path / "run", whole)


def test_a_run_from_another_resumes_too(tmp_path):
    first = train_tiny(tmp_path, out="first")
    whole = train_tiny(tmp_path, "gan-ael", "--from", first, settings=RANDOM, out="whole")
    arguments = train_arguments(tmp_path, "gan-ael", "--from", first, settings=RANDOM)
    interrupted(arguments, "discriminator", 3)
    assert main(arguments) == 0
    assert not changed(tmp_path / "run", whole)


def test_a_run_can_answer_before_it_has_finished(tmp_path):
    interrupted(train_arguments(tmp_path, settings={"mle.validate_every": 2}), "mle", 4)
    assert not Run.open(tmp_path / "run").summary().finished
    assert all(aelfast.load(tmp_path / "run").reply(["hi"]))


@pytest.mark.parametrize(
    ("stage", "step", "back"), [("mle", 4, "mle, step 2"), ("ael", 1, "discriminator, step 5")]
)
def test_a_checkpoint_cut_in_half_gives_way_to_the_one_before(tmp_path, capsys, stage, step, back):
    arguments = train_arguments(tmp_path, "gan-ael", settings=RANDOM | EVERY_STEP)
    interrupted(arguments, stage, step)
    newest = Checkpoints(tmp_path / "run" / "checkpoints").files()[-1]
    os.truncate(newest, newest.stat().st_size // 2)
    assert main(arguments) == 0
    said = capsys.readouterr().err
    assert f"{newest.name} is damaged" in said
    assert f"resuming from stage {back}" in said
    whole = train_tiny(tmp_path, "gan-ael", settings=RANDOM | EVERY_STEP, out="whole")
    assert not changed(tmp_path / "run", whole)
    assert records(tmp_path / "run") == records(whole)


def test_without_any_good_checkpoint_the_weights_are_not_thrown_away(tmp_path, capsys):
    arguments = train_arguments(tmp_path, settings=RANDOM | EVERY_STEP)
    interrupted(arguments, "mle", 5)
    for file in (tmp_path / "run" / "checkpoints").iterdir():
        file.write_bytes(b"")
    before = snapshot(tmp_path / "run")
    assert "no checkpoint that can be read" in refusal(arguments, capsys)
    assert snapshot(tmp_path / "run") == before


def fill_disk(patch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", no_space)
    patch.setattr("aelfast.training.logs._append", no_space)


def test_a_disk_that_is_full_for_a_while_costs_nothing(tmp_path, monkeypatch, capsys):
    with pytest.MonkeyPatch.context() as disk:
        before_step(monkeypatch, "mle", 2, lambda: fill_disk(disk))
        before_step(monkeypatch, "mle", 5, disk.undo)
        run = train_tiny(tmp_path, settings=RANDOM | EVERY_STEP)
    assert "could not save a checkpoint (No space left on device)" in capsys.readouterr().err
    monkeypatch.undo()
    assert not changed(run, train_tiny(tmp_path, settings=RANDOM, out="whole"))


def test_a_disk_that_stays_full_leaves_the_checkpoint_before(tmp_path, capsys):
    arguments = train_arguments(tmp_path, settings=RANDOM | EVERY_STEP)
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, "mle", 3, lambda: fill_disk(patch))
        assert "No space left on device" in refusal(arguments, capsys)
    assert not list((tmp_path / "run").rglob(".partial"))
    assert main(arguments) == 0
    assert "resuming from stage mle, step 2" in capsys.readouterr().err
    assert not changed(tmp_path / "run", train_tiny(tmp_path, settings=RANDOM, out="whole"))


def poison(patch, steps, only_gradient=False):
    """Make the MLE loss, or just its gradient, NaN at `steps`. Gives the weights before each step."""
    loss, seen = Mle.loss, []

    def poisoned(self, batch, totals):
        seen.append(self.generator.cell.weight_hh.detach().clone())
        losses = loss(self, batch, totals)
        if len(seen) in steps and only_gradient:
            losses["loss"].register_hook(lambda gradient: gradient * torch.nan)
        elif len(seen) in steps:
            losses["loss"] = losses["loss"] * torch.nan
        return losses

    patch.setattr(Mle, "loss", poisoned)
    return seen


@pytest.mark.parametrize("only_gradient", [False, True])
def test_a_nan_skips_its_step(tmp_path, monkeypatch, capsys, only_gradient):
    seen = poison(monkeypatch, {2, 3, 5}, only_gradient)
    run = train_tiny(tmp_path, steps=7)
    assert [torch.equal(a, b) for a, b in pairwise(seen)] == [
        False,
        True,
        True,
        False,
        True,
        False,
    ]
    assert capsys.readouterr().err.count("skipped step") == 3
    assert all(weight.isfinite().all() for weight in Run.open(run).weights().values())


def test_repeated_nans_stop_training_at_the_last_good_checkpoint(tmp_path, capsys):
    arguments = train_arguments(tmp_path, steps=9, settings=EVERY_STEP)
    with pytest.MonkeyPatch.context() as patch:
        poison(patch, range(4, 99))
        assert "NaN or infinite 3 steps in a row" in refusal(arguments, capsys)
    assert main(arguments) == 0
    assert "resuming from stage mle, step 3" in capsys.readouterr().err
    assert not changed(tmp_path / "run", train_tiny(tmp_path, steps=9, out="whole"))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pairs": [*PAIRS, PAIRS[0][::-1]]}, "the data"),
        ({"pairs": [*PAIRS, *[("brand new", "words here")] * 9]}, "the vocabulary had"),
        ({"settings": {"text.max_vocabulary": 20}}, "text.max_vocabulary was 150000 and is now 20"),
        ({"settings": {"model.hidden_size": 13}}, "model.hidden_size was 12 and is now 13"),
        ({"recipe": "gan-ael"}, 'name was "seq2seq" and is now "gan-ael"'),
        ({"settings": {"ael.learning_rate": 4e-4}}, "ael.learning_rate was"),
        ({"steps": 9}, "training.max_steps was 5 and is now 9"),
    ],
)
def test_another_job_in_the_same_folder_is_refused(tmp_path, capsys, finished, change, message):
    if finished:
        train_tiny(tmp_path)
    else:
        interrupted(train_arguments(tmp_path, settings=EVERY_STEP), "mle", 3)
    before = snapshot(tmp_path / "run")
    assert message in refusal(train_arguments(tmp_path, **change), capsys)
    assert snapshot(tmp_path / "run") == before


def test_a_finished_run_is_replaced_only_when_asked(tmp_path, capsys):
    run = train_tiny(tmp_path)
    (run / "notes.txt").write_text("mine")
    before = snapshot(run)
    train_tiny(tmp_path)
    assert "already finished" in capsys.readouterr().err
    assert snapshot(run) == before
    train_tiny(tmp_path, "mmi-anti", "--overwrite", steps=2)
    assert records(run) == records(train_tiny(tmp_path, "mmi-anti", steps=2, out="fresh"))
    assert (run / "notes.txt").read_text() == "mine"


def test_a_command_with_overwrite_resumes_too(tmp_path, capsys):
    train_tiny(tmp_path, "mmi-anti")
    arguments = train_arguments(tmp_path, "seq2seq", "--overwrite", settings=EVERY_STEP)
    interrupted(arguments, "mle", 3)
    assert main(arguments) == 0
    assert "resuming from stage mle, step 2" in capsys.readouterr().err


def test_a_model_too_large_for_memory_is_refused(tmp_path, capsys):
    assert "out of memory" in refusal(
        train_arguments(tmp_path, settings={"model.embedding_size": 10**6, "model.hidden_size": 10**6}),
        capsys,
    )


@pytest.mark.parametrize("name", ["thesis.txt", "run.json", "model.safetensors"])
@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_someone_elses_folder_is_left_alone(tmp_path, capsys, name, flags):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    assert "not " in refusal(train_arguments(tmp_path, "seq2seq", *flags), capsys)
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [(name, "{}")]


def test_a_run_cannot_start_from_its_own_folder(tmp_path, capsys):
    run = train_tiny(tmp_path)
    assert "same folder" in refusal(
        train_arguments(tmp_path, "gan-ael", "--from", run, "--overwrite"), capsys
    )


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_two_trainers_cannot_write_one_folder(tmp_path, monkeypatch, capsys, flags):
    second, lines = train_arguments(tmp_path, "seq2seq", *flags), []
    before_step(monkeypatch, "mle", 3, lambda: lines.append(refusal(second, capsys)))
    run = train_tiny(tmp_path)
    assert ["another trainer is writing" in line for line in lines] == [True]
    assert Run.open(run).summary().finished
    with FileLock(run / ".lock", blocking=False) as lock:
        assert lock.is_locked
