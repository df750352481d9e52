import base64
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.cells import cell_len

from aelfast import load
from aelfast.evaluation.retrieval import retrieve
from aelfast.evaluation.runs import BASELINES, ECHO, RANDOM, REFERENCE, RETRIEVAL, baseline_replies
from aelfast.evaluation.tables import Table
from tests.helpers import PAIRS, write_pairs

MARKUP = '<img src=x onerror=alert(1)> $\\oops$ {{7*7}} & "猫"'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_evaluate_is_score_of_generate_with_the_perplexity(aelfast, runs):
    for name, texts in zip(("queries", "references"), zip(*PAIRS, strict=True), strict=True):
        Path(name).write_text("\n".join(texts))
    Path("replies").write_text(aelfast("generate", runs[0], "queries", "--beam", 2).out)
    common = ["--vectors", "vectors.txt"]
    scored = aelfast.json("score", "replies", "references", "--queries", "queries", *common)
    evaluated = aelfast.json("evaluate", runs[0], "pairs.tsv", "--beam", 2, *common)
    numbers = {key: value for key, value in scored.items() if isinstance(value, float)}
    assert len(numbers) == 24 and numbers.items() <= evaluated.items()
    assert evaluated["perplexity"] == pytest.approx(load(runs[0]).perplexity(PAIRS))
    low, high = evaluated["intervals"]["perplexity"]
    assert 1 < low < evaluated["perplexity"] < high
    assert (evaluated["novelty"], evaluated["decoding"]["beam"]) == (0, 2)


def test_evaluate_counts_the_unknown_words_of_the_references(aelfast, runs):
    write_pairs("new.tsv", [("hi", "i like purple zebras")])
    assert aelfast.json("evaluate", runs[0], "new.tsv")["unknown_rate"] == 0.5


def test_a_limit_takes_the_same_pairs_each_time(aelfast, runs):
    first, second = (aelfast("evaluate", runs[0], "pairs.tsv", "--limit", 7).out for _ in range(2))
    assert first == second and "Replies: 7," in first
    assert "--limit" in aelfast.error("evaluate", runs[0], "pairs.tsv", "--limit", 0)


def test_compare_ranks_the_runs_among_the_baselines(aelfast, runs):
    rows = aelfast.json("compare", *runs, "--data", "pairs.tsv", "--vectors", "vectors.txt")
    assert list(rows) == ["good", "poor", *BASELINES]
    assert rows["good"] == aelfast.json("evaluate", runs[0], "pairs.tsv", "--vectors", "vectors.txt")
    assert rows[REFERENCE]["rouge_l"] == 1 > rows["good"]["rouge_l"] > rows["poor"]["rouge_l"]
    assert rows[ECHO]["average_query"] == pytest.approx(1)
    assert rows[RANDOM]["dist_2"] == rows[REFERENCE]["dist_2"]
    assert abs(rows[RANDOM]["match"]) < 0.2 < rows[REFERENCE]["match"]
    assert rows["good"]["vocabulary_size"] == len(load(runs[0]).codec)
    assert rows["good"]["training_seconds"] > 0


def test_a_file_of_replies_and_retrieval_are_rows_that_follow_the_limit(aelfast, runs):
    Path("mine.txt").write_text("".join(f"{reply}\n" for _, reply in PAIRS) + "\n")
    arguments = ["compare", runs[0], "--data", "pairs.tsv", "--limit", 9, "--replies", "mine.txt"]
    rows = aelfast.json(*arguments, "--train", "pairs.tsv")
    assert list(rows) == ["good", "mine.txt", RETRIEVAL, *BASELINES]
    assert rows["mine.txt"] == rows[RETRIEVAL] == rows[REFERENCE]
    assert rows[ECHO]["echo"] == 1
    assert "give it once" in aelfast.error(*arguments, "mine.txt")
    Path("mine.txt").write_text("yes\n" * 9)
    assert f"mine.txt has 9 lines but --data has {len(PAIRS)} pairs" in aelfast.error(*arguments)


def test_retrieval_is_scikit_learns():
    text = pytest.importorskip("sklearn.feature_extraction.text")
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{chr(97 + n % 26)}" for n in random.zipf(1.3, 12)) for _ in range(330)]
    known, queries = texts[:300], [*texts[300:], "unseen words"]
    weights = text.TfidfVectorizer().fit(known)
    nearest = (weights.transform(queries) @ weights.transform(known).T).toarray().argmax(1)
    assert retrieve(queries, [(query, str(n)) for n, query in enumerate(known)], "en") == list(
        map(str, nearest)
    )


