import io
import json
import math
import os
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import aelfast
from aelfast import kernels
from aelfast.cli import main
from aelfast.decoding import Decoder
from aelfast.errors import UserError
from aelfast.text.batches import Batch
from tests.helpers import PAIRS, train_tiny
from tests.paths import start_counting
from tests.training.test_packing import PAIRS as MANY_WORDS

QUERIES = [query for query, _ in PAIRS[::13]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("bot"), steps=120)


@pytest.fixture
def command(run, capsys, monkeypatch):
    def call(name, text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text))))
        status = main([name, str(run), *flags])
        out, err = capsys.readouterr()
        return status, out.split("\n")[:-1], err

    return call


def test_a_trained_run_answers(run):
    bot = aelfast.load(run)
    replies = bot.reply(["does Anna like tea?", " ", "do you like tea?"])
    assert replies[0].startswith("no, ") and replies[1] == "" and replies[2].startswith("yes, i like")
    assert bot.reply([]) == []
    assert len(bot.reply(["tea " * 20_000])) == 1


def test_n_best_widens_the_beam_and_starts_with_the_reply(run):
    bot = aelfast.load(run)
    assert [found[0] for found in bot.n_best(QUERIES, 5)] == bot.reply(QUERIES)
    assert [len(set(found)) for found in bot.n_best(["hi", "", "bye"], 10)] == [10, 0, 10]


def test_random_choices_go_on_from_call_to_call_unless_seeded(run):
    bot, queries = aelfast.load(run, temperature=2.0), QUERIES * 2
    first, second = bot.reply(queries), bot.reply(queries)
    assert first != second
    assert bot.reply(queries, seed=0, batch_size=3) == first


def test_perplexity_is_per_unit_with_the_end_word(run):
    bot = aelfast.load(run)
    queries, replies = zip(*PAIRS, strict=True)
    batch = Batch(bot.codec.encode_queries(queries), bot.codec.encode_replies(replies))
    loss, count = bot.networks.generator.loss(batch)
    assert bot.perplexity(PAIRS) == pytest.approx(math.exp(loss / count), rel=0.01)
    assert bot.losses([("hi", "see you")])[1] == [3]


def test_loading_leaves_torchs_seed_alone(run):
    before = torch.get_rng_state()
    aelfast.load(run).reply(["hi"], sample=True)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bean": 3}, "bean is not"),
        ({"beam": 2.5}, "beam"),
        ({"beam": 3, "temperature": 0.5}, "no effect"),
        ({"batch_size": 0}, "batch size"),
        ({"batch_size": 2.5}, "batch size must be a whole number"),
        ({"temperature": torch.tensor(0.5)}, "temperature must be a number"),
        ({"sample": "no"}, "sample must be true or false"),
        ({"mmi_weight": 0.5}, "mmi-anti"),
    ],
)
def test_bad_settings_are_refused(run, settings, message):
    with pytest.raises(UserError, match=message):
        aelfast.load(run).reply(["hi"], **settings)


def test_numpys_numbers_and_strings_are_taken(run):
    bot = aelfast.load(run)
    found = bot.reply(np.array(QUERIES), top_k=np.int64(3), temperature=np.float32(0.5), seed=1)
    assert found == bot.reply(QUERIES, top_k=3, temperature=0.5, seed=1)


