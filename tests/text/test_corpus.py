import json
from collections import Counter

import numpy as np
import pytest

from aelfast.cli import main
from aelfast.errors import UserError
from aelfast.text import analysis
from aelfast.text.config import UNITS, TextConfig
from aelfast.text.corpus import prepare
from aelfast.text.readers import ReadOptions

PAIRS = [(f"Is it {n}, Tom?", f"Yes{' very' * (n % 4)} (much) w{n}.") for n in range(100)]


def tsv(pairs):
    return "".join(f"{query}\t{response}\n" for query, response in pairs)


def corpus_of(data, valid=None, text=(), seed=0, codec=None, **settings):
    return prepare(data, valid, text, TextConfig(**settings), ReadOptions(), seed, codec)


def everything(pairs):
    return pairs.texts(range(len(pairs)))


def plain(tokens):
    return [tokens.ids.tolist(), tokens.lengths.tolist(), [part.tolist() for part in tokens.spellings or ()]]


@pytest.mark.parametrize("units", UNITS)
def test_batches_from_several_files_equal_the_codec_on_their_text(save, monkeypatch, units):
    monkeypatch.setattr(analysis, "_BLOCK", 200)
    monkeypatch.setattr("aelfast.text.numbering._REMEMBERED", 30)
    monkeypatch.setattr("aelfast.text.cache._MAPPED", 1)
    data = [save("a.tsv", tsv(PAIRS[:40])), save("b.jsonl", "\n".join(map(json.dumps, PAIRS[40:90])))]
    corpus = corpus_of(data, save("v.tsv", tsv(PAIRS[90:])), save("t.txt", "One Line\n\nTwo\n"), units=units)
    assert (everything(corpus.train), everything(corpus.valid)) == (PAIRS[:90], PAIRS[90:])
    assert everything(corpus.text) == [("One Line", "One Line"), ("Two", "Two")]
    for pairs, indices in ((corpus.train, [89, 3, 41, 3, 40, 39]), (corpus.text, [1, 0]), (corpus.valid, [])):
        texts, batch = pairs.texts(indices), pairs.batch(indices)
        assert plain(batch.query) == plain(corpus.codec.encode_queries(query for query, _ in texts))
        assert plain(batch.reply) == plain(corpus.codec.encode_replies(reply for _, reply in texts))
    ids = corpus.train.batch(range(90)).reply.ids
    assert corpus.train.reply_counts().tolist() == ids[ids > 0].bincount(minlength=len(corpus.codec)).tolist()


def test_the_vocabulary_is_of_training_pairs_and_text_and_common_words_of_pairs_alone(save):
    corpus = corpus_of(save("a.tsv", "a b\ta\n"), save("v.tsv", "a\tunseen\n"), save("t.txt", "c c c\n"))
    assert corpus.codec.words_by_id[4:] == ["c", "a", "b"]
    assert corpus.codec.common_words == ["a", "b"]
    assert (corpus.report.unknown_rate, corpus.report.valid_unknown_rate) == (0, 0.5)


def test_english_names_are_the_words_capitalised_in_mid_sentence(save):
    path = save(
        "a.tsv", "Well I saw Paris\tApples. Apples, Paris and the Rose\nthe rose is a rose\tin paris\n"
    )
    closed = set(corpus_of(path, path, units="mixed", min_count=1).codec.words_by_id)
    assert {"well", "i", "apples", "rose"} <= closed
    assert "paris" not in closed


def test_the_held_out_pairs_follow_the_seed_and_are_never_trained_on(save):
    path = save("a.tsv", tsv(PAIRS) + tsv(PAIRS).upper().replace(",", " ,"))
    corpus = corpus_of(path)
    held_out, trained = (
        {int(query.split()[2].strip(",")) for query, _ in everything(pairs)}
        for pairs in (corpus.valid, corpus.train)
    )
    assert (len(held_out), len(trained), len(held_out | trained)) == (5, 95, 100)
    assert (corpus.report.copies_removed, corpus.report.overlap) == (5, 0)
    copy = corpus_of(save("copy.txt", path.read_text().replace("\n", "\r\n")))
    assert (everything(copy.valid), copy.fingerprint) == (everything(corpus.valid), corpus.fingerprint)
    other = corpus_of(path, seed=1)
    assert everything(other.valid) != everything(corpus.valid)
    assert other.fingerprint != corpus.fingerprint


def test_the_split_is_capped_and_spares_repeated_pairs(save):
    pairs = [(f"q{n % 250}", f"r{n // 250}") for n in range(50_000)]
    report = corpus_of(save("a.tsv", tsv(pairs + pairs[:25_000]))).report
    assert (report.train_pairs, report.valid_pairs, report.copies_removed) == (73_000, 2_000, 0)


