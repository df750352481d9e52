import csv
import gzip
import io
import json
import unicodedata
from itertools import pairwise

import openpyxl
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from aelfast.errors import UserError
from aelfast.text.readers import ReadOptions, files, read_pairs

PAIRS = [("Hi, you", 'I said "no"; ok?'), ("강남에 가요", "No"), ("What is 6 × 7?", "42")]


def read(*paths, **options):
    return list(read_pairs(paths, ReadOptions(**options)))


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


TSV = "".join(f"{query}\t{response}\n" for query, response in PAIRS)
RECORDS = [{"prompt": query, "completion": response} for query, response in PAIRS]
LOG_NAMES = ("conversation_id", "role", "text")
LOG = [(n, *turn) for n, pair in enumerate(PAIRS) for turn in zip(("customer", "agent"), pair, strict=True)]
FORMS = {
    "plain.tsv": TSV,
    "tabs.txt": TSV,
    "no-suffix": TSV.rstrip("\n"),
    "header.tsv": "Query\tResponse\n" + TSV,
    "joined.tsv": "Q\tA\n" + TSV.replace("No\n", "No\n\ufeffQ\tA\n"),
    "title.tsv": "Our chats\n\nQ\tA\n" + TSV,
    "spare-cells.tsv": TSV.replace("\n", "\t\t\n\t\t\t\n"),
    "pandas.tsv": table([("", "q", "a"), *((n, *pair) for n, pair in enumerate(PAIRS))], delimiter="\t"),
    "quoted.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "short.csv": table([("Q", "A", "label"), *((*pair, 0) for pair in PAIRS)]),
    "swapped.csv": table([(" ANSWERS ", "questions"), *(pair[::-1] for pair in PAIRS)]),
    "semicolons.csv": "sep=;\n" + table([("Question", "Answer"), *PAIRS], delimiter=";"),
    "title.csv": table([("Exported", "May"), (), ("", ""), ("Question", "Answer"), ("", ""), *PAIRS]),
    "breaks.csv": table([("Q", "A"), *((query.replace(" ", "\n"), reply) for query, reply in PAIRS)]),
    "context.csv": table([("context", "question", "answer"), *(("a page", *pair) for pair in PAIRS)]),
    "commas.txt": table([("질문", "답변"), *PAIRS]),
    "pairs.jsonl": lines(RECORDS),
    "pairs.json": json.dumps(RECORDS, indent=1),
    "json.txt": lines(RECORDS),
    "numbers.json": lines(RECORDS).replace('"42"', "42"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "arrays.json": json.dumps(PAIRS),
    "arrays.jsonl": lines(PAIRS),
    "columns.json": json.dumps({name: dict(enumerate(p[n] for p in PAIRS)) for n, name in enumerate("qa")}),
    "split.json": json.dumps({"columns": ["q", "a"], "index": [0, 1, 2], "data": PAIRS}),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "openai.jsonl": lines(
        {"messages": chat(("system", "x"), ("user", q), ("assistant", r))} for q, r in PAIRS
    ),
    "messages.jsonl": lines(chat(("user", q), ("assistant", r)) for q, r in PAIRS),
    "bare.json": json.dumps([turn for q, r in PAIRS for turn in chat(("user", q), ("assistant", r))]),
    "sharegpt.json": json.dumps(
        [{"conversations": chat(("human", q), ("gpt", r), keys=("from", "value"))} for q, r in PAIRS]
    ),
    "bot.yml": "categories:\n- x\nconversations:\n" + "".join(f"- - {q}\n  - {r}\n" for q, r in PAIRS),
    "pairs.yaml": yaml.safe_dump(RECORDS, allow_unicode=True),
    "turns.txt": "\n".join(f"{query}\n{response}\n" for query, response in PAIRS),
    "ruled.txt": "---\n".join(f"{query}\n{response}\n" for query, response in PAIRS),
    "speakers.txt": "".join(f"User: {query}\nBot: {response}\n" for query, response in PAIRS),
    "times.txt": "\n".join(f"[1/2/24, 9:05 PM] Ann: {q}\n10:06 - Bo Li: {r}\n" for q, r in PAIRS),
    "airy.txt": "\n".join(f"Ann: {query}\n\nBo: {response}\n\n" for query, response in PAIRS),
    "title.txt": "Our chats\nin May\n" + table([("Text", "Reply"), *PAIRS]),
    "prompts.jsonl": lines(
        {"prompt": chat(("system", "x"), ("user", q)), "completion": chat(("assistant", r))} for q, r in PAIRS
    ),
    "daily.txt": "".join(f"{query} __eou__ {response} __eou__\n" for query, response in PAIRS),
    "labelled-daily.tsv": "dialog\tact\temotion\n"
    + "".join(f"{q} __eou__ {r} __eou__\t2 1\thappy\n" for q, r in PAIRS),
    "episodes.conv": "".join(f"E\nM {query}\nM {response}\n" for query, response in PAIRS),
    "irc.txt": "\n".join(f"[10:05] <ann> {query}\n[10:06] <bo> {response}\n" for query, response in PAIRS),
    "parlai.txt": "".join(f"text:{q}\tlabels:{r}|other\tepisode_done:True\n" for q, r in PAIRS),
    "parlai-saved.txt": table(
        [("text:context",), *((f"text:{q}", f"labels:{r}") for q, r in PAIRS)], delimiter="\t"
    ),
    "persona.txt": "1 your persona: I ski.\n"
    + "".join(f"{n} {q}\t{r}\t\ta|b\n" for n, (q, r) in enumerate(PAIRS, 2)),
    "owned.jsonl": lines(
        {"speaker": "Bo", "messages": chat(("user", q), ("assistant", r))} for q, r in PAIRS
    ),
    "log.csv": table([LOG_NAMES, *LOG]),
    "interleaved.csv": table([("Our chats",), LOG_NAMES, *LOG[::2], (), *LOG[1::2]], delimiter=";"),
    "log.tsv": table([LOG_NAMES, *LOG], delimiter="\t"),
    "log.jsonl": lines(chat(*LOG[::2], *LOG[1::2], keys=LOG_NAMES)),
    "log-columns.json": json.dumps(
        {key: dict(enumerate(m[n] for m in LOG)) for n, key in enumerate(LOG_NAMES)}
    ),
    "keyed.json": json.dumps(
        {
            f"id{n}": {"content": chat((q, "a"), (r, "b"), keys=("message", "agent"))}
            for n, (q, r) in enumerate(PAIRS)
        }
    ),
    "keyed-lists.json": json.dumps({f"conv_{n}": pair for n, pair in enumerate(PAIRS)}),
    "sentences.json": json.dumps(
        [
            {"TURNS": chat((["A"], q.split()), (["B"], r.split()), keys=("NAMES", "UTTERANCES"))}
            for q, r in PAIRS
        ]
    ),
    "film.srt": "".join(
        f"{2 * n + 1}\n00:0{n}:01,000 --> 00:0{n}:02,000\n{q.replace(' ', chr(10), 1)}\n\n"
        f"{2 * n + 2}\n00:0{n}:02,500 --> 00:0{n}:03,000\n<i>{r}</i>\n\n"
        for n, (q, r) in enumerate(PAIRS)
    ),
    "film.vtt": "WEBVTT\n\n"
    + "".join(
        f"NOTE a note\n\nscene {n}\n0{n}:01.000 --> 0{n}:02.000 align:left\n- {q}\n- {r}\n\n"
        for n, (q, r) in enumerate(PAIRS)
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs_however_it_was_saved(save, name):
    text = FORMS[name]
    assert read(save(name, text)) == PAIRS
    assert read(save(name, "\ufeff" + text.replace("\n", "\r\n"))) == PAIRS
    assert read(save(name, text.replace("\n", "\r"))) == PAIRS
    assert read(save(name, text.replace("강남", unicodedata.normalize("NFD", "강남")))) == PAIRS
    assert read(save(name + ".gz", gzip.compress(text.encode()))) == PAIRS
    assert read(save(name, text.encode("utf-16")), encoding="utf-16") == PAIRS


@pytest.mark.parametrize("name", ["plain.tsv", "breaks.csv", "pairs.json", "numbers.json", "arrays.jsonl"])
def test_pieces_may_end_anywhere(save, monkeypatch, name):
    monkeypatch.setattr(files, "_CHUNK", 3)
    assert read(save(name, "\ufeff" + FORMS[name].replace("\n", "\r\n"))) == PAIRS


@given(
    st.lists(
        st.tuples(*[st.text('ab가,;"\t\n ', min_size=1).map("x{}x".format)] * 2), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.mktemp("csv") / "pairs.csv"
    path.write_text(table([("Q", "A"), *pairs], delimiter=delimiter), encoding="utf-8")
    assert read(path) == [tuple(" ".join(side.split()) for side in pair) for pair in pairs]


@pytest.mark.parametrize(
    "text",
    [
        '"hi\tyo\nok\tfine\n',
        '"hi\tyo\nok"\tfine\n',
        '"Up"\tthe film\nok\t"fine"\n',
        "a\tb\nquestion\tanswer\n",
    ],
)
def test_a_plain_tsv_is_taken_literally(save, text):
    assert read(save("a.tsv", text)) == [tuple(line.split("\t")) for line in text.splitlines()]


def test_quoting_that_starts_late_in_a_tsv_is_seen(save):
    rows = [("hi", "yo")] * 1500 + [('a "b"', "two\nlines")]
    assert read(save("a.tsv", table(rows, delimiter="\t")))[-1] == ('a "b"', "two lines")


def test_bad_rows_are_dropped_and_told(save, capsys):
    path = save("a.tsv", 'a\tb\n"no tab\nc\td\ne\tf\tg\nh\t\ni\tj\n')
    assert read(path) == [("a", "b"), ("c", "d"), ("i", "j")]
    assert capsys.readouterr().err.splitlines() == [
        f"{path}: dropped 2 without exactly 2 columns (first at line 2)",
        f"{path}: dropped 1 with an empty side (first at line 5)",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a\tb\tc\nd\te\n"),
        ("a.txt", "a\nb\nc\n\n\nd\ne\n"),
        ("a.txt", "Ann: a\nBo: b\nAnn: c\n\nBo: d\nAnn: e\n"),
        ("a.json", '[["a", "b", "c"], ["d", "e"]]'),
        ("a.jsonl", '{"dialog": ["a", "b", "c"]}\n{"id": 2}\n{"dialog": ["d", "e"]}'),
        ("a.yml", "conversations:\n- [a, b, c]\n- lost\n- [d, e]\n"),
    ],
)
def test_pairs_never_cross_conversations(save, name, text):
    assert read(save(name, text)) == [("a", "b"), ("b", "c"), ("d", "e")]


def test_only_the_assistant_answers_and_tools_are_silent(save):
    parts = [{"type": "text", "text": "this?"}, {"type": "image_url", "image_url": {}}]
    messages = chat(
        *[("system", "Be kind"), ("assistant", "Welcome"), ("user", "What is"), ("user", parts)],
        *[
            ("assistant", None),
            ("tool", "{}"),
            ("assistant", "A cat"),
            ("user", "Thanks"),
            ("assistant", None),
        ],
    )
    messages += [{"role": "user", "content": "Joke?"}, {"role": "assistant", "content": "Rude", "weight": 0}]
    assert read(save("a.jsonl", lines([{"messages": messages}]))) == [("What is this?", "A cat")]


def test_an_instruction_keeps_its_input(save):
    records = [
        {"instruction": "Add", "input": "1 2", "output": 3},
        {"instruction": "Hi", "input": "", "output": "Yo"},
    ]
    assert read(save("a.json", json.dumps(records))) == [("Add 1 2", "3"), ("Hi", "Yo")]


def test_yaml_turns_stay_text(save):
    text = "conversations:\n- - &hi Hello\n  - Note: it rains\n  - 1.50\n- [*hi, null]\n"
    assert read(save("a.yml", text)) == [
        ("Hello", "Note: it rains"),
        ("Note: it rains", "1.50"),
        ("Hello", "null"),
    ]


@pytest.mark.parametrize(
    "turn", ["We are #1 again", "!help shows the list", "[small, large]", "{name}", "&c too"]
)
def test_a_yaml_turn_that_looks_like_syntax_stays_whole(save, turn):
    text = f"conversations:  # 대화\n- - 안녕? # a comment\n  - {turn}\n- - Bye  # another\n  - !!str 42\n"
    assert read(save("a.yml", text)) == [("안녕?", turn), ("Bye", "42")]


@pytest.mark.parametrize(("name", "stated"), [("episodes.conv", "turns"), ("film.srt", "turns")])
def test_a_stated_format_does_not_make_turns_of_markers(save, name, stated):
    assert read(save("a.txt", FORMS[name]), format=stated) == PAIRS
    assert read(save("a.txt", FORMS["labelled-daily.tsv"]), format="conversations") == PAIRS
    with pytest.raises(UserError, match="column of numbers"):
        read(save("a.txt", "hi\tyo\t0\nok\tfine\t1\n"), format="conversations")


@pytest.mark.parametrize(
    "times",
    [
        ("2", "9", "10"),
        ("2024-05-01T09:00:00Z", "2024-05-01T11:01:00+02:00", "2024-05-01T10:00:00Z"),
        ("1/2/2024 9:05 AM", "1/2/2024 12:30 PM", "1/2/2024 1:00 PM"),
        ("1/2/2024 9:05", "1/2/2024 9:05", "1/2/2024 10:00"),
    ],
)
def test_a_log_is_read_in_order_of_time(save, times):
    rows = list(zip("111", times, ("ann", "bo", "ann"), "abc", strict=True))
    for body in (rows, rows[::-1]):
        path = save("a.csv", table([("Chat ID", "Timestamp", "Sender", "Message"), *body]))
        assert read(path) == [("a", "b"), ("b", "c")]


def test_subtitles_join_sentences_and_lose_what_is_not_spoken(save):
    cues = [
        "<v Ann>I went,",
        "[door slams]",
        "and came back.",
        "<v Bo>Tom &amp; you?",
        "<v Bo>Why?",
        "♪ la ♪",
    ]
    cues += ["CY: So - no. - Yes."]
    text = "".join(f"00:0{n}.000 --> 00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(cues))
    turns = ["I went, and came back.", "Tom & you? Why?", "So - no.", "Yes."]
    assert read(save("a.vtt", "WEBVTT\n\n" + text)) == list(pairwise(turns))


def test_parlai_context_is_not_a_turn(save):
    text = "text:your persona: I ski.\\nhow are you\tlabels:fine\ntext:__SILENCE__\tlabels:hi\n"
    assert read(save("a.txt", text)) == [("how are you", "fine")]


def test_a_workbook_reads_as_its_csv(tmp_path):
    book = openpyxl.Workbook()
    sheets = {
        "Notes": [("About", "this file")],
        "Pairs": [("Our chats",), (), (None, "Q", "A"), *((None, *pair) for pair in PAIRS[:2])],
        "More": [("Q", "A"), (PAIRS[2][0], 42), ("Broken", "#N/A"), ("Half?", 0.5)],
        "Log": [LOG_NAMES, *LOG],
        "Hidden": [("Q", "A"), ("old", "draft")],
    }
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book["More"]["B4"].number_format, book["Hidden"].sheet_state = "0%", "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [*PAIRS, ("Half?", "50%"), *PAIRS]


WORDS = [a + b for a in "bcdfghjk" for b in ("at", "et", "it", "ot", "ut", "an", "en", "in")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("10:{n:02}\thi {word}", "numbers or times"),
        ("hi {word}\t0.{n}", "numbers or times"),
        ("hi {word}\t{label}", "only 2 values"),
        ("M {word}\tM {word}s", "starts with 'M'"),
        ("[10:{n:02}] {word}\t[11:{n:02}] {word}", r"starts with '\[0:'"),
        ("User: {word}\tBot: {word}", "speakers' labels"),
    ],
)
def test_what_is_not_dialogue_is_refused_with_the_cause(save, row, cause):
    rows = [row.format(n=n, word=word, label=("good", "bad")[n % 2]) for n, word in enumerate(WORDS)]
    path = save("a.tsv", "\n".join(rows))
    with pytest.raises(UserError, match=f"{cause}.*line 1 gives"):
        read(path)
    assert len(read(path, check=False)) == len(WORDS)


@pytest.mark.parametrize(
    "pairs",
    [
        [("How old are you?", "25")],
        [("I am", "I see"), ("I know", "I do")],
        [(f"What is {n} + 1?", str(n + 1)) for n in range(30)],
        [(str(n), "What?") for n in range(1000)] + [(f"{word}?", "Yes, I do") for word in WORDS * 40],
    ],
    ids=["number", "same start", "sums", "sorted"],
)
def test_odd_dialogue_is_not_refused(save, pairs):
    assert read(save("a.tsv", table(pairs, delimiter="\t"))) == pairs


def test_half_an_emoji_drops_only_its_pair(save):
    assert read(save("a.jsonl", '{"q": "a\\ud83d", "a": "b"}\n{"q": "c", "a": "\\ud83d\\ude00"}')) == [
        ("c", "😀")
    ]


@pytest.mark.parametrize(
    ("name", "text", "query", "response"),
    [
        ("a.csv", "id,Frage,Antwort\n1,a,b\n", "frage", "Antwort"),
        ("a.csv", "7,b,a\n", "3", "2"),
        ("a.tsv", "7\ta\tb\n", "2", "3"),
        ("a.csv", "prompt,question,answer\nx,a,b\n", "question", None),
        ("a.jsonl", '{"x": "a", "y": "b"}', "x", "y"),
        ("a.jsonl", '{"query": "a", "answer": "x", "reply": "b"}', None, "reply"),
    ],
)
def test_an_ambiguous_file_lists_its_columns_and_reads_with_the_option(save, name, text, query, response):
    path = save(name, text)
    with pytest.raises(UserError, match=r"'\w+', '\w+'.*--query-column"):
        read(path)
    assert read(path, query_column=query, response_column=response) == [("a", "b")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "", "is empty"),
        ("a.csv", "Q,A\n\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.tsv", "no tabs\nat all\n", "line 1 has no tab"),
        ("a.tsv", "1\thi\n2\tyo\n3\tok\n4\tfine\n", "mostly numbers"),
        ("a.txt", "hi\tyo\t0\nok\tfine\t1\n", "--query-column"),
        ("a.tsv", "hi\tyo\tbye\nok\tfine\tgood\n", "--format conversations"),
        ("a.txt", "hi\nyo\nok\n", "--format turns"),
        ("a.csv", 'Q,A\na,b\n"c,d\ne,f\n', "line 3 is not valid CSV"),
        ("a.csv", "Q,A\na,b,c\nd,e,f\n", "2 of the first 2 rows"),
        ("a.jsonl", '{"q": "a", "a": "b"}\n\n{"q": "a", "a": }\n', "line 3 is not valid JSON"),
        ("a.json", '[{"q": "a", "a": "b"},\n{"q": "a", "a": "b"}', "line 2 is not valid JSON"),
        ("a.json", '{"q": ["a", "b"], "a": "c"}', "a list"),
        (
            "a.json",
            json.dumps({"data": [{"chat_id": n, "speaker": n, "text": "a"} for n in "12"]}),
            "of one turn",
        ),
        ("a.yml", "conversations:\n- - a\n - b: [\n", "line 3 is not valid YAML"),
        ("a.yml", "conversations:\n- - *smiles\n  - b\n", "quote any turn"),
        ("a.xlsx", "PK\x03\x04", "save it as CSV"),
        ("a.txt", '"Hi, you __eou__ Yo __eou__",2 1\n', "quoted cells"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as CSV"),
        ("a.csv", "case,role,text\n1,user,a\n2,bot,b\n", "line 2 has no conversation_id"),
        ("a.csv", "chat_id,text\n1,a\n,b\n", "line 3 has no conversation_id"),
        ("a.json", '{"train": [["a", "b"]], "test": [["c", "d"]]}', "'train', 'test'"),
        ("a.json", '{"sentence1": ["a", "b"], "sentence2": ["c", "d"]}', "'sentence1'"),
        ("a.json", '{"title": "a", "content": ["b", "c"]}', "'title'"),
        ("a.jsonl", '{"q": "a", "a": "b"}\n{"q": "a", "a": "b", "q": "c"}', "line 2 .* repeats the key 'q'"),
        ("a.yml", "conversations:\n- [a, b]\n" * 2, "repeats the key 'conversations'"),
        ("a.yml", "conversations:\n- - a\n  - Press the # key\n", "line 3 has a #"),
        ("a.srt", "1\n0:00:01,0 --> 0:00:02,0\na\n\n2\n0:03 --> 0:04\nb\n", "cue 1 is followed"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nso<00:00:01.500><c> we</c>\n", "automatic captions"),
        ("a.parquet", "PAR1 cut short", "not a readable Parquet"),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0)[:-12], "cut short"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name(save, name, text, message):
    with pytest.raises(UserError, match=message) as caught:
        read(save(name, text))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_only_files_are_read(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read(tmp_path / "a.tsv")
    with pytest.raises(UserError, match="is a folder"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "word", "line"),
    [
        ("cp949", "안녕", 3),
        ("gbk", "你好", 3),
        ("cp1252", "café", 3),
        ("utf-16", "hi", 1),
        ("utf-16-le", "hi", 1),
    ],
)
def test_another_encoding_is_refused_until_named(save, encoding, word, line):
    path = save("a.tsv", f"a\tb\nc\td\n{word}\te\n".encode(encoding))
    with pytest.raises(UserError, match=rf"a.tsv line {line} .*--encoding"):
        read(path)
    assert read(path, encoding=encoding)[2] == (word, "e")


@pytest.mark.parametrize("encoding", ["klingon", "zlib"])
def test_an_unknown_encoding_is_refused(save, encoding):
    with pytest.raises(UserError, match="not a known text encoding"):
        read(save("a.tsv", TSV), encoding=encoding)


def test_parquet_holds_pairs_or_conversations(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    chats = [{"messages": chat(("user", query), ("assistant", reply))} for query, reply in PAIRS]
    for records in ([*RECORDS, {"prompt": "a", "completion": None}], chats):
        parquet.write_table(arrow.Table.from_pylist(records), tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == PAIRS


@pytest.mark.parametrize(("language", "query"), [("en", "Hello"), ("zh", "你好"), ("ko", "안녕하세요")])
def test_demo_is_small_talk_in_the_chosen_language(language, query):
    pairs = list(read_pairs("demo", language=language))
    assert query in dict(pairs)
    assert len(set(pairs)) > 0.99 * len(pairs) > 300
    assert not any("```" in response for _, response in pairs)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("ChatbotData.csv", 3060),
        ("openai_messages.jsonl", 55),
        ("sharegpt_dummy_conversation.json", 853),
        ("chatterbot_conversations.yml", 106),
        ("lccc_toy_valid.txt", 2000),
    ],
)
def test_files_as_their_makers_saved_them(shared_data, name, count):
    assert len(read(shared_data / "formats" / name)) == count
