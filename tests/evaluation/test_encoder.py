from pathlib import Path

import numpy as np
import pytest
import torch

from aelfast.evaluation.runs import ECHO, REFERENCE
from aelfast.evaluation.scores import score
from tests.helpers import PAIRS

library = pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A folder with an encoder that averages random vectors of the pairs' words, so nothing is downloaded."""
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(map(" ".join, PAIRS), trainers.WordLevelTrainer(show_progress=False))
    torch.manual_seed(0)
    folder = str(tmp_path_factory.mktemp("encoder"))
    library.SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=32)]).save(folder)
    return folder


def test_relevance_follows_its_definition_and_an_empty_reply_scores_zero(encoder):
    replies, references = (
        ["i like tea", "hello", "", "hello"],
        ["yes, tea.", "hello, Anna!", "see you", "rain"],
    )
    model = library.SentenceTransformer(encoder)
    cosines = model.similarity(model.encode(replies), model.encode(references)).numpy()
    cosines[2] = 0
    expected = np.mean(cosines.diagonal() - cosines.mean(1))
    assert score(replies, references, encoder=encoder)["relevance"].value == pytest.approx(expected, abs=1e-6)
    assert score(["hello"] * 4, references, encoder=encoder)["relevance"].value == pytest.approx(0, abs=1e-6)


def test_every_command_that_scores_takes_an_encoder(aelfast, runs, encoder):
    rows = aelfast.json("compare", *runs, "--data", "pairs.tsv", "--encoder", encoder)
    assert rows[REFERENCE]["relevance"] > rows["good"]["relevance"] > rows["poor"]["relevance"]
    assert "Relevance</figcaption>" in Path("comparison.html").read_text()
    alone = aelfast.json("evaluate", runs[0], "pairs.tsv", "--encoder", encoder)
    assert alone["relevance"] == pytest.approx(rows["good"]["relevance"])
    for name, texts in zip(("queries", "references"), zip(*PAIRS, strict=True), strict=True):
        Path(name).write_text("\n".join(texts))
    scored = aelfast.json("score", "queries", "references", "--encoder", encoder)
    assert scored["relevance"] == pytest.approx(rows[ECHO]["relevance"])


def test_a_folder_that_holds_no_encoder_is_named(aelfast, runs):
    Path("empty").mkdir()
    assert "cannot load the encoder empty" in aelfast.error(
        "evaluate", runs[0], "pairs.tsv", "--encoder", "empty"
    )
