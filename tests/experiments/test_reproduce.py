import json
import re
import statistics

import pytest
import torch

import aelfast
from aelfast.cli import main
from aelfast.experiments.reproduction import dist_2, matching_temperature
from aelfast.runs import Run
from aelfast.training.stages.ael import Ael
from tests.helpers import PAIRS, SENTENCES, TINY, train_tiny, write_pairs


def arguments(folder, study, *flags, steps=2):
    files = write_pairs(folder / "pairs.tsv"), "--test", write_pairs(folder / "test.tsv", PAIRS[:12])
    settings = [f"{key}={json.dumps(value)}" for key, value in TINY.items()]
    words = (
        "reproduce",
        study,
        *files,
        "--out",
        folder / "out",
        "--max-steps",
        steps,
        "--set",
        *settings,
        *flags,
    )
    return list(map(str, words))


def results(folder):
    return json.loads((folder / "out" / "results.json").read_text())


def test_xus_systems_share_a_start_and_a_second_command_trains_nothing(tmp_path, capsys):
    assert main(arguments(tmp_path, "xu")) == 0
    printed, found = capsys.readouterr().out, results(tmp_path)["0"]
    names = ["seq2seq", "mmi-anti", "adver-regs", "gan-ael-paper", "gan-ael-paper-best", "gan-ael"]
    noisy = [f"{name}, noise" for name in ("seq2seq", "gan-ael-paper", "gan-ael-paper-best")]
    assert list(found)[:10] == [*names, *noisy, "seq2seq, sampled"]
    assert [found[name]["recipe"] for name in names] == [name.removesuffix("-best") for name in names]
    assert [found[name]["decoding"]["noise_variance"] for name in names + noisy] == [0] * 6 + [0.1] * 3
    assert re.search(r"\nadver-regs +regs +2 +0\.\d+ -> 0\.\d+ +0\.\d+ -> 0\.\d+\n", printed)
    assert len({Run.open(tmp_path / "out/seed-0" / name).summary().origin for name in names[1:]}) == 1
    assert printed == (tmp_path / "out/results.txt").read_text()
    assert printed.count("\n> ") == 10 and (tmp_path / "out/seed-0/comparison.html").exists()

    assert main(arguments(tmp_path, "xu")) == 0
    again = capsys.readouterr()
    assert again.out == printed and again.err.count("already finished") == 6


def test_the_best_checkpoint_is_that_of_the_run_which_goes_on(tmp_path, monkeypatch):
    validate, weights = Ael.validate, {}

    def peaking(self, step):
        weights.setdefault(step, self.generator.cell.weight_hh.detach().clone())
        return validate(self, step) | {"dist_2": [0.9, 0.1, 0.3, 0.2][step]}

    monkeypatch.setattr(Ael, "validate", peaking)
    flags = "--only", "gan-ael-paper-best", "--set", "ael.validate_every=1"
    assert main(arguments(tmp_path, "xu", *flags, steps=3)) == 0
    for name, step in ("gan-ael-paper", 3), ("gan-ael-paper-best", 2):
        kept = Run.open(tmp_path / "out/seed-0" / name).weights()["generator.cell.weight_hh"]
        assert torch.equal(kept, weights[step]) and not torch.equal(kept, weights[step - 1])


def test_xus_length_filter_holds_for_every_system_and_for_the_test_pairs(tmp_path):
    long = [(f"well , {query} , you see", f"oh , {reply} , i think") for query, reply in PAIRS[:20]]
    words = arguments(tmp_path, "xu", "--only", "seq2seq")
    words.remove("text.min_length=1")
    write_pairs(tmp_path / "pairs.tsv", long + PAIRS)
    write_pairs(tmp_path / "test.tsv", [*long[:3], ("one two three four", long[0][1]), (long[0][0], "no")])
    assert main(words) == 0
    assert Run.open(tmp_path / "out/seed-0/seq2seq").config.text.min_length == 5
    assert results(tmp_path)["0"]["seq2seq"]["replies"] == 3


def test_seeds_are_averaged(tmp_path, capsys):
    flags = "--only", "gan-ael", "--seeds", 3, 4, "--set", "discriminator.max_steps=1", "ael.max_steps=1"
    assert main(arguments(tmp_path, "xu", *flags, steps=80)) == 0
    seeds = results(tmp_path)
    assert list(seeds) == ["3", "4"] and list(seeds["3"])[:3] == ["seq2seq", "gan-ael", "seq2seq, noise"]
    values = [seed["seq2seq"]["rouge_1"] for seed in seeds.values()]
    assert values[0] != values[1]
    assert f"{statistics.mean(values):.4f} ±{statistics.stdev(values):.4f}" in capsys.readouterr().out
    assert all(seed["seq2seq, sampled"]["decoding"]["sample"] for seed in seeds.values())


def test_a_temperature_is_found_for_a_diversity(tmp_path):
    bot, queries = aelfast.load(train_tiny(tmp_path, steps=30)), [query for query, _ in PAIRS] * 4
    for goal in (0.06, 0.15):
        temperature = matching_temperature(bot, queries, goal, 0)
        assert dist_2(bot, queries, temperature=temperature, seed=0) == pytest.approx(goal, rel=0.1)


def test_the_ablation_varies_the_windows(tmp_path):
    assert main(arguments(tmp_path, "windows", "--only", "windows-1", "windows-1-2-3", "--json")) == 0
    runs = sorted((tmp_path / "out/seed-0").glob("windows*"))
    assert [Run.open(run).config.model.windows for run in runs] == [(1,), (1, 2, 3)]


def test_the_relevance_study_scores_both_ways_of_answering_with_and_without_the_ael(tmp_path):
    assert main(arguments(tmp_path, "relevance")) == 0
    found = results(tmp_path)["0"]
    ways = [found[name]["decoding"]["best_of"] for name in ("gan-ael", "gan-ael, beam 5", "no-ael-gradient")]
    assert ways == [32, 0, 32] and "TF-IDF retrieval" in found
    logs = (Run.open(tmp_path / "out/seed-0" / name).log() for name in ("gan-ael", "no-ael-gradient"))
    assert [any("generator_loss" in record for record in log) for log in logs] == [True, False]


def test_kims_systems(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    assert main(arguments(tmp_path, "kim", "--text", tmp_path / "text.txt")) == 0
    runs = [Run.open(tmp_path / "out/seed-0" / name) for name in list(results(tmp_path)["0"])[:6]]
    assert [run.config.text.units for run in runs] == ["word", "syllable", *["mixed"] * 4]
    assert [run.config.mle.optimizer for run in runs] == [*["adam"] * 5, "sgd"]
    assert len({tuple(run.codec().vocabulary.units) for run in runs[2:]}) == 1


@pytest.mark.parametrize(
    ("study", "flags", "message"),
    [
        ("kim", [], "--text FILE"),
        ("xu", ["--text", "any"], "reads --text"),
        ("xu", ["--only", "gan"], "no system 'gan'"),
        ("xu", ["--vectors", "absent.vec"], "absent.vec"),
        ("xu", ["--test", "absent.tsv"], "absent.tsv"),
        ("xu", ["--seeds", "0", "-1"], "seed"),
        ("xu", ["--set", "text.min_length=40"], "no test pair"),
        ("xu", ["--set", "seed=1"], "--seeds"),
    ],
)
def test_mistakes_are_found_before_any_training(tmp_path, capsys, study, flags, message):
    assert main(arguments(tmp_path, study, *flags)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
