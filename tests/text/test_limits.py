import gzip
import io
import json
import os
import sys
import zipfile

import openpyxl
import pytest

from aelfast.errors import UserError
from aelfast.text.readers import dialogue, files, read_line_blocks, read_lines, read_pairs, structured

LONG = "x" * (files.MAX_LINE + 1)
LAUGHS = "a0: &a0 [ha, ha]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
TOWER = "a0: &a0 [ha]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
PAST_LIMITS = {
    "line.tsv": (f"a\tb\n{LONG}\tc\n", "line 2 is over the limit of 1,000,000"),
    "endless.txt": (LONG * 3, "line 1 is over the limit"),
    "cell.csv": ('Q,A\n"' + "xxxxxxxxx\n" * 200_000, "line 2 is not valid CSV.*limit"),
    "text.json": (json.dumps({"q": LONG, "a": "b"}), "over the limit of 1,000,000"),
    "deep.json": ("[" * 100_000, "100 levels"),
    "deep.jsonl": ('{"q": "a", "a": "b", "x": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
    "deep.yml": ("[" * 101 + "]" * 101, "100 levels"),
    "deeper.yml": ("[" * 100_000, "100 levels|nesting depth"),  # newer parsers refuse it themselves
    "laughs.yml": (LAUGHS, "aliases repeat over the limit"),
    "tower.yml": (TOWER, "100 levels"),
    "loop.yml": ("conversations: &a [*a]\n", "100 levels"),
    "long.srt": ("x" * (files.MAX_DOCUMENT + 1), "over the limit of 16,000,000"),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_past_a_limit_a_file_is_refused(save, name):
    text, message = PAST_LIMITS[name]
    with pytest.raises(UserError, match=message):
        list(read_pairs(save(name, text)))


def test_up_to_the_limits_a_file_is_read(save):
    assert list(read_pairs(save("a.tsv", f"a\t{LONG[3:]}\n"))) == [("a", LONG[3:])]
    nested = '{"q": "a", "a": "b", "x": ' + "[" * 99 + "]" * 99 + "}"
    assert list(read_pairs(save("a.json", nested))) == [("a", "b")]


def test_a_json_array_is_read_a_record_at_a_time(save, monkeypatch):
    monkeypatch.setattr(structured, "MAX_RECORD", 1000)
    monkeypatch.setattr(files, "_CHUNK", 100)
    records = [{"q": "a", "a": "b"}] * 12_000
    assert len(list(read_pairs(save("a.json", json.dumps(records))))) == 12_000
    with pytest.raises(UserError, match="record over the limit"):
        list(read_pairs(save("a.json", json.dumps({"data": records}))))


def test_a_gzip_bomb_is_refused_early(save):
    bomb = gzip.compress((b" " * 99_999 + b"\n") * 100) * 20
    count = 0
    with pytest.raises(UserError, match="expands to over 200 times"):
        for _ in read_lines(save("a.gz", bomb)):
            count += 1
    assert count <= files.MAX_RECORD / 100_000


def test_a_parquet_bomb_is_refused(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = arrow.DictionaryArray.from_arrays([0] * 100_000, ["x" * 50_000])
    parquet.write_table(arrow.table({"q": column, "a": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(UserError, match="expands to over 200 times"):
        list(read_pairs(tmp_path / "a.parquet"))


def test_yaml_and_logs_are_refused_before_they_fill_memory(save, monkeypatch):
    monkeypatch.setattr(structured, "MAX_NODES", 30)
    monkeypatch.setattr(dialogue, "MAX_MESSAGES", 30)
    with pytest.raises(UserError, match="line 10 is past the limit of 30 values"):
        list(read_pairs(save("a.yml", "- [a, b]\n" * 20)))
    with pytest.raises(UserError, match="line 32 is past the limit of 30 messages"):
        list(read_pairs(save("a.csv", "chat_id,text\n" + "1,hi\n" * 40)))


def test_a_workbook_costs_what_it_holds_and_a_bomb_is_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (("Q", "A"), ("hi", "yo"), ("ok", "fine")):
        book.active.append(row)
    book.active["XFD50000"] = "far"
    book.save(path)
    assert list(read_pairs(path)) == [("hi", "yo"), ("ok", "fine")]
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", bytes(files.MAX_RECORD + 1))
    with pytest.raises(UserError, match="expands to over 200 times"):
        list(read_pairs(path))
    for row in range(4, 200):
        book.active.cell(row, 16_384, "far")
    book.save(path)
    with pytest.raises(UserError, match="expands to over 200 times"):
        list(read_pairs(path))


def test_standard_input_gives_each_line_as_it_arrives(monkeypatch):
    reader, writer = os.pipe()
    with io.TextIOWrapper(os.fdopen(reader, "rb")) as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        blocks = read_line_blocks(None)
        os.write(writer, b"hi\r\n\nby")
        assert next(blocks) == ["hi", ""]
        os.write(writer, b"e")
        os.close(writer)
        assert list(blocks) == [["bye"]]
