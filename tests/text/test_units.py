import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aelfast.errors import UserError
from aelfast.text.analysers import analyse, normalise, spell_out
from aelfast.text.codec import Codec
from aelfast.text.config import LANGUAGES, UNITS, TextConfig
from aelfast.text.scoring import tokenize, tokenize_both
from aelfast.text.selection import build_vocabulary, in_columns
from aelfast.text.vocabulary import END, GO, PAD, SPECIALS, UNK
from aelfast.text.words import MAX_WORD, Word, syllables

SENTENCES = {
    "en": ["Hi, Tom! It's $3.50 (or so)... isn't it?", 'She said "well-known" twice.', "Zoë's café: 9:30 😀"],
    "zh": ["你好，我是张伟。", "它的地址是东城区龙潭路8号(近华普超市)。", "我喜欢Harry Potter和T恤！"],
    "ko": ["김철수는 강남에 갔어요.", '작곡가 "하광훈"의 노래들 검색해줄래?', "ㅋㅋㅠㅠ SD카드 망가졌어 😀"],
}
FRAGMENTS = [*"aeZé3.,'’\"-(<>/ \t\u2028\u200b\u0301\x00😀你好，。강남에했ㅋ", "the ", "👨‍🎨", "x" * 40]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=25).map("".join)


@pytest.fixture(params=LANGUAGES)
def language(request):
    pytest.importorskip({"en": "regex", "zh": "rjieba", "ko": "kiwipiepy"}[request.param])
    return request.param


def codec_of(texts, language="en", units="word", **settings):
    return Codec.from_texts(
        texts, TextConfig(language, units, **{"lowercase": False, "min_count": 1, **settings})
    )


def round_trip(codec, texts):
    return [codec.decode(row) for row in codec.encode_replies(texts).ids]


def unspaced(text):
    return unicodedata.normalize("NFC", "".join(text.split()))


@given(texts=st.lists(TEXTS, min_size=1, max_size=4))
def test_words_join_back_into_their_text(language, texts):
    rows = analyse(texts, language)
    for text, words in zip(texts, rows, strict=True):
        restored = spell_out(words, language)
        assert unspaced(restored) == unspaced(text) if language == "zh" else restored == normalise(text)
        assert all(0 < len(word.text) <= MAX_WORD and " " not in word.text for word in words)


@pytest.mark.parametrize("units", UNITS)
@given(texts=st.lists(TEXTS, min_size=1, max_size=4), min_count=st.integers(1, 3))
def test_ids_turn_back_into_their_text(language, units, texts, min_count):
    codec = codec_of(texts, language, units, min_count=1 if units == "word" else min_count)
    assert list(map(unspaced, round_trip(codec, texts))) == list(map(unspaced, texts))


@pytest.mark.parametrize("units", UNITS)
def test_replies_are_naturally_spaced(language, units):
    texts = SENTENCES[language]
    assert round_trip(codec_of(texts, language, units), texts) == texts
    assert round_trip(codec_of(texts, language, units, lowercase=True), texts) == [
        text.lower() for text in texts
    ]


def test_an_english_word_has_one_unit_whatever_stands_beside_it():
    codec = codec_of(['dog Dog. (dog) "dog" dog-dog, dog!'], lowercase=True)
    assert codec.words_by_id.count("dog") == 1
    assert codec.encode_replies(["Dog, (dog)!"]).lengths.tolist() == [7]


def test_a_rare_missing_space_is_mended_and_a_space_is_never_lost():
    pytest.importorskip("kiwipiepy")
    codec = codec_of(["정말 영화"] * 30 + ["정말영화"], "ko")
    assert round_trip(codec, ["정말영화"]) == ["정말 영화"]
    codec = codec_of(["정말영화"] * 30 + ["정말 영화"], "ko")
    assert round_trip(codec, ["정말영화", "정말 영화"]) == ["정말영화", "정말 영화"]


def test_chinese_that_was_cut_into_characters_gives_the_same_words():
    pytest.importorskip("rjieba")
    assert tokenize(["一 路 平 安 ， 谢 谢", "一路平安，谢谢"], "zh") == [["一路平安", "，", "谢谢"]] * 2


def test_the_english_tokeniser_cuts_chinese_and_korean_into_characters():
    assert tokenize(["你好吗ok", "강남에 가요"], "en") == [["你", "好", "吗", "ok"], [*"강남에가요"]]


@pytest.mark.parametrize("units", UNITS)
def test_text_never_reaches_a_special_id(language, units):
    text = "say <unk> </s> <pad> ok"
    codec = codec_of([text], language, units)
    *ids, end = codec.encode_replies([text]).ids[0].tolist()
    assert min(ids) >= SPECIALS
    assert end == END
    assert codec.decode(ids) == text


def test_decomposed_korean_is_composed_and_its_letters_are_kept(language):
    codec = codec_of(["강남에 가요", "ㅋㅋㅠㅠ"], language)
    composed, decomposed = codec.encode_queries(
        ["강남에 가요", unicodedata.normalize("NFD", "강남에 가요")]
    ).ids
    assert composed.tolist() == decomposed.tolist()
    assert UNK not in composed
    assert round_trip(codec, ["ㅋㅋㅠㅠ"]) == ["ㅋㅋㅠㅠ"]


