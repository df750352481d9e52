import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors.torch
import torch

import aelfast
from aelfast.cli import main
from aelfast.errors import UserError
from aelfast.runs import FORMAT_VERSION, Config, Run, files
from aelfast.runs.migration import earlier_release
from tests.helpers import PAIRS, train_arguments, train_tiny, write_pairs
from tests.training.support import EVERY_STEP, interrupted, records, refusal, snapshot

VERSION_1 = Path(__file__).with_name("run_v1")
# Release 5dc0c89 made it by `command_2`, and was interrupted after 7 steps.
VERSION_2 = Path(__file__).with_name("run_v2")


def command_2(run, *flags):
    sizes = ["model.embedding_size=4", "model.hidden_size=6", "model.filters=2", "model.head_size=2"]
    others = ["mle.learning_rate=0.05", "mle.validate_every=5", "decoding.max_length=6"]
    machine = ["machine.device=cpu", "machine.precision=float32"]
    data = str(write_pairs(run.with_name("old.tsv")))
    settings = ["--max-steps", "12", "--set", *sizes, *others, *machine]
    return ["train", "gan-ael", data, "--out", str(run), *settings, *flags]


@pytest.fixture
def unfinished(tmp_path):
    return shutil.copytree(VERSION_2, tmp_path / "unfinished")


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


def test_a_version_2_folder_answers_and_its_command_resumes_it(unfinished, capsys):
    assert all(aelfast.load(unfinished).reply(["hi"]))
    before = Run.open(unfinished).config
    assert main(command_2(unfinished)) == 0
    assert "resuming from stage mle, step 7" in capsys.readouterr().err
    after = Run.open(unfinished)
    assert (after.config, after.manifest.format_version) == (before, FORMAT_VERSION)
    # What version 2 itself went on to.
    assert records(unfinished, "mle", "valid")[-1]["perplexity"] == pytest.approx(5.96870, rel=1e-4)
    assert records(unfinished, "ael", "valid")[-1]["perplexity"] == pytest.approx(5.95868, rel=1e-4)
    assert main(command_2(unfinished)) == 0
    assert "already finished" in capsys.readouterr().err


def test_the_command_that_began_a_version_1_run_goes_on_with_its_settings(unfinished):
    earlier = {"min_steps": 400, "learning_rate": 4e-4, "decay": 0.5, "search_weight": 0.35, "mle_weight": 10}

    def as_version_1(manifest):
        manifest["format_version"] = 1
        manifest["config"]["ael"] |= earlier
        del manifest["config"]["ael"]["search_count"]

    edit_manifest(unfinished, as_version_1)
    assert main(command_2(unfinished, "--set", "ael.search_count=3")) == 1
    for _ in range(2):  # It resumes, and is then found finished.
        assert main(command_2(unfinished)) == 0
    ael = asdict(Run.open(unfinished).config.ael)
    assert ael == ael | earlier | {"search_count": 0}


@pytest.mark.parametrize(("key", "value"), [("ael.learning_rate", 4e-4), ("mle.clip", 1.0)])
def test_a_setting_that_began_a_run_cannot_be_left_out(tmp_path, unfinished, capsys, key, value):
    section, name = key.split(".")
    edit_manifest(unfinished, lambda manifest: manifest["config"][section].update({name: value}))
    assert f"{key} was {value} and is now" in refusal(command_2(unfinished), capsys)
    train_tiny(tmp_path, "gan-ael", settings={key: value}, steps=1)
    assert f"{key} was {value} and is now" in refusal(train_arguments(tmp_path, "gan-ael", steps=1), capsys)


def test_the_section_of_a_stage_that_a_run_lacks_may_change(tmp_path, capsys):
    train_tiny(tmp_path, settings={"ael.learning_rate": 4e-4}, steps=1)
    assert main(train_arguments(tmp_path, steps=1)) == 0
    assert "already finished" in capsys.readouterr().err


def test_overwrite_resumes_an_earlier_versions_own_work_and_replaces_any_other(unfinished, tmp_path, capsys):
    other = shutil.copytree(unfinished, tmp_path / "other")
    assert main(command_2(unfinished, "--overwrite")) == 0
    assert "resuming from stage mle, step 7" in capsys.readouterr().err
    assert main(command_2(other, "--overwrite", "--max-steps", "1")) == 0
    assert Run.open(other).summary().began_under == FORMAT_VERSION
    assert Run.open(other).config.training.grow_vocabulary


def test_earlier_versions_have_a_value_for_every_setting():
    """Or a changed default would change what their runs do. A new setting belongs in `ADDED`."""
    defaults = earlier_release(2)[0]
    needed = {key for key in Config().flat() if not key.startswith("machine.")}
    assert needed == defaults.keys() - {"when"}


def test_settings_that_an_older_run_lacks_take_their_defaults(run):
    edit_manifest(run, lambda manifest: manifest["config"].pop("guard"))
    assert Run.open(run).config.guard.perplexity_ratio == 1.15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: manifest.pop("format_version"), "no format_version"),
        (lambda manifest: manifest.update(config=[]), "damaged"),
        (lambda manifest: manifest["config"]["model"].update(hidden_size="32"), "must be a whole number"),
        (lambda manifest: manifest["config"]["model"].update(architecture="os.system"), "must be one of"),
        (
            lambda manifest: manifest["config"]["model"].update(hidden_size=10**9),
            "hidden_size must be between",
        ),
        (lambda manifest: manifest["config"]["model"].update(syllable_filters=[1] * 10**5), "100 items"),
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


def test_the_library_reads_our_tensor_files_and_any_changed_byte_is_noticed(tmp_path):
    file, numbers = tmp_path / "file", torch.arange(6.0).reshape(2, 3)
    tensors = {str(dtype): numbers.to(dtype) for dtype in files._DTYPES}
    tensors |= {
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "turned": numbers.T,
        "한": numbers[1:, 2],
    }
    files.write_tensors(file, tensors, {"step": "7"})
    torch.testing.assert_close(safetensors.torch.load_file(file), tensors, rtol=0, atol=0)
    assert files.read_tensors(file)[1] == {"step": "7"}
    whole = file.read_bytes()
    places = [whole.index(b'"7"') + 1, whole.index(b"scalar"), *range(len(whole) - 200, len(whole))]
    for place in places:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(UserError, match="checksum"):
            files.read_tensors(file)


def test_a_run_folder_holds_no_training_sentence(tmp_path):
    arguments = train_arguments(tmp_path, "gan-ael", settings=EVERY_STEP)
    interrupted(arguments, "ael", 2)
    unfinished = snapshot(tmp_path / "run")
    assert main(arguments) == 0
    stored = b"".join([*unfinished.values(), *snapshot(tmp_path / "run").values()]).lower()
    assert b"chess" in stored
    assert not [text for pair in PAIRS for text in pair if " " in text and text.lower().encode() in stored]
