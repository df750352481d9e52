import json
import pickle
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch

import aelfast
from aelfast.cli import main
from aelfast.errors import UserError
from aelfast.runs import Run
from aelfast.training.stages.ael import Ael
from tests.helpers import train_arguments, train_tiny
from tests.training.support import records

VERSION_1 = Path(__file__).with_name("run_v1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "old")


def edit_manifest(run, change):
    manifest = json.loads((run / "run.json").read_text())
    change(manifest)
    (run / "run.json").write_text(json.dumps(manifest))


def test_a_version_1_folder_still_answers():
    assert json.loads((VERSION_1 / "run.json").read_text())["format_version"] == 1
    assert Run.open(VERSION_1).summary().ended == ("mle", "discriminator", "ael")
    assert aelfast.load(VERSION_1).reply(["hi", "do you like chess?"]) == ["hello", "yes, i like chess."]


def test_a_version_1_folder_can_be_trained_on(tmp_path):
    sizes = {"model.embedding_size": 16, "model.hidden_size": 32}
    new = train_tiny(tmp_path, "seq2seq", "--from", VERSION_1, steps=1, settings=sizes)
    assert records(new, split="train")[0]["perplexity"] < 1.5


def test_the_command_that_began_a_version_1_run_goes_on_with_its_settings(tmp_path, monkeypatch):
    earlier = {
        "min_steps": 400,
        "learning_rate": 4e-4,
        "decay": 0.5,
        "search_weight": 0.35,
        "search_count": 0,
        "mle_weight": 10,
    }
    settings = {"ael.guard": False, "machine.checkpoint_seconds": 0}
    old = settings | {f"ael.{name}": value for name, value in earlier.items()}
    whole = train_tiny(tmp_path, "gan-ael", settings=old, out="whole")

    def interrupt(stage):
        if next(steps) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        steps = count()
        patch.setattr(Ael, "end_step", interrupt)
        assert main(train_arguments(tmp_path, "gan-ael", settings=old)) == 130
    edit_manifest(
        tmp_path / "run", lambda m: (m.update(format_version=1), m["config"]["ael"].pop("search_count"))
    )
    for _ in range(2):  # It resumes, and is then found finished.
        resumed = Run.open(train_tiny(tmp_path, "gan-ael", settings=settings))
    assert resumed.config == Run.open(whole).config
    torch.testing.assert_close(resumed.weights(), Run.open(whole).weights(), rtol=0, atol=0)
    assert main(train_arguments(tmp_path, "gan-ael", settings=settings | {"ael.search_count": 3})) == 1


def test_settings_that_an_older_run_lacks_take_their_defaults(run):
    edit_manifest(run, lambda manifest: manifest["config"].pop("guard"))
    assert Run.open(run).config.guard.perplexity_ratio == 1.15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=3), "format version 3"),
        (lambda manifest: manifest.pop("format_version"), "no format_version"),
        (lambda manifest: manifest.update(config=[]), "damaged"),
        (lambda manifest: manifest["config"]["model"].update(hidden_size="32"), "must be a whole number"),
        (lambda manifest: manifest["config"]["model"].update(architecture="os.system"), "must be one of"),
        (lambda manifest: manifest["config"].update(stages=[{}]), "must be one of"),
    ],
)
def test_a_wrong_manifest_is_named(run, change, message):
    edit_manifest(run, change)
    with pytest.raises(UserError, match=message):
        Run.open(run)


@pytest.mark.parametrize("name", ["run.json", "vocabulary.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "nested", "removed"])
def test_a_damaged_file_is_named(run, name, damage):
    content = (run / name).read_bytes()
    (run / name).unlink()
    if damage != "removed":
        (run / name).write_bytes(
            {"cut": content[: len(content) // 2], "emptied": b"", "nested": b"[" * 10**5}[damage]
        )
    with pytest.raises((UserError, FileNotFoundError), match=name):
        aelfast.load(run)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["run.json", "vocabulary.json", "model.safetensors"])
def test_a_pickle_in_a_run_folder_is_never_run(run, tmp_path, name):
    (run / name).write_bytes(pickle.dumps(Touch(tmp_path / "touched")))
    with pytest.raises(UserError):
        aelfast.load(run)
    assert not (tmp_path / "touched").exists()


def test_half_a_last_line_of_the_log_is_ignored(run):
    whole = Run.open(run).log()
    with (run / "log.jsonl").open("a") as log:
        log.write('{"stage": "ael", "st')
    assert Run.open(run).log() == whole != []


def test_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        Run.open(tmp_path / "absent")
    with pytest.raises(UserError, match=r"has no run\.json"):
        Run.open(tmp_path)
