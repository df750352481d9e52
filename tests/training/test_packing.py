"""The trainer and the Bot on packed tables, on a CPU without bfloat16."""

from unittest import mock

import pytest

import aelfast
from aelfast import kernels
from tests.helpers import train_tiny
from tests.ops.conftest import ALL_SETS
from tests.paths import start_counting

WORDS = [
    f"{a}{b}{c}" for a in "abcdefghijklmnopqrstu" for b in "abcdefghijklmnop" for c in "abcdefghijklmnop"
]
PAIRS = [(" ".join(WORDS[i : i + 8]), " ".join(WORDS[i + 8 : i + 16])) for i in range(0, len(WORDS), 16)] * 2


@pytest.mark.skipif(len(ALL_SETS) < 2, reason="needs an instruction set with 8-bit products")
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_float32_is_packed_unless_it_was_asked_for(tmp_path, monkeypatch, capsys, precision):
    monkeypatch.setenv("AELFAST_ISA", ALL_SETS[1])
    packed, back_end = precision == "auto", kernels.native.packed
    start_counting()
    settings = {"machine.precision": precision, "text.min_count": 1, "decoding.max_length": 3}
    with mock.patch.object(back_end, "_quantize", wraps=back_end._quantize) as quantize:
        run = train_tiny(tmp_path, "gan-ael-paper", steps=1, pairs=PAIRS, settings=settings)
    assert ("int8" in capsys.readouterr().err) == packed
    # A rollout on tables that have hardly been trained may fall back.
    tried = kernels.native.INT8 + kernels.native.FALLBACK
    assert bool(tried["rollout"]) == bool(kernels.native.INT8["packed_topk"]) == packed
    # Each of the two stages that freeze the tables rounds the weight and the embedding once.
    assert [call.args[0].shape[1] for call in quantize.call_args_list] == [12, 8] * 2 * packed

    bot = aelfast.load(run, "cpu")
    start_counting()
    bot.reply([PAIRS[0][0]])
    assert bool(kernels.native.INT8["packed_topk"]) == ("int8" in bot.describe()) == packed
