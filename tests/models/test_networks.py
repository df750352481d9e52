import pytest
import torch
from torch.testing import assert_close

from aelfast.errors import UserError
from aelfast.models import ModelConfig, build
from aelfast.models.generator import EMBEDDING_STD
from aelfast.text.codec import Codec
from aelfast.text.config import TextConfig

TEXTS = ["the cat sat", "the dog sat", "the end"]


def started(units="word", **settings):
    codec = Codec.from_texts(TEXTS, TextConfig(units=units, min_count=1))
    networks = build(ModelConfig(**{"embedding_size": 2, "hidden_size": 3, **settings}), codec)
    counts = torch.bincount(codec.encode_replies(TEXTS * 100).ids.flatten(), minlength=len(codec))
    networks.initialise(counts, codec)
    return networks, codec, counts


def test_the_softmaxes_start_at_the_unigram_distribution():
    networks, _, counts = started(language_model=True)
    for model in (networks.generator, networks.language_model):
        assert model.projection.bias.isfinite().all()
        assert_close(model.projection.bias.softmax(0), counts / counts.sum(), atol=1e-3, rtol=0)


def test_embeddings_start_from_a_vector_file_at_the_usual_scale(tmp_path):
    (tmp_path / "vectors.txt").write_text("cat 10 0\nzebra 5 5\ndog 0 -10\n")
    networks, codec, _ = started(vectors=str(tmp_path / "vectors.txt"))
    rows = networks.generator.embedding.weight[[codec.words_by_id.index(word) for word in ("cat", "dog")]]
    assert_close(rows, torch.tensor([[1.0, 0.0], [0.0, -1.0]]) * 2**0.5 * EMBEDDING_STD)


@pytest.mark.parametrize(
    ("content", "message"), [("cat 1 2 3\n", "model.embedding_size=3"), ("zebra 1 2\n", "none of")]
)
def test_vectors_that_do_not_fit_are_refused(tmp_path, content, message):
    (tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        started(vectors=str(tmp_path / "vectors.txt"))


def test_mixed_units_need_the_attention_model():
    with pytest.raises(UserError, match="architecture"):
        started("mixed")


@pytest.mark.parametrize(
    "settings",
    [{"hidden_size": 0}, {"windows": ()}, {"windows": (0,)}, {"dropout": 1.0}, {"discriminator_length": 1}],
)
def test_a_bad_size_is_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        ModelConfig(**settings)


def test_an_open_words_vector_starts_by_listing_its_outer_syllables():
    networks, codec, _ = started("mixed", architecture="attention", embedding_size=50)
    generator, queries = networks.generator, codec.encode_queries(["tech"])
    first, second, third, fourth = queries.spellings.syllables[0].tolist()
    vector, table = generator.embed_queries(queries)[0, 0], generator.embedding.weight[codec.syllable_ids]
    gates = torch.eye(5).repeat_interleave(10, dim=1)[1:]
    said = [codec.syllable_ids[index] for index in ((gates * vector) @ table.T).argmax(1)]
    assert said == [first, fourth, second, third]
