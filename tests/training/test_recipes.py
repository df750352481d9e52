import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import aelfast
from aelfast import kernels
from aelfast.cli import main
from aelfast.runs import Run
from aelfast.training.recipe import recipe_names, resolve
from tests.helpers import PAIRS, SENTENCES, train_arguments, train_tiny, write_pairs
from tests.training.support import changed, records, refusal

LEARNING = {"model.embedding_size": 16, "model.hidden_size": 32, "mle.batch_size": 32}


@pytest.fixture(scope="module")
def mle_run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("mle"), steps=100)


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_trains_a_model_that_beats_chance(tmp_path, recipe, capsys):
    run = train_tiny(tmp_path, recipe, steps=3)
    output, stages = capsys.readouterr(), resolve(recipe, {}).stages
    assert Run.open(run).summary().ended == stages
    assert [line.partition(":")[0] for line in output.out.splitlines()] == list(stages)
    assert output.err.count("precision float32") == 1
    assert all(math.isfinite(record["loss"]) for record in records(run, split="train"))
    bot = aelfast.load(run)
    assert len(bot.reply(["hi", "does Zed like tea?"])) == 2
    assert bot.perplexity(PAIRS) < len(bot.codec)
    kept = {"run.json", "vocabulary.json", "model.safetensors", "log.jsonl", "tensorboard"}
    assert {path.name for path in run.iterdir()} - {".lock"} == kept


@pytest.mark.parametrize("recipe", ["gan-ael", "adver-regs", "mixed-lm"])
def test_mixed_precision_keeps_float32_weights(tmp_path, recipe):
    run = train_tiny(tmp_path, recipe, steps=2, settings={"machine.precision": "bfloat16"})
    assert all(w.dtype == torch.float32 and w.isfinite().all() for w in Run.open(run).weights().values())


