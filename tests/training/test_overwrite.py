"""What a trainer may remove from a run folder, and when."""

import os
import shutil
from pathlib import Path

import pytest

import aelfast
from aelfast.cli import main
from aelfast.runs import Run
from tests.helpers import PAIRS, train_arguments, train_tiny
from tests.training.support import (
    EVERY_STEP,
    before_step,
    changed,
    cut_in_half,
    fill_disk,
    interrupted,
    records,
    refusal,
    snapshot,
    zero_last_eighth,
)

# Other words and sizes than the old run's, so that no file of one run fits the other.
NEW = {
    "pairs": PAIRS[:12],
    "steps": 4,
    "settings": EVERY_STEP | {"model.hidden_size": 5, "mle.validate_every": 3},
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("new"), **NEW)


@pytest.fixture
def run(old, tmp_path):
    return shutil.copytree(old, tmp_path / "run")


@pytest.fixture
def overwrite(tmp_path):
    return train_arguments(tmp_path / "data", "seq2seq", "--overwrite", out=tmp_path / "run", **NEW)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same(run, other):
    assert not changed(run, other)
    assert records(run) == records(other)
    assert names(run) == names(other)
    assert len(names(run / "tensorboard")) == 1


def test_a_finished_run_is_replaced_only_when_asked(tmp_path, run, overwrite, new, capsys):
    before = snapshot(run)
    train_tiny(tmp_path)
    assert "already finished" in capsys.readouterr().err
    assert snapshot(run) == before
    assert main(overwrite) == 0
    assert_same(run, new)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_the_old_run_stays_until_the_new_one_has_weights(run, overwrite, new, capsys, fault):
    before = snapshot(run)
    if fault == "kill":
        interrupted(overwrite, "mle", 3)
    else:
        with pytest.MonkeyPatch.context() as patch:
            before_step(patch, "mle", 3, lambda: fill_disk(patch))
            assert "No space left" in refusal(overwrite, capsys)
    assert before.items() <= snapshot(run).items()
    assert all(aelfast.load(run).reply(["hi"]))
    assert main(overwrite) == 0
    assert "resuming from stage mle, step 2" in capsys.readouterr().err
    assert_same(run, new)


def test_a_kill_between_any_two_renames_leaves_a_whole_run(tmp_path, overwrite, new):
    run, unfinished, rename, sizes = tmp_path / "run", tmp_path / "old", os.replace, []
    interrupted(
        train_arguments(tmp_path, steps=9, settings=NEW["settings"] | {"model.hidden_size": 7}, out="old"),
        "mle",
        8,
    )
    shutil.copytree(unfinished, run)

    def copy_and_rename(*paths):
        """The copy is what a kill would leave. An exception would let the trainer tidy up."""
        shutil.copytree(run, tmp_path / f"killed-{len(sizes)}")
        sizes.append(aelfast.load(run).config.model.hidden_size)
        rename(*paths)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", copy_and_rename)
        assert main(overwrite) == 0
    assert sizes == sorted(sizes, reverse=True) and set(sizes) == {7, 5}
    for number in range(sizes.index(5) - 1, sizes.index(5) + 5):
        shutil.rmtree(run)
        (tmp_path / f"killed-{number}").rename(run)
        assert main(overwrite) == 0
        assert_same(run, new)


def test_a_users_files_stay(run, overwrite):
    mine = [
        run / name
        for name in (
            "notes.txt",
            "tensorboard/mine",
            "checkpoints/notes.txt",
            "checkpoints/20270102.safetensors",
        )
    ]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    interrupted(overwrite, "mle", 4)
    assert main(overwrite) == 0
    assert [file.read_text() for file in mine] == ["mine"] * 4
    assert names(run / "checkpoints") == ["20270102.safetensors", "notes.txt"]


@pytest.mark.parametrize("name", ["model.safetensors", "run.json", "vocabulary.json"])
@pytest.mark.parametrize("damage", [cut_in_half, zero_last_eighth, Path.unlink])
def test_a_damaged_finished_run_is_an_error_and_can_be_overwritten(
    tmp_path, run, overwrite, new, capsys, name, damage
):
    damage(run / name)
    line = refusal(train_arguments(tmp_path), capsys)
    assert name in line and "--overwrite" in line
    assert main(overwrite) == 0
    assert_same(run, new)
    assert Run.open(run).summary().finished
