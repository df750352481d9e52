import os
import signal
import subprocess
import sys

import pytest

from aelfast.errors import UserError
from aelfast.text import analysis
from aelfast.text.analysers import english
from aelfast.text.cache import cached
from aelfast.text.config import TextConfig
from aelfast.text.readers import ReadOptions
from aelfast.text.survey import Survey

# Fills an entry, stopping halfway until a line comes on standard input.
WRITER = """
from aelfast.text.cache import cached
def write(folder):
    (folder / "first").write_text("1")
    print("halfway", flush=True)
    input()
    (folder / "second").write_text("2")
print(*sorted(path.name for path in cached("key", write).iterdir()))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("AELFAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "text"


@pytest.fixture
def analysed(monkeypatch):
    """The names of the files analysed so far."""
    names, write = [], analysis._write

    def spy(folder, source, *rest):
        names.append(source.paths[0].name)
        write(folder, source, *rest)

    monkeypatch.setattr(analysis, "_write", spy)
    return names


def survey(data, text=None, **settings):
    return Survey(data, data, text, TextConfig(**settings), ReadOptions(), 0)


def writer():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", WRITER], text=True, **pipes)


def test_recipes_share_one_analysis_of_each_file(save, analysed):
    first, second, text = save("a.tsv", "a\tb\n"), save("b.tsv", "c\td\n"), save("t.txt", "e\n")
    survey(first)
    survey([first, second], text, units="mixed", max_length=9)
    survey(second, text, units="syllable", lowercase=False)
    assert analysed == ["a.tsv", "b.tsv", "t.txt"]


def test_an_edit_that_keeps_size_and_time_is_noticed(save):
    path = save("a.tsv", "a\tb\n")
    before, stamp = survey(path), path.stat().st_mtime_ns
    path.write_text("a\tc\n")
    os.utime(path, ns=(stamp, stamp))
    after = survey(path)
    assert after.vocabulary.common_words == ["a", "c"]
    assert after.fingerprint != before.fingerprint


def test_a_changed_tokeniser_is_noticed_and_the_fingerprint_follows_its_result(save, analysed, monkeypatch):
    path = save("a.tsv", "a\tb\n")
    before = survey(path)
    monkeypatch.setattr(english, "version", lambda: "newer")
    assert survey(path).fingerprint == before.fingerprint
    assert analysed == ["a.tsv"] * 2


def test_a_file_that_grows_while_it_is_read_is_not_cached(save, monkeypatch, root):
    path, write = save("a.tsv", "a\tb\n"), analysis._write
    monkeypatch.setattr(analysis, "_write", lambda *args: (write(*args), path.write_text("a\tb\nc\td\n")))
    with pytest.raises(UserError, match="changed while"):
        survey(path)
    assert [path.suffix for path in root.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(
    "name", ["values", "offsets", "train", "words.json", "summary.json", "checksums.json"]
)
@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-4] + b"\x01\0\0\x01"], ids=["cut", "changed"]
)
def test_a_damaged_entry_is_rebuilt(save, root, name, damage):
    path = save("a.tsv", "a b\tc\n")
    before = survey(path)
    whole = {file: file.read_bytes() for file in root.glob(f"*/{name}")}
    for file, content in whole.items():
        file.write_bytes(damage(content))
    after = survey(path)
    assert whole and all(file.read_bytes() == content for file, content in whole.items())
    assert after.lexicon.to_lists() == before.lexicon.to_lists() == [[4], [5], [6]] * 2
    assert after.store.analyses[0].utterances.to_lists() == [[0, 1], [2]]


def test_only_its_owner_can_read_the_cache(save, root):
    survey(save("a.tsv", "a\tb\n"))
    assert {path.stat().st_mode & 0o077 for path in (root, *root.rglob("*"))} == {0}


def test_a_cache_that_cannot_be_written_names_the_variable(save, monkeypatch):
    monkeypatch.setenv("AELFAST_CACHE", str(save("file", "")))
    with pytest.raises(UserError, match="AELFAST_CACHE"):
        survey(save("a.tsv", "a\tb\n"))


def test_a_second_process_waits_for_the_first_and_does_no_work():
    with writer() as first:
        assert first.stdout.readline() == "halfway\n"
        with writer() as second:
            assert "Waiting" in second.stderr.readline()
            assert first.communicate("\n")[0] == second.communicate()[0] == "checksums.json first second\n"


def test_a_killed_writer_leaves_nothing_in_the_way():
    with writer() as process:
        assert process.stdout.readline() == "halfway\n"
        process.send_signal(signal.SIGKILL)
    entry = cached("key", lambda folder: (folder / "anew").touch())
    assert sorted(path.name for path in entry.iterdir()) == ["anew", "checksums.json"]