def test_the_example_runs_both_papers_stages_on_mixed_units(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "mimic_then_ael.toml"
    (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    run = train_tiny(tmp_path, str(example), "--text", tmp_path / "text.txt", steps=20)
    assert Run.open(run).summary().ended == ("mimic", "mle", "discriminator", "ael")
    assert Run.open(run).codec().syllable_ids
    assert all(aelfast.load(run).reply(["my name is Zed."]))


def test_a_small_corpus_can_be_learned_by_heart(tmp_path):
    settings = LEARNING | {"training.by_heart": True, "text.min_count": 1}
    bot = aelfast.load(train_tiny(tmp_path, steps=250, settings=settings))
    assert bot.reply(["hi", "do you like chess?", "bye"]) == ["hello", "yes, i like chess.", "see you"]


def test_training_stops_when_validation_worsens_and_the_best_weights_are_kept(tmp_path, capsys):
    unlike = [(query, " ".join(reversed(reply.split()))) for query, reply in PAIRS[:20]]
    valid = write_pairs(tmp_path / "valid.tsv", unlike)
    run = train_tiny(tmp_path, "seq2seq", "--valid", valid, steps=500, settings={"mle.validate_every": 10})
    curve = [record["perplexity"] for record in records(run, split="valid")]
    assert curve.index(min(curve)) == len(curve) - 5
    assert "4 validations in a row were no better" in capsys.readouterr().out
    assert aelfast.load(run).perplexity(unlike) == pytest.approx(min(curve), rel=0.02)
    assert curve[-1] > 1.1 * min(curve)


def test_the_seed_decides_the_weights(tmp_path):
    first, again, other = (
        train_tiny(tmp_path, "seq2seq", "--seed", seed, out=out)
        for out, seed in zip("abc", "112", strict=True)
    )
    assert not changed(first, again)
    assert changed(first, other)


def test_embeddings_start_from_word_vectors(tmp_path):
    vector = torch.arange(1.0, 9.0)
    (tmp_path / "vectors.txt").write_text("tea " + " ".join(map(str, vector.tolist())) + "\n")
    settings = {"model.vectors": tmp_path / "vectors.txt", "mle.learning_rate": 1e-6}
    run = Run.open(train_tiny(tmp_path, steps=1, settings=settings))
    row = run.weights()["generator.embedding.weight"][run.codec().words_by_id.index("tea")]
    assert torch.cosine_similarity(row, vector, dim=0) > 0.9999


@pytest.mark.parametrize("recipe", ["mixed-lm", "mixed-two-step"])
def test_missing_text_is_named(tmp_path, recipe, capsys):
    arguments = ["train", recipe, str(write_pairs(tmp_path / "pairs.tsv")), "--out", str(tmp_path / "run")]
    assert "--text" in refusal(arguments, capsys)
    assert not (tmp_path / "run").exists()


def test_text_that_no_stage_would_read_is_refused(tmp_path, capsys):
    assert "reads --text" in refusal(train_arguments(tmp_path, "mixed", "--text", "any.txt"), capsys)


def test_data_that_cannot_be_used_leaves_no_folder(tmp_path, capsys):
    line = refusal(train_arguments(tmp_path, pairs=[(f"hi {n}", "word " * 99) for n in range(7)]), capsys)
    assert "7" in line
    assert not (tmp_path / "run").exists()


def test_the_same_recipe_fine_tunes(tmp_path, mle_run):
    run = train_tiny(tmp_path, "seq2seq", "--from", mle_run, steps=10, settings={"machine.log_every": 1})
    losses = records(run, split="train")
    assert [record["step"] for record in losses] == list(range(1, 11))
    assert losses[0]["loss"] < 0.7 * records(mle_run, split="train")[0]["loss"]
    assert changed(run, mle_run)


@pytest.mark.parametrize("recipe", ["gan-ael", "gan-ael-paper", "adver-regs"])
def test_an_adversarial_stage_trains_only_the_decoders_gru(tmp_path, mle_run, recipe):
    run = train_tiny(tmp_path, recipe, "--from", mle_run, settings={"ael.guard": False, "regs.guard": False})
    assert not records(run, "mle")
    assert Run.open(run).summary().ended == resolve(recipe, {}).stages
    assert changed(run, mle_run) == {
        f"generator.cell.{a}_{b}" for a in ("weight", "bias") for b in ("ih", "hh")
    }


def test_from_brings_the_sizes_and_the_held_out_pairs(tmp_path, mle_run, capsys):
    data = write_pairs(tmp_path / "pairs.tsv")
    arguments = ["train", "gan-ael", data, "--from", mle_run, "--out", tmp_path / "run", "--seed", 9]
    assert main([*map(str, arguments), "--max-steps", "1", "--set", "machine.precision=float32"]) == 0
    best = min(record["perplexity"] for record in records(mle_run, split="valid"))
    assert records(tmp_path / "run", "ael", "valid")[0]["perplexity"] == pytest.approx(best, rel=1e-4)
    assert "flatter" not in capsys.readouterr().err


def test_from_warns_where_the_held_out_pairs_may_have_been_trained_on(tmp_path, mle_run, capsys):
    train_tiny(tmp_path, "seq2seq", "--from", mle_run, steps=1, pairs=PAIRS[:40])
    assert "flatter" in capsys.readouterr().err


def test_from_refuses_another_model(tmp_path, mle_run, capsys):
    wider = train_arguments(tmp_path, "seq2seq", "--from", mle_run, settings={"model.hidden_size": 13})
    assert "model.hidden_size is 13 here, but 12" in refusal(wider, capsys)
    assert "text.units" in refusal(train_arguments(tmp_path, "mixed", "--from", mle_run), capsys)


def test_from_repeats_a_stage_whose_network_is_not_brought_along(tmp_path):
    first = train_tiny(tmp_path, "gan-ael", steps=2, out="first")
    same = train_tiny(tmp_path, "gan-ael", "--from", first, steps=2, out="same")
    wider = train_tiny(tmp_path, "gan-ael", "--from", first, steps=2, settings={"model.windows": [1, 2, 3]})
    assert not records(same, "discriminator")
    assert records(wider, "discriminator")


def test_tuning_sets_the_runs_decoding_to_the_best_point(tmp_path, mle_run):
    settings = {
        "stages": ["mle", "language_model", "tune_mmi"],
        "tune_mmi.weights": [9.0, 0.01, 8.0],
        "tune_mmi.words": [4],
        "tune_mmi.length_bonuses": [0.25],
    }
    run = train_tiny(tmp_path, "mmi-anti", "--from", mle_run, steps=30, settings=settings)
    decoding = Run.open(run).config.decoding
    assert (decoding.mmi_weight, decoding.mmi_words, decoding.length_bonus) == (0.01, 4, 0.25)
    assert not changed(run, mle_run)
    # The tuned values are no change of config, so the same command finds the run finished.
    train_tiny(tmp_path, "mmi-anti", "--from", mle_run, steps=30, settings=settings)


def test_both_logs_hold_what_there_is_to_watch(tmp_path):
    run = train_tiny(tmp_path, "gan-ael")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    watched = {
        ("mle", "train"): ["loss", "perplexity", "tokens_per_second"],
        ("mle", "valid"): ["perplexity"],
        ("discriminator", "train"): ["discriminator_accuracy"],
        ("ael", "train"): ["generator_loss", "discriminator_loss", "discriminator_accuracy"],
        ("ael", "valid"): ["perplexity", "dist_2", "length", "commonest_share", "match"],
    }
    for (stage, split), names in watched.items():
        lines = [r for r in Run.open(run).log() if (r["stage"], r["split"]) == (stage, split)]
        assert lines
        for name in names:
            points = board.Scalars(f"{stage}/{split}/{name}")
            assert [point.step for point in points] == [line["step"] for line in lines]
            assert [point.value for point in points] == pytest.approx([line[name] for line in lines])


@pytest.mark.parametrize(
    ("recipe", "stage"), [("seq2seq", "mle"), ("mixed", "mle"), ("gan-ael-paper", "ael")]
)
def test_200_steps_on_the_fused_back_end_follow_the_reference(tmp_path, monkeypatch, recipe, stage):
    monkeypatch.delenv("AELFAST_BACKEND", raising=False)
    if not kernels.HAS_NATIVE:
        pytest.skip("the CPU kernels are not built")
    settings = LEARNING | {"stages": [stage], "machine.log_every": 1, "mle.learning_rate": 1e-3}
    fused = train_tiny(tmp_path, recipe, steps=200, settings=settings, out="fused")
    monkeypatch.setenv("AELFAST_BACKEND", "reference")
    plain = train_tiny(tmp_path, recipe, steps=200, settings=settings, out="plain")
    ours, theirs = ([record["loss"] for record in records(run, split="train")] for run in (fused, plain))
    assert len(theirs) == 200
    # Equal bits would mean that one back end ran twice.
    assert changed(fused, plain)
    assert ours == pytest.approx(theirs, rel=1e-5)
