import gzip

import numpy as np
import pytest

from aelfast.errors import UserError
from aelfast.text.readers import files
from aelfast.text.vectors import read_vectors

# As bytes, the last vector holds a space and a newline.
VECTORS = {"the": [1.0, -2.0], "Paris": [0.5, 3.0], "강남": np.frombuffer(b" \n A\n  B", "<f4").tolist()}
GLOVE = "".join(f"{word} {x!r} {y!r}\n" for word, (x, y) in VECTORS.items())


def binary(end):
    entries = (word.encode() + b" " + np.array(row, "<f4").tobytes() + end for word, row in VECTORS.items())
    return b"3 2\n" + b"".join(entries)


def lists(vectors):
    return {word: vector.tolist() for word, vector in vectors.items()}


FORMS = {
    "glove": GLOVE,
    "word2vec": "3 2\n" + GLOVE.replace("\n", " \n"),
    "windows": "\ufeff" + GLOVE.replace("\n", "\r\n\r\n"),
    "tabs": GLOVE.replace(" ", "\t").strip(),
    "phrases": GLOVE + "at name@x 9 9\nthe 7 7\n",
    "binary": binary(b"\n"),
    "gensim": binary(b""),
    "gzip": gzip.compress(binary(b"\n")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_vectors(save, monkeypatch, form):
    monkeypatch.setattr(files, "_CHUNK", 24)
    assert lists(read_vectors(save("vectors", FORMS[form]))) == VECTORS


def test_a_wanted_word_falls_back_on_its_capitalised_form(save):
    path = save("vectors", "The 9 9\n" + GLOVE)
    assert lists(read_vectors(path, ["the", "paris", "absent"])) == {"the": [1, -2], "paris": [0.5, 3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a word2vec or GloVe file"),
        ("hello there\tfine\n", "not a word2vec or GloVe file"),
        ("a 1 2\nb 1\n", "line 2 is not a word and 2 finite"),
        ("a 1 2\nb 1 2 3\n", "line 2 is not a word and 2 finite"),
        ("a 1 2\nb 1 nan\n", "line 2 is not a word and 2 finite"),
        ("5 2\n" + GLOVE, "3 of its 5"),
        (binary(b"")[:-3], "2 of its 3"),
    ],
)
def test_a_bad_file_is_refused(save, content, message):
    with pytest.raises(UserError, match=message):
        read_vectors(save("vectors", content))


def test_real_glove_files(shared_data):
    for name, shape in (("6B.50d", (8453, 50)), ("twitter.25d", (11925, 25))):
        vectors = read_vectors(shared_data / "vectors" / f"glove.{name}.subset.txt")
        assert np.stack(list(vectors.values())).shape == shape
