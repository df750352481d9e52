import pytest
from hypothesis import given
from hypothesis import strategies as st

from aelfast.text import numbering
from aelfast.text.analysers import analyse

# Runs that differ only at the edges of the two integers that hold them.
RUNS = [
    stem[:size] + end for stem in ["abcdefghijklmnopq"] for size in (0, 7, 8, 14, 15, 16) for end in "\0x.é"
]
TEXTS = st.lists(st.sampled_from([*RUNS, " ", " ", " ", "\n", "\u3000", "e\u0301"]), max_size=12).map("".join)


@pytest.mark.parametrize("slot_bits", [1, 10])
@given(blocks=st.lists(st.lists(TEXTS, max_size=5), min_size=1, max_size=4))
def test_numbering_agrees_with_analysing_each_text(slot_bits, blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numbering, "_SLOT_BITS", slot_bits)
        number = numbering.Numbering("en")
        for texts in [RUNS, RUNS, *blocks, *blocks]:
            rows, words = number(texts).to_lists(), list(number.words)
            assert [[words[index] for index in row] for row in rows] == analyse(texts, "en")