MESSAGE = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("reply", "hi", "queries must be a list of strings, not the str 'hi'"),
        ("reply", MESSAGE, "not the dict"),
        ("reply", None, "not the NoneType"),
        ("reply", [MESSAGE], "the last message's text"),
        ("stream", [[MESSAGE]], "the last message's text"),
        ("reply", ["hi", math.nan], "queries[1] must be a string, not nan"),
        ("perplexity", ("hi", "yo"), "pairs[0] must be a list of strings"),
        ("perplexity", [MESSAGE], "pairs[0] must be a list of strings"),
        ("perplexity", [("a", "b", "c")], "a query and a reply"),
        ("losses", [("hi", None)], "pairs[0][1] must be a string"),
    ],
)
def test_what_is_not_text_is_named(run, method, argument, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        getattr(aelfast.load(run), method)(argument)


def test_a_hopeless_pair_has_an_infinite_perplexity(run):
    bot = aelfast.load(run)
    bot.networks.generator.projection.bias[bot.codec.encode_replies(["tea"]).ids[0, 0]] = -1e4
    bot._decoder = Decoder(bot.networks.generator, None, bot.precision)
    assert bot.perplexity([("hi", "tea")]) == math.inf


def test_unknown_words_do_not_flatter_a_perplexity_in_silence(run):
    with pytest.warns(UserWarning, match="50% of the replies' units are unknown"):
        aelfast.load(run).perplexity([("hi", "hello AcmeCloud invoices")])


def test_a_korean_bot_that_has_answered_answers_in_a_forked_worker(tmp_path):
    pytest.importorskip("kiwipiepy")
    pairs = [("강남에 가요", "좋아요"), ("밥 먹었어요?", "네, 먹었어요"), ("안녕", "안녕하세요")]
    bot = aelfast.load(train_tiny(tmp_path, "seq2seq", "--language", "ko", pairs=pairs, steps=2), "cpu")
    queries = [query for query, _ in pairs]
    replies = bot.reply(queries)
    loader = DataLoader(
        queries, batch_size=3, collate_fn=bot.reply, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [replies]


def test_weights_that_do_not_fit_the_config_are_refused_before_anything_is_allocated(run, tmp_path):
    file = shutil.copytree(run, tmp_path / "run") / "run.json"
    manifest = json.loads(file.read_text())
    manifest["config"]["model"]["hidden_size"] = 10**6
    file.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="do not fit"):
        aelfast.load(file.parent)


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_one_line_out_for_each_line_in(command, name):
    status, lines, _ = command(name, "\ufeffhi\r\n\r\nbye\u2028now".encode())
    assert status == 0
    assert [bool(line) for line in lines] == [True, False, True]


def test_top_p_and_noise_have_flags_and_top_p_turns_sampling_on(command, run):
    text, bot = "\n".join(QUERIES).encode(), aelfast.load(run)
    nucleus, noisy = (
        command("generate", text, *flag)[1] for flag in (["--top-p=.99"], ["--noise-variance=9"])
    )
    assert nucleus == bot.reply(QUERIES, sample=True, top_p=0.99, seed=0) != bot.reply(QUERIES)
    assert noisy == bot.reply(QUERIES, noise_variance=9, seed=0) != bot.reply(QUERIES)


def test_a_run_without_int8_packs_nothing(tmp_path):
    settings = {"machine.int8": False, "text.min_count": 1, "decoding.max_length": 3}
    bot = aelfast.load(train_tiny(tmp_path, "gan-ael", steps=1, pairs=MANY_WORDS, settings=settings), "cpu")
    start_counting()
    assert bot.decoding.best_of and bot.reply([MANY_WORDS[0][0]])
    assert not (kernels.native.INT8 + kernels.native.FALLBACK) and "int8" not in bot.describe()


def test_generate_reads_a_file_in_any_encoding_with_the_given_flags(command, run, tmp_path):
    (tmp_path / "queries.txt").write_text("\n".join(QUERIES), encoding="utf-16")
    flags = ["--encoding", "utf-16", "--top-k", "5", "--seed", "4", "--max-length", "3", "--batch-size", "2"]
    _, lines, _ = command("generate", b"", str(tmp_path / "queries.txt"), *flags)
    assert lines == aelfast.load(run).reply(QUERIES, top_k=5, seed=4, max_length=3)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (b"caf\xe9\n", [], "--encoding"),
        (b"", ["missing.txt"], "missing.txt"),
        (b"hi\n", ["--beam", "0"], "beam"),
        (b"hi\n", ["--mmi-weight", "0.5"], "mmi-anti"),
        (b"hi\n", ["--device", "abacus"], "abacus"),
    ],
)
def test_bad_input_gets_one_line(command, text, flags, message):
    status, lines, err = command("generate", text, *flags)
    assert (status, lines, len(err.splitlines())) == (1, [], 1)
    assert message in err


def test_generate_answers_a_pipe_that_stays_open_and_loads_no_trainer(run):
    script = "import sys; from aelfast.cli import main; main(); print('accelerate' in sys.modules)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, "generate", run], **pipes) as process:
        for query in QUERIES[:2]:
            print(query, file=process.stdin, flush=True)
            assert process.stdout.readline() == aelfast.load(run).reply([query])[0] + "\n"
        assert process.communicate(timeout=60)[0] == "False\n"


def test_chat_at_a_terminal_survives_a_garbled_line_and_ends_on_ctrl_d(run):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"do you like tea?\ncaf\xe9\n\x04")
    arguments = [sys.executable, "-X", "utf8", "-m", "aelfast", "chat", run, "--n-best", "1"]
    result = subprocess.run(
        arguments, stdin=terminal, capture_output=True, text=True, timeout=120, check=True
    )
    os.close(keyboard)
    os.close(terminal)
    assert result.stdout.splitlines() == aelfast.load(run).reply(["do you like tea?"])
    assert "type it again" in result.stderr
