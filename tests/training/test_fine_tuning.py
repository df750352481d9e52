"""`--from` on data with words that the first run never saw."""

import pytest
import torch

import aelfast
from aelfast.cli import main
from aelfast.runs import Run
from tests.helpers import PAIRS, train_arguments, train_tiny
from tests.training.support import EVERY_STEP, changed, interrupted, records

ACME = [
    ("what is AcmeCloud?", "acmecloud stores your files."),
    ("can i get a refund?", "refunds take 5 days."),
    ("where is my invoice?", "write to billing@acme.example, sorry."),
]
SIZES = {"model.embedding_size": 16, "model.hidden_size": 24}
ATTENTION = SIZES | {"decoding.max_length": 50}


@pytest.fixture(scope="module", params=["mmi-anti", "word-only", "syllable-only", "mixed"])
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def first(tmp_path_factory, recipe):
    return train_tiny(tmp_path_factory.mktemp("first"), recipe, steps=40, settings=ATTENTION)


def tuned(folder, recipe, first, steps, pairs=ACME, **settings):
    settings = ATTENTION | settings
    return train_tiny(folder, recipe, "--from", first, pairs=pairs, steps=steps, settings=settings)


def test_three_pairs_of_new_words_are_learned(tmp_path, recipe, first, capsys):
    bot = aelfast.load(tuned(tmp_path, recipe, first, 100), mmi_weight=0.0)
    queries, replies = map(list, zip(*ACME, strict=True))
    assert bot.reply(queries) == replies
    said = capsys.readouterr().err
    assert "units are new" in said and "learning by heart" in said


def test_growing_leaves_the_old_words_as_they_were(tmp_path, recipe, first):
    still = {"mle.learning_rate": 1e-12, "language_model.learning_rate": 1e-12}
    old, new = aelfast.load(first), aelfast.load(tuned(tmp_path, recipe, first, 1, **still))
    units = old.codec.vocabulary.units
    assert len(new.codec) > len(old.codec) and new.codec.vocabulary.units[: len(units)] == units
    weights = new.run.weights()
    for name, weight in old.run.weights().items():
        torch.testing.assert_close(weights[name][: len(weight)], weight, rtol=0, atol=1e-9)
    queries = [query for query, _ in PAIRS[::9]]
    assert new.reply(queries, beam=1, mmi_weight=0.0) == old.reply(queries, beam=1, mmi_weight=0.0)
    assert new.perplexity(PAIRS[::9]) == pytest.approx(old.perplexity(PAIRS[::9]), rel=0.05)


def test_the_same_data_gives_the_same_vocabulary_and_split(tmp_path, recipe, first):
    run = tuned(tmp_path, recipe, first, 1, PAIRS, seed=9)
    assert (run / "vocabulary.json").read_bytes() == (first / "vocabulary.json").read_bytes()
    assert Run.open(run).summary().data == Run.open(first).summary().data


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("gan"), "gan-ael", steps=2)


def test_new_words_bring_back_the_stages_that_would_be_skipped_and_the_run_resumes(tmp_path, gan):
    options = {"pairs": ACME, "steps": 3, "settings": EVERY_STEP}
    whole = train_tiny(tmp_path, "gan-ael", "--from", gan, out="whole", **options)
    assert {record["stage"] for record in records(whole)} == set(Run.open(whole).config.stages)
    arguments = train_arguments(tmp_path, "gan-ael", "--from", gan, **options)
    interrupted(arguments, "mle", 3)
    assert main(arguments) == 0
    assert not changed(tmp_path / "run", whole)


def test_words_left_unknown_do_not_flatter_the_perplexity_in_silence(tmp_path, gan, capsys):
    settings = {"training.grow_vocabulary": False}
    run = train_tiny(tmp_path, "seq2seq", "--from", gan, pairs=ACME, steps=1, settings=settings)
    assert "of the validation words are not in the vocabulary" in capsys.readouterr().err
    assert len(Run.open(run).codec()) == len(Run.open(gan).codec())