def test_runs_with_the_same_weights_are_named_and_neither_curve_is_covered(aelfast, runs):
    shutil.copytree(runs[0], "twin")
    printed = aelfast("compare", *runs, "twin", "--data", "pairs.tsv", "--limit", 2).out
    page = Page("comparison.html")
    assert all(
        "The generators of good and twin have the same weights." in text for text in (printed, page.text)
    )
    plots = {attributes["alt"]: attributes["src"] for tag, attributes in page.tags if tag == "img"}
    assert "Commonest share by step" in plots
    first = next(attributes["src"] for tag, attributes in page.tags if tag == "img")
    drawing = base64.b64decode(first.partition(",")[2]).decode()
    under, over = (
        re.search(rf'stroke: {colour};[^"]*?(stroke-width: ([\d.]+)|")', drawing)
        for colour in ("#1f77b4", "#2ca02c")
    )
    assert float(under[2]) > float(over[2] or 1)


def test_a_random_reply_is_never_the_pairs_own():
    pairs = [(f"query {number}", f"reply {number}") for number in range(50)]
    replies = baseline_replies(pairs)
    assert all(own != other for own, other in zip(replies[REFERENCE], replies[RANDOM], strict=True))


def test_the_report_is_whole_in_itself_and_keeps_users_text_as_text(aelfast, runs):
    name = MARKUP + "\x1b[2J"
    shutil.copytree(runs[1], name)
    with Path(name, "log.jsonl").open("a") as log:
        for loss in (1.0, "text", None, float("nan")):
            print(json.dumps({"stage": "<script>", "step": 1, "split": "train", "loss": loss}), file=log)
    write_pairs("odd.tsv", [("<b>bold</b>?", "</table><script>alert(1)</script>"), *PAIRS[:3]])
    printed = aelfast("compare", runs[0], name, "--data", "odd.tsv").out
    assert MARKUP + "\\x1b[2J" in printed and "\x1b" not in printed
    assert all(word in printed for word in ("dist-2", "ROUGE-L", "Vocabulary", "Training time", "--vectors"))

    page = Page("comparison.html")
    for text in (MARKUP, "<b>bold</b>?", "</table><script>alert(1)</script>", "Stage <script>", "Stage ael"):
        assert text in page.text
    assert load(runs[0]).reply([PAIRS[0][0]])[0] in page.text
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(images) >= 3
    for image in images:
        drawing = base64.b64decode(image.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(drawing).tag.endswith("svg")


def test_compare_overwrites_only_its_own_report(aelfast, runs):
    arguments = ["compare", runs[0], "--data", "pairs.tsv", "--limit", 3, "--out"]
    Path("notes.html").write_text("<!doctype html>\n<p>mine</p>")
    for name in ("notes.html", "pairs.tsv"):
        before = Path(name).read_bytes()
        assert "is not a report" in aelfast.error(*arguments, name)
        assert Path(name).read_bytes() == before
    assert "folder" in aelfast.error(*arguments, ".")
    assert "no folder absent" in aelfast.error(*arguments, "absent/report.html")
    aelfast(*arguments, "report.html")
    aelfast(*arguments, "report.html", "--beam", 2)
    assert "beam 2" in Page("report.html").text


def test_folders_of_one_name_are_told_apart(aelfast, runs):
    shutil.copytree(runs[0], "a/run")
    shutil.copytree(runs[0], "b/run")
    rows = aelfast.json("compare", "a/run", "b/run", "--data", "pairs.tsv", "--limit", 1)
    assert list(rows)[:2] == ["a/run/", "b/run/"]
    assert "twice" in aelfast.error("compare", "a/run", "a/run/", "--data", "pairs.tsv")


def test_runs_in_two_languages_are_refused(aelfast, runs):
    manifest = Path(shutil.copytree(runs[0], "korean"), "run.json")
    manifest.write_text(manifest.read_text().replace('"en"', '"ko"'))
    assert "korean is ko" in aelfast.error("compare", runs[0], "korean", "--data", "pairs.tsv")


def test_columns_line_up_under_wide_characters():
    lines = str(Table("", ["System", "Score"], [["모델 猫", "1.5"], ["plain", "10.25"]])).splitlines()[1:]
    assert len(set(map(cell_len, lines))) == 1
