import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock
from torch.distributed.distributed_c10d import _set_pg_timeout

import aelfast
from aelfast.cli import main
from aelfast.runs import Run, files
from aelfast.training import trainer
from aelfast.training.checkpoints import Checkpoints
from aelfast.training.stages.likelihood import Mle
from tests.helpers import PAIRS, train_arguments, train_tiny
from tests.training.support import (
    ALL_STAGES,
    EVERY_STEP,
    before_step,
    changed,
    cut_in_half,
    every_stage,
    fill_disk,
    interrupted,
    records,
    refusal,
    signalled,
    snapshot,
    zero_last_eighth,
)

# Dropout and noise make the result depend on the random numbers, and no guard hides a stage's weights.
RANDOM = {"model.dropout": 0.2, "ael.guard": False, "regs.guard": False, "mle.validate_every": 3}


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
@pytest.mark.parametrize("damage", [cut_in_half, zero_last_eighth])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys, damage, stage, step, back):
    arguments = train_arguments(tmp_path, "gan-ael", settings=RANDOM | EVERY_STEP)
    interrupted(arguments, stage, step)
    newest = Checkpoints(tmp_path / "run").files()[-1]
    damage(newest)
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
        ({"settings": {"mle.clip": 1.0}}, "mle.clip was"),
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


def test_a_failed_run_answers_with_its_best_weights(tmp_path, capsys):
    settings = {"mle.validate_every": 1, "mle.decay": 0}
    with pytest.MonkeyPatch.context() as patch:
        poison(patch, range(4, 99))
        refusal(train_arguments(tmp_path, steps=9, settings=settings), capsys)
    assert not changed(tmp_path / "run", train_tiny(tmp_path, steps=3, settings=settings, out="three"))


def test_a_short_run_writes_its_weights_twice_at_most_and_no_checkpoint(tmp_path, monkeypatch):
    written, write = [], files.write_atomically
    monkeypatch.setattr(
        files, "write_atomically", lambda path, *parts: (written.append(path.name), write(path, *parts))
    )
    settings = {"machine.checkpoint_seconds": 1000, "mle.validate_every": 2}
    train_tiny(tmp_path, steps=8, settings=settings)
    assert written == ["model.safetensors"] * 2
    train_tiny(tmp_path, steps=2, settings=settings, out="once")
    assert written == ["model.safetensors"] * 3


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    settings = {"machine.checkpoint_seconds": 1000, "mle.validate_every": 2}
    interrupted(train_arguments(tmp_path, settings=settings), "mle", 4)
    run, whole = (train_tiny(tmp_path, settings=settings, out=out) for out in ("run", "whole"))
    assert not changed(run, whole)
    assert records(run) == records(whole)


def slow_to_tokenise(arguments, rank, store):
    """One of two processes. Their default group's patience is shorter than the first one's tokenising."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["AELFAST_CACHE"] = str(store.with_name(f"cache-{rank}"))
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    prepare, report = trainer.prepare, trainer.Trainer._report

    def slowly(*inputs):
        _set_pg_timeout(timedelta(seconds=1))
        time.sleep(2 * (rank == 0))
        return prepare(*inputs)

    def afterwards(*inputs):
        dist.barrier()
        _set_pg_timeout(timedelta(minutes=10))
        report(*inputs)

    trainer.prepare, trainer.Trainer._report = slowly, afterwards
    raise SystemExit(main(arguments))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_process_waits_for_as_long_as_another_tokenises(tmp_path, processes):
    arguments = train_arguments(tmp_path, steps=1)
    both = [
        processes.Process(target=slow_to_tokenise, args=(arguments, rank, tmp_path / "store"))
        for rank in (0, 1)
    ]
    for process in both:
        process.start()
    for process in both:
        process.join()
    assert [process.exitcode for process in both] == [0, 0]