def test_overlap_is_reported_and_order_matters_to_it(save):
    valid = save("v.tsv", "A  b\tc\nb a\tc\nc\ta b\na\tb c\n")
    corpus = corpus_of(save("a.tsv", "a b\tc\n"), valid)
    assert (corpus.report.overlap, len(corpus.train), len(corpus.valid)) == (1, 1, 4)


def test_one_distinct_pair_cannot_be_split(save):
    path = save("a.tsv", "hi\tyo\n" * 3)
    with pytest.raises(UserError, match="--valid"):
        corpus_of(path)
    assert main(["data", str(path)]) == 0


def test_every_reply_over_the_limit_is_an_error_with_the_counts(save):
    with pytest.raises(UserError, match=r"100 over text.max_length, 5 words \(first at line 1\)"):
        corpus_of(save("a.tsv", tsv(PAIRS)), max_length=5)


def test_a_given_codec_is_kept(save):
    first = corpus_of(save("a.tsv", tsv(PAIRS)))
    second = corpus_of(save("b.tsv", "is new\tyes new\nit new\tvery new\n"), codec=first.codec)
    assert second.codec is first.codec
    assert second.codec.decode(second.train.batch([0]).reply.ids[0]).endswith(" <unk>")
    assert second.report.unknown_rate == 0.5


def test_steps_cover_each_epoch_in_a_new_order(save):
    pairs = corpus_of(save("a.tsv", tsv(PAIRS))).train
    assert (len(pairs), pairs.steps_per_epoch(10)) == (95, 10)
    steps = np.array([pairs.indices(step, 10, 7) for step in range(20)])
    for epoch in steps.reshape(2, 100):
        assert Counter(Counter(epoch.tolist()).values()) == {1: 90, 2: 5}
    assert (steps[:10] != steps[10:]).any()
    assert (pairs.indices(3, 10, 8) != steps[3]).any()
    assert (pairs.indices(3, 10, 7) == steps[3]).all()
    assert sorted(pairs.indices(1, 500, 7)) == list(range(95))


def test_the_data_command_reports_what_was_dropped_and_where(save, capsys):
    rows = ["a b\tc d", "\te f", "no tab", "a b\t" + "c " * 9, "a\tb c", "c d\te f", "a b\t" + "x" * 30_000]
    path, valid = save("a.tsv", "\n".join(rows)), save("v.tsv", "c d\te f\nc d\te z\n")
    assert main(["data", str(path), "--valid", str(valid), "--min-length", "2", "--max-length", "8"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{path} (tsv): 2 pairs kept, 5 dropped",
        "  1 with an empty side (first at line 2)",
        "  1 without exactly 2 columns (first at line 3)",
        "  1 over 20,000 characters (first at line 7)",
        "  1 over text.max_length, 8 words (first at line 4)",
        "  1 under text.min_length, 2 words (first at line 5)",
        "  'a b' -> 'c d'",
        "  'a b' -> 'c c c c c c c c c'",
        "  'a' -> 'b c'",
        f"{valid} (tsv): 2 validation pairs kept, 0 dropped",
        "  'c d' -> 'e f'",
        "  'c d' -> 'e z'",
        "Pairs: 2 for training, 2 given for validation",
        "Overlap: 1 validation pairs are also training pairs",
        "Length of a query: mean 2.0 words, median 2, 95% within 2, longest 2",
        "Length of a response: mean 2.0 words, median 2, 95% within 2, longest 2",
        "Vocabulary: 10 word units",
        "Unknown words: 0.00% in training, 12.50% in validation",
    ]


def test_any_language_is_read_with_the_general_tokeniser(save, capsys):
    assert main(["data", str(save("a.tsv", "Grüß dich\tHallo\nWie geht's?\tGut\n")), "--language", "de"]) == 0
    assert "2 pairs kept" in capsys.readouterr().out
    assert main(["data", "demo", "--language", "de"]) != 0
    assert "demo has no dialogues in 'de'" in capsys.readouterr().err


def test_print_keeps_case_and_cannot_drive_the_terminal(save, capsys):
    assert main(["data", str(save("a.tsv", "Hi 안녕\tYo\n\x1b[2J\x9b\t\u202eb\n")), "--print"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == '{"query": "Hi 안녕", "response": "Yo"}'
    assert second.isprintable()
    assert json.loads(second) == {"query": "\x1b[2J\x9b", "response": "\u202eb"}


@pytest.mark.parametrize(
    ("text", "code"), [("你好吗\t我很好\n", "zh"), ("안녕 you\t반가워요\n", "ko"), ("a b\tc 你 d\n", None)]
)
def test_text_in_another_language_gets_a_warning(save, capsys, text, code):
    assert main(["data", str(save("a.tsv", text)), "--json"]) == 0
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert [warning[-13:] for warning in warnings] == ([f"--language {code}"] if code else [])
