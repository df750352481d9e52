import pytest

from aelfast.errors import UserError
from aelfast.text.readers import ReadOptions, read_pairs

PARALLEL = ReadOptions(format="parallel")


@pytest.mark.parametrize(
    "names",
    [
        ("train.src", "train.tgt"),
        ("train.source", "train.target"),
        ("src-train.txt", "tgt-train.txt"),
        ("Questions.txt", "Answers.txt"),
        ("train.enc", "train.dec"),
        ("train.from", "train.to"),
        ("q.txt", "r.txt"),
    ],
)
def test_usual_names_pair_up_in_either_order_and_keep_their_empty_lines(save, capsys, names):
    paths = [save(names[0], "q1\n\nq3\nq4\n"), save(names[1], "r1\nr2\n\nr4\n")]
    assert list(read_pairs(paths)) == list(read_pairs(paths[::-1])) == [("q1", "r1"), ("q4", "r4")]
    assert "dropped 2 with an empty side (first at line 2)" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["q1\nq2\nq3\n", "q1\nq2\n\nq4\nq5\n"])
def test_other_names_need_the_option(save, text):
    paths = [save("one.txt", text), save("two.txt", text.replace("q", "r"))]
    with pytest.raises(UserError, match="--format parallel"):
        list(read_pairs(paths))
    assert list(read_pairs(paths, PARALLEL)) == [(query, "r" + query[1]) for query in text.split()]


@pytest.mark.parametrize("mark", ["\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1c", "\r", "\t"])
def test_only_a_newline_ends_a_line(save, mark):
    paths = [save("a.src", f"q1{mark}x\nq2\nq3\n"), save("a.tgt", f"r1\nr2\nr3{mark}y\n")]
    assert list(read_pairs(paths)) == [("q1 x", "r1"), ("q2", "r2"), ("q3", "r3 y")]


def test_a_source_full_of_tabs_is_still_one_side(save):
    paths = [save("source.txt", "a\tb\nc\td\n"), save("target.txt", "x\ny\n")]
    assert list(read_pairs(paths)) == [("a b", "x"), ("c d", "y")]


@pytest.mark.parametrize(("sources", "targets"), [(5, 3), (2, 6), (2, 0)])
def test_unequal_lengths_are_an_error_with_both_counts(save, sources, targets):
    paths = [save("a.src", "q\n" * sources), save("a.tgt", "r\n" * targets)]
    with pytest.raises(UserError, match=rf"a.src has {sources} lines but .*a.tgt has {targets};"):
        list(read_pairs(paths))


def test_one_side_finds_the_other_only_by_an_unmistakable_name(save):
    source = save("dev.src", "q1\nq2\n\nq4\nq5\n")
    with pytest.raises(UserError, match="--format parallel"):
        list(read_pairs(source))
    save("dev.tgt", "r1\nr2\n\nr4\nr5\n")
    save("train.tgt", "no\n")
    assert next(read_pairs(source)) == ("q1", "r1")
    save("output.txt", "a model's\nreplies\n\nto\nthem\n")
    assert list(read_pairs(save("input.txt", "a\nb\n\nc\nd\n"))) == [("a", "b"), ("c", "d")]


def test_several_corpora_in_a_shell_glob_order(save):
    paths = [save(f"{part}.{side}", f"{part} {side}\n") for side in ("src", "tgt") for part in ("one", "two")]
    assert list(read_pairs(paths)) == [("one src", "one tgt"), ("two src", "two tgt")]
    with pytest.raises(UserError, match="but got 3"):
        list(read_pairs(paths[:3], PARALLEL))
    with pytest.raises(UserError, match=r"one.src is followed by .*two.src"):
        list(read_pairs(paths, PARALLEL))
