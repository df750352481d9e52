import io
import math
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from aelfast.evaluation.scores import MAX_TOKENS, score

KEYS = [
    *["perplexity", "dist_1", "dist_2", "novelty", "match", "rouge_1", "rouge_l", "length"],
    *(name + suffix for name in ("average", "greedy", "extrema") for suffix in ("", "_query")),
    *(f"bleu_{order}" for order in (1, 2, 3, 4)),
]


def files(*texts, encoding="utf-8"):
    paths = [Path(f"{number}.txt") for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode(encoding))
    return paths


def test_the_worked_values_from_files(aelfast):
    replies, references, queries, vectors = files("c\n", "a b\n", "d\n", "a 1 0\nb 0 1\nc 3 4\nd -2 0\n")
    scores = aelfast.json("score", replies, references, "--queries", queries, "--vectors", vectors)
    expected = {
        "average": 0.989949,
        "extrema": 0.989949,
        "greedy": 0.75,
        "average_query": -0.6,
        "greedy_query": 0,
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_novelty_counts_words_outside_the_training_data(aelfast):
    replies, training = files("a b a b\nA b c\nc\nd\n", "a\tb\n")
    scores = aelfast.json("score", replies, replies, "--train", training)
    assert [scores[key] for key in ("dist_1", "dist_2", "novelty", "length")] == [4 / 9, 3 / 5, 3 / 9, 9 / 4]
    low, high = scores["intervals"]["novelty"]
    assert low < scores["novelty"] < high


@pytest.mark.parametrize(
    ("language", "reference", "same_content"),
    [
        ("en", "The cat sat on a mat.", "cat sat by the mat"),
        ("zh", "我的朋友喜欢北京的天气。", "我朋友喜欢北京天气"),
        ("ko", "친구가 학교에 갔어요.", "친구는 학교로 갔다"),
    ],
)
def test_overlaps_on_all_words_and_on_content_words(aelfast, language, reference, same_content):
    pytest.importorskip({"en": "regex", "zh": "rjieba", "ko": "kiwipiepy"}[language])
    wanted, decomposed, said = files(reference, unicodedata.normalize("NFD", reference), same_content)
    same = aelfast.json("score", decomposed, wanted, "--language", language)
    other = aelfast.json("score", said, wanted, "--language", language)
    assert same["bleu_4"] == pytest.approx(1)
    for key in ("bleu_1", "rouge_1", "rouge_l"):
        assert same[key] == other[f"{key}_content"] == pytest.approx(1)
        assert 0.2 < other[key] < 0.9


def test_chinese_scored_as_english_is_right_by_characters_and_warned_of(aelfast):
    paths = files("我喜欢猫\n", "我喜欢狗\n")
    assert aelfast.json("score", *paths)["rouge_1"] == 0.75
    assert "--language zh" in aelfast("score", *paths).err


def test_undefined_scores_are_null_and_empty_replies_are_counted(aelfast):
    arguments = ["score", *files("\n \n", "i like tea\nhello\n"), "--vectors", "vectors.txt"]
    scores = aelfast.json(*arguments)
    assert set(KEYS) <= scores.keys()
    assert (scores["replies"], scores["empty_replies"]) == (2, 2)
    assert [scores[key] for key in ("dist_1", "dist_2", "novelty", "perplexity")] == [None] * 4
    assert [scores[key] for key in ("length", "average", "match", "bleu_1", "rouge_l")] == [0] * 5
    assert "nan" not in aelfast(*arguments).out


def test_the_coverage_of_the_vectors_is_printed(aelfast):
    arguments = ["score", *files("hello, zebra!\n", "i like tea sorry\n"), "--vectors", "vectors.txt"]
    assert "replies 50.0%, references 75.0%" in aelfast(*arguments).out


def test_vectors_for_another_language_give_no_scores(aelfast):
    scores = aelfast.json("score", *files("zebra\n", "okapi\n"), "--vectors", "vectors.txt")
    assert (scores["average"], scores["match"], scores["coverage"]["references"]) == (None, None, 0)


def test_unequal_files_are_an_error_with_both_counts(aelfast):
    three, two = files("a\nb\nc\n", "a\nb\n")
    assert "0.txt has 3 lines but 1.txt has 2" in aelfast.error("score", three, two)
    assert "1.txt has 2 lines but 0.txt has 3" in aelfast.error("score", three, three, "--queries", two)
    with pytest.raises(ValueError, match="1 replies but 2 references"):
        score(["a"], ["a", "b"])


def test_empty_missing_and_overlong_inputs_are_errors(aelfast):
    empty, short, long = files("", "a\nb\n", "a\n" + "b " * (MAX_TOKENS + 1))
    assert "0.txt has no references" in aelfast.error("score", empty, empty)
    assert "absent.txt" in aelfast.error("score", "absent.txt", short)
    assert "number 2 of the replies" in aelfast.error("score", long, short)


def test_files_as_people_save_them_score_as_clean_ones(aelfast, monkeypatch):
    replies, references = "i like tea\n\nno café\n", "i like coffee\nyes\nno café today\n"
    clean = aelfast.json("score", *files(replies, references))
    assert clean["bleu_1"] == pytest.approx(4 / 5 * math.exp(1 - 7 / 5))
    windows = "\ufeff" + replies.replace("\n", "\r\n").replace(" ", "\u2028")
    assert aelfast.json("score", *files(windows, references.rstrip())) == clean
    assert aelfast.json("score", *files(replies + "\n", references + "\n")) == clean
    wide = files(replies, references, encoding="utf-16")
    assert "--encoding" in aelfast.error("score", *wide)
    assert aelfast.json("score", *wide, "--encoding", "utf-16") == clean
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(replies.encode())))
    assert aelfast.json("score", "-", *files(references)) == clean


def test_scoring_does_not_wait_for_torch():
    code = "import sys, aelfast.cli; sys.exit(aelfast.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    paths = [path.resolve() for path in files("a\n", "a\n")]
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code, "score", *paths], cwd=root).returncode == 0
