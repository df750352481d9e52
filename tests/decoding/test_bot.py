import io
import json
import math
import os
import pty
import shutil
import subprocess
import sys

import pytest
import torch

import aelfast
from aelfast.cli import main
from aelfast.errors import UserError
from aelfast.text.batches import Batch
from tests.helpers import PAIRS, train_tiny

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
        ({"mmi_weight": 0.5}, "mmi-anti"),
    ],
)
def test_bad_settings_are_refused(run, settings, message):
    with pytest.raises(UserError, match=message):
        aelfast.load(run).reply(["hi"], **settings)


def test_one_string_is_not_taken_for_its_letters(run):
    with pytest.raises(TypeError, match="list of strings"):
        aelfast.load(run).reply("hi")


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