@pytest.mark.parametrize("units", ["syllable", "mixed"])
@pytest.mark.parametrize(
    ("language", "seen", "unseen"),
    [
        ("en", "a river met some land", "lavender mist, salem"),
        ("ko", "수영을 하고 김밥과 수박을 먹는 철", "김철수 박영수 수김철"),
        ("zh", "伟大的纸张在东方", "张伟在东张"),
    ],
    indirect=["language"],
)
def test_unseen_names_of_known_syllables_are_spelled_and_stay_apart(language, units, seen, unseen):
    assert round_trip(codec_of([seen, "a, a"], language, units), [unseen]) == [unseen]


def test_an_open_word_is_one_position_for_the_encoder_and_syllables_for_the_decoder():
    pytest.importorskip("kiwipiepy")
    codec = codec_of(["서울에 가요", "학교에 가요"] * 5, "ko", "mixed")
    assert "학교" in codec.words_by_id
    assert "서울" not in codec.words_by_id  # frequent, but a name
    closed, named = (codec.encode_replies([text]).lengths.item() for text in ("학교에 가요", "서울에 가요"))
    assert named == closed + 2
    queries = codec.encode_queries(["학교에 가요", "", "학교에 서울", "서울에 가요"])
    rows, columns, spelled = queries.spellings
    assert queries.lengths[[0, 1, 3]].tolist() == [closed, 1, closed]
    assert (rows.tolist(), columns.tolist()) == ([2, 3], [2, 0])
    assert queries.ids[rows, columns].tolist() == [UNK, UNK]
    assert spelled[0].tolist() == spelled[1].tolist()
    assert len(set(spelled[0].tolist())) == 2
    assert set(spelled.flatten().tolist()) <= set(codec.syllable_ids)
    assert codec.encode_queries(["학교에"]).spellings.syllables.shape == (0, 1)


def test_english_syllables_are_vowel_groups():
    assert [syllables(word) for word in ("banana", "Wonder", "strength", "r2d2")] == [
        ["ba", "na", "na"],
        ["Won", "der"],
        ["strength"],
        [*"r2d2"],
    ]


def test_ids_fall_in_frequency_and_the_rarest_words_go_first():
    text = " ".join(f"w{n}" for n in range(30) for _ in range(n + 1))
    codec = codec_of([text], max_vocabulary=16)
    assert codec.words_by_id == [""] * 4 + [f"w{n}" for n in range(29, 17, -1)]
    assert codec.common_words[:2] == ["w29", "w28"]
    assert round_trip(codec, ["w29 w0"]) == ["w29 <unk>"]
    assert codec.decode([GO, 4, PAD, 5, END, 6]) == "w29 w28"
    assert all(len(codec_of([text], units=units, max_vocabulary=16)) <= 16 for units in UNITS)


@pytest.mark.parametrize(
    ("common", "singles", "kept"),
    [(1_000, 1, {"twice", "once0"}), (100_000, 2_000, {"twice"}), (100_000, 1, set())],
)
def test_the_default_min_count_follows_the_amount_of_text(common, singles, kept):
    counts = [(Word("a"), common), (Word("twice"), 2), *((Word(f"once{n}"), 1) for n in range(singles))]
    assert {unit.text for unit in build_vocabulary(*in_columns(counts), [], TextConfig()).units} == {
        "a",
        *kept,
    }


def test_odd_queries_are_encoded(language):
    codec = codec_of(["a b"], language, "mixed")
    assert codec.encode_queries([]).ids.shape == (0, 1)
    assert codec.encode_queries(["", " ", "\ud83d", "a " * 2000]).lengths[[0, 1, 3]].tolist() == [1, 1, 501]


def test_a_codec_is_saved_and_a_damaged_one_is_refused(tmp_path):
    texts = SENTENCES["en"]
    codec = codec_of(texts, units="mixed", min_count=2)
    codec.save(tmp_path)
    loaded = Codec.load(tmp_path, codec.config)
    assert loaded.encode_replies(texts).ids.equal(codec.encode_replies(texts).ids)
    assert (loaded.common_words, loaded.syllable_ids) == (codec.common_words, codec.syllable_ids)
    for damaged in ('{"units": [["a"', "[]", '{"units": [[1, 0]], "common_words": []}'):
        (tmp_path / "vocabulary.json").write_text(damaged)
        with pytest.raises(UserError, match="damaged"):
            Codec.load(tmp_path, codec.config)


def test_content_words(language):
    text, content = {
        "en": ("The cat isn't in Paris!", ["cat", "paris"]),
        "zh": ("我的猫在北京吗？", ["我", "猫", "北京"]),
        "ko": ("고양이는 서울에 있어요.", ["고양이", "서울", "있"]),
    }[language]
    cut = tokenize_both([text], language)
    assert cut.content == [content]
    assert "".join(cut.words[0]) == unspaced(text.lower())


@pytest.mark.parametrize(("code", "module"), [("zh", "rjieba"), ("ko", "kiwipiepy")])
def test_a_missing_analyser_names_its_install_command(monkeypatch, code, module):
    from aelfast.text.analysers import analyser

    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf'pip install ".\[{code}\]"'):
        analyser(code).version()


@pytest.mark.parametrize(
    "settings", [{"language": "french"}, {"units": "byte"}, {"min_length": 9, "max_length": 8}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=[*settings][-1]):
        TextConfig(**settings)
