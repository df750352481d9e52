import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from aelfast.evaluation import intervals, metrics

VECTORS = {w: np.array(v, float) for w, v in {"a": (1, 0), "b": (0, 1), "c": (3, 4), "d": (-2, 0)}.items()}

sentence = st.lists(st.sampled_from("abcdx"), max_size=9)
pairs = st.lists(st.tuples(sentence, sentence.filter(bool)), min_size=1, max_size=12)


def split(*texts):
    return [text.split() for text in texts]


def values(scores):
    return [score.value for score in scores]


def cosine(u, v):
    return u @ v / (np.linalg.norm(u) * np.linalg.norm(v) or 1)


def test_worked_embedding_metrics():
    assert values(metrics.similarity(split("c"), split("a b"), VECTORS)) == pytest.approx(
        [0.989949, 0.75, 0.989949], abs=1e-6
    )
    assert values(metrics.similarity(split("d"), split("a"), VECTORS)) == [-1, 0, -1]


def test_worked_diversity():
    replies = split("a b a b", "a b c", "c", "d")
    assert metrics.distinct(replies, 1).value == 4 / 9
    assert metrics.distinct(replies, 2).value == 3 / 5
    assert metrics.novelty(replies, ["a", "b"]).value == 3 / 9
    assert metrics.length(replies).value == 9 / 4


def test_worked_echo_and_repetition():
    replies, queries = ["ababa", "bc", "c", ""], ["ab", "ab", "bc", "ab"]
    assert metrics.echo(replies, queries).value == pytest.approx(2 / 5)
    assert metrics.repetition(replies).value == pytest.approx(2 / 5)


def test_a_reply_without_vectors_scores_zero_and_such_a_reference_is_left_out():
    replies, references = split("a", "", "x", "b"), split("a", "a", "a", "x")
    assert values(metrics.similarity(replies, references, VECTORS)) == pytest.approx([1 / 3] * 3)


def test_an_empty_reply_lowers_the_overlap_scores():
    replies, references = split("a b", ""), split("a b", "c d")
    assert metrics.rouge_1(replies, references).value == metrics.rouge_l(replies, references).value == 0.5
    assert metrics.bleu(replies, references)[0].value == pytest.approx(math.exp(-1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nothing", [[], [[]], [[], []]])
def test_scores_of_nothing_are_undefined(nothing):
    scores = [
        metrics.distinct(nothing, 1),
        metrics.novelty(nothing, "a"),
        metrics.match(nothing, nothing, VECTORS),
        metrics.rouge_1(nothing, nothing),
        metrics.rouge_l(nothing, nothing),
        *metrics.bleu(nothing, nothing),
        *metrics.similarity(nothing, nothing, VECTORS),
    ]
    assert np.isnan(scores).all()


@given(pairs)
def test_bleu_is_sacrebleus(pairs):
    replies, references = zip(*pairs, strict=True)
    said, wanted = ([" ".join(tokens) for tokens in side] for side in (replies, references))
    expected = [
        sacrebleu.BLEU(tokenize="none", max_ngram_order=order).corpus_score(said, [wanted]).score / 100
        for order in (1, 2, 3, 4)
    ]
    assert values(metrics.bleu(replies, references)) == pytest.approx(expected)


@given(sentence, sentence.filter(bool))
def test_rouge_l_follows_the_usual_table(reply, reference):
    table = np.zeros((len(reply) + 1, len(reference) + 1))
    for i, j in np.ndindex(len(reply), len(reference)):
        same = reply[i] == reference[j]
        table[i + 1, j + 1] = table[i, j] + 1 if same else max(table[i, j + 1], table[i + 1, j])
    expected = 2 * table[-1, -1] / (len(reply) + len(reference))
    assert metrics.rouge_l([reply], [reference]).value == pytest.approx(expected)


def test_rouge_1_clips_repeats_and_ignores_order():
    precision, recall = 3 / 4, 3 / 5
    score = metrics.rouge_1(split("b a a a"), split("a a b c d"))
    assert score.value == pytest.approx(2 * precision * recall / (precision + recall))


def random_corpus(count, seed=0):
    rng = np.random.default_rng(seed)
    vectors = dict(enumerate(rng.normal(1, 1, (30, 7))))
    replies, references = (
        [rng.integers(30, size=rng.integers(1, 5)).tolist() for _ in range(count)] for _ in "ab"
    )
    return replies, references, vectors


def test_blocks_of_pairs_score_as_single_pairs_do(monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_FLOATS", 100)
    replies, references, vectors = random_corpus(100)
    expected = []
    for pair in zip(replies, references, strict=True):
        a, b = (np.array([vectors[word] for word in side]) for side in pair)
        greedy = [np.mean([max(0, *(cosine(u, v) for v in y)) for u in x]) for x, y in ((a, b), (b, a))]
        extremes = [np.array([max(column, key=abs) for column in side.T]) for side in (a, b)]
        expected.append([cosine(a.mean(0), b.mean(0)), np.mean(greedy), cosine(*extremes)])
    scores = metrics.similarity(replies, references, vectors)
    assert values(scores) == pytest.approx(np.mean(expected, axis=0), abs=1e-6)


def test_match_follows_its_definition():
    replies, references, vectors = random_corpus(20)
    replies[0], replies[1:8] = [], references[1:8]
    centre = np.mean([vectors[word] for reference in references for word in reference], axis=0)
    said, wanted = (
        [sum((vectors[word] - centre for word in words), np.zeros(7)) for words in side]
        for side in (replies, references)
    )
    table = np.array([[cosine(u, v) for v in wanted] for u in said])
    expected = (table.diagonal() - table.mean(axis=1)).mean()
    assert metrics.match(replies, references, vectors).value == pytest.approx(expected, abs=1e-6)


def test_a_constant_reply_has_no_match():
    _, references, vectors = random_corpus(50)
    assert metrics.match([[1, 2]] * 50, references, vectors) == pytest.approx((0, 0), abs=1e-6)


def test_the_margin_of_a_mean_divides_by_the_root_of_n():
    sample = np.random.default_rng(0).normal(size=400)
    assert intervals.mean(sample).margin == pytest.approx(1.96 * sample.std(ddof=1) / 20, rel=1e-4)
    assert math.isnan(intervals.mean([3.0]).margin)


def test_groups_give_about_the_margin_of_single_rows():
    counts = np.random.default_rng(0).integers(1, 9, (5000, 2))
    grouped = intervals.of_sums(lambda sums: sums[0] / sums[1], counts)
    assert grouped == pytest.approx(intervals.ratio(*counts.T), rel=0.1)


@pytest.mark.parametrize(
    "metric",
    [
        lambda replies, _: metrics.distinct(replies, 1),
        lambda replies, _: metrics.distinct(replies, 2),
        lambda replies, references: metrics.bleu(replies, references, 2)[1],
    ],
    ids=["dist-1", "dist-2", "bleu-2"],
)
def test_intervals_are_as_wide_as_the_spread_over_fresh_samples(metric):
    rng = np.random.default_rng(0)
    scores = np.array([metric(*rng.zipf(1.6, (2, 100, 6)).tolist()) for _ in range(150)])
    centres, margins = scores.T
    assert np.mean(abs(centres - centres.mean()) <= margins) >= 0.9
    assert margins.mean() <= 1.3 * 1.96 * centres.std()
