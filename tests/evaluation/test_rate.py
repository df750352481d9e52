import shutil
from pathlib import Path

import pytest

from aelfast import load
from aelfast.evaluation import ratings
from aelfast.evaluation.protocols import _identify
from aelfast.evaluation.ratings import Rating, System

OURS, THEIRS = System("ours", "1111111111"), System("theirs", "2222222222")


@pytest.fixture
def typing(monkeypatch):
    """Sets the lines that the rater types. A function among them is called for its line; then input ends."""

    def set_lines(*lines):
        left = list(lines)

        def read(*_):
            if not left:
                raise EOFError
            line = left.pop(0)
            return line() if callable(line) else line

        monkeypatch.setattr("builtins.input", read)

    return set_lines


def saved(path="ratings.jsonl"):
    return ratings.read([Path(path)])


def write(path, rater, winners, systems=(OURS, THEIRS)):
    for query, winner in enumerate(winners):
        answer = {"winner": winner, "criterion": "relevance"}
        ratings.append(Path(path), Rating(rater, str(query), systems, [[], []], answer))


def test_the_worked_sign_test():
    assert ratings.sign_test(9, 1) == ratings.sign_test(1, 9) == pytest.approx(0.021484, abs=1e-6)
    assert ratings.sign_test(5, 5) == ratings.sign_test(0, 0) == 1


def test_a_comparison_is_blind_and_credits_the_side_that_was_chosen(aelfast, runs, typing):
    typing(*"a" * 40)
    shown = aelfast("rate", *runs, "--data", "pairs.tsv", "--limit", 40).err
    assert "good" not in shown and "poor" not in shown
    bots = {run.name: load(run) for run in runs}
    for rating in saved()[:3]:
        assert rating.query in shown
        for system, replies in zip(rating.systems, rating.replies, strict=True):
            assert replies == bots[system.name].n_best([rating.query], 10)[0] and len(replies) == 10
    on_the_left = sum(rating.systems[0].name == "good" for rating in saved())
    (result,) = aelfast.json("rate", "--merge", "ratings.jsonl")["pairs"]
    assert 0 < on_the_left < 40
    assert (result["system"], result["wins"], result["losses"]) == ("good", on_the_left, 40 - on_the_left)


def test_diversity_is_asked_only_where_relevance_ties(aelfast, runs, typing):
    typing("B", "", "ab", "t", "a", "s", "t", "t", "t", "q")
    aelfast("rate", *runs, "--data", "pairs.tsv")
    answers = [tuple(rating.answer.values()) for rating in saved()]
    assert answers == [(1, "relevance"), (0, "diversity"), (None, "diversity")]


def test_answers_are_saved_at_once_and_a_rater_resumes(aelfast, runs, typing):
    def interrupt():
        assert len(saved()) == 2
        raise KeyboardInterrupt

    options = ["--data", "pairs.tsv", "--limit", 5, "--rater"]
    typing("a", "b", interrupt)
    aelfast("rate", *runs, *options, "kim")
    typing(*"a" * 9)
    assert "rated 2 of the 5" in aelfast("rate", *reversed(runs), *options, "kim").err
    assert len(saved()) == len({rating.query for rating in saved()}) == 5
    typing(*"a" * 9)
    (result,) = aelfast.json("rate", *runs, *options, "xu")["pairs"]
    assert (result["ratings"], result["raters"], result["queries"]) == (10, 2, 5)


def test_scores_of_the_raters_own_queries(aelfast, runs, typing):
    typing("hi", "2", "3", "1", "hi", "\udce7", "[bold]bye\x1b[0m", "1", "0", "")
    (result,) = aelfast.json("rate", runs[0])["scores"]
    assert (result["syntax"], result["meaning"], result["queries"]) == (1.5, 0.5, 2)
    assert saved()[0].replies == [load(runs[0]).reply(["hi"])]


def test_several_runs_are_scored_on_each_query(aelfast, runs, typing):
    Path("odd.tsv").write_text("[bold]hi\x1b[2J :smile:\thello\n")
    typing(*"2211")
    captured = aelfast("rate", *runs, "--scores", "--data", "odd.tsv")
    assert "[bold]hi\\x1b[2J :smile:" in captured.err
    assert sorted(rating.systems[0].name for rating in saved()) == ["good", "poor"]
    assert "2.00" in captured.out and "1.00" in captured.out


def test_other_decoding_is_another_system(aelfast, runs, typing):
    for beam in (1, 2):
        typing("hi", "2", "2")
        rows = aelfast.json("rate", runs[0], "--beam", beam)["scores"]
    assert len({row["system"] for row in rows}) == 2


def test_merged_files_count_each_answer_once_and_test_each_query_once(aelfast):
    write("a.jsonl", "kim", [0] * 9 + [1, None])
    write("b.jsonl", "xu", [1] * 9 + [0, None], systems=(THEIRS, OURS._replace(name="renamed")))
    shutil.copy("a.jsonl", "copy.jsonl")
    (result,) = aelfast.json("rate", "--merge", "a.jsonl", "b.jsonl", "copy.jsonl")["pairs"]
    assert result == {
        "system": "ours", "against": "theirs", "ratings": 22, "raters": 2, "queries": 11,
        "wins": 18, "losses": 2, "ties": 2, "p": pytest.approx(0.021484, abs=1e-6),
    }  # fmt: skip


def test_compare_adds_the_ratings(aelfast, runs):
    write("a.jsonl", "kim", [0, 0, 0, 1])
    printed = aelfast("compare", runs[0], "--data", "pairs.tsv", "--limit", 2, "--ratings", "a.jsonl").out
    assert "3 (75%)" in printed and "3 (75%)" in Path("comparison.html").read_text()


def test_a_file_saved_again_by_an_editor_takes_more_answers():
    path = Path("a.jsonl")
    write(path, "kim", [0, 1])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    write(path, "xu", [None])
    assert [rating.answer["winner"] for rating in saved(path)] == [0, 1, None]


@pytest.mark.parametrize("damage", [('"winner": 1', '"winner": 2'), ("}\n", ""), ('"kim"', "[]")])
def test_a_damaged_line_is_named(aelfast, damage):
    write("a.jsonl", "kim", [1])
    Path("a.jsonl").write_text("\n" + Path("a.jsonl").read_text().replace(*damage))
    assert "a.jsonl, line 2" in aelfast.error("rate", "--merge", "a.jsonl")


def test_mistakes_are_refused_before_any_question(aelfast, runs, typing):
    typing(pytest.fail)
    before = Path("pairs.tsv").read_bytes()
    assert "not a rating" in aelfast.error("rate", runs[0], "--out", "pairs.tsv")
    assert Path("pairs.tsv").read_bytes() == before
    assert "absent" in aelfast.error("rate", runs[0], "--out", "absent/ratings.jsonl")
    assert "same weights" in aelfast.error("rate", runs[0], shutil.copytree(runs[0], "copy"))
    assert "--scores" in aelfast.error("rate", *runs, "copy")
    assert "--merge" in aelfast.error("rate")


def test_a_system_keeps_the_fingerprint_that_stored_ratings_have():
    bot = load(Path(__file__).parents[1] / "training" / "run_v2")
    assert _identify("any", bot).fingerprint == "9b8a2b60b430ff38"
