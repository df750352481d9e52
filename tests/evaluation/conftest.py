import json

import numpy as np
import pytest

from aelfast.cli import main
from aelfast.text.scoring import tokenize
from tests.helpers import PAIRS, train_tiny, write_pairs


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """A run that has learnt the pairs, and one that has hardly begun."""
    folder = tmp_path_factory.mktemp("runs")
    return [train_tiny(folder, steps=150, out="good"), train_tiny(folder, "gan-ael", steps=2, out="poor")]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A current folder with pairs.tsv, and vectors.txt for all of its words but "sorry"."""
    monkeypatch.chdir(tmp_path)
    write_pairs("pairs.tsv")
    words = sorted({word for words in tokenize(map(" ".join, PAIRS), "en") for word in words} - {"sorry"})
    rows = zip(words, np.random.default_rng(0).normal(size=(len(words), 16)), strict=True)
    (tmp_path / "vectors.txt").write_text("".join(f"{w} {' '.join(map(str, row))}\n" for w, row in rows))


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        self.capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        captured = self.capsys.readouterr()
        assert returned == status, captured.err
        return captured

    def json(self, *arguments):
        """The output with --json. NaN and Infinity, which are not JSON, fail the test."""
        return json.loads(self(*arguments, "--json").out, parse_constant=pytest.fail)

    def error(self, *arguments):
        captured = self(*arguments, status=1)
        assert not captured.out
        return captured.err.splitlines()[-1]


@pytest.fixture
def aelfast(capsys):
    return Command(capsys)
