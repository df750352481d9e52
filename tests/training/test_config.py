import re
from pathlib import Path

import pytest

import aelfast
from aelfast.cli import train as command
from aelfast.errors import UserError
from aelfast.runs import Config
from aelfast.training.recipe import parse_setting, recipe_names, resolve
from tests.helpers import train_tiny


def with_settings(*assignments, recipe="gan-ael"):
    return resolve(recipe, dict(map(parse_setting, assignments)))


def test_the_help_lists_every_recipe():
    assert len(recipe_names()) == 10
    assert set(command.RECIPES) == set(recipe_names())


def test_the_docs_name_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    named = {word.rpartition(".")[2] for word in re.findall(r"`([\w.]+)`", page)}
    assert {key.rpartition(".")[2] for key in Config().flat()} <= named


def test_the_published_recipe():
    config = resolve("gan-ael-paper", {})
    model, ael = config.model, config.ael
    assert (config.text.max_vocabulary, model.embedding_size, model.hidden_size) == (150_000, 300, 200)
    assert (config.text.min_length, resolve("gan-ael-paper", {"text.language": "zh"}).text.min_length) == (
        5,
        3,
    )
    assert (model.windows, model.filters) == ((1, 2), 128)
    assert (ael.learning_rate, ael.discriminator_rate, ael.discriminator_every) == (2e-5, 1e-4, 5)
    assert (ael.loss, ael.noise_variance, ael.temperature) == ("features", 0.1, 1)
    assert ael.stop_at_end and not any([ael.straight_through, ael.mle_weight, ael.search_weight, ael.guard])


def test_chinese_has_the_tieba_sizes_unless_a_recipe_or_the_user_has_others():
    def sizes(recipe, *assignments):
        config = with_settings("text.language=zh", *assignments, recipe=recipe)
        return config.text.max_vocabulary, config.model.embedding_size

    assert sizes("gan-ael") == (100_000, 100)
    assert sizes("mixed") == (100_000, 50)
    assert sizes("gan-ael", "model.embedding_size=64") == (100_000, 64)


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("mle.learning_rate=1e-4", 1e-4),
        ("mle.learning_rate=.5", 0.5),
        ("mle.epochs = 2", 2.0),
        ("ael.guard=false", False),
        ("ael.loss=features", "features"),
        ('ael.loss="features"', "features"),
        ("name=2017", "2017"),
        ("text.language=pt-BR", "pt"),
        ("model.vectors=a=b.txt", "a=b.txt"),
        ("model.windows=[1, 2, 3]", (1, 2, 3)),
        ("model.windows=1,3", (1, 3)),
        ("model.windows=2", (2,)),
        ('stages=["mle", "ael"]', ("mle", "ael")),
        ("stages=mle,ael", ("mle", "ael")),
    ],
)
def test_values_as_people_type_them(assignment, value):
    found = with_settings(assignment).flat()[assignment.partition("=")[0].strip()]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("mle.learning_rat=1", "did you mean 'mle.learning_rate'"),
        ("model.hiden_size=1", "did you mean 'model.hidden_size'"),
        ("hidden_size=1", "did you mean 'model.hidden_size'"),
        ("ael.hidden_size=1", "did you mean 'model.hidden_size'"),
        ("batch_size=1", "did you mean 'mle.batch_size'"),
        ("mle.batch_size=big", "mle.batch_size must be a whole number, not 'big'"),
        ("mle.batch_size=1.5", "whole number"),
        ("mle.batch_size=true", "whole number"),
        ("mle.batch_size=0", "between 1 and"),
        ("mle.learning_rate=nan", "must be a number"),
        ("mle.learning_rate=-1", "between"),
        ("mle.decay=2", "between 0 and 1"),
        ("ael.guard=no", "true or false"),
        ("ael.loss=feature", "did you mean 'features'"),
        ("model.windows=1,x", "each item of model.windows"),
        ("model.hidden_size=0", "model.hidden_size must be between 1 and"),
        ("model.windows=", "must have between 1 and 100 items"),
        ("decoding.min_length=99", "in [decoding]: min_length (99) is above"),
        ("text.language=french", "en, zh, ko or de"),
        ("seed=-1", "seed must be between"),
        ("stages=mle,mle", "each once"),
        ("stages=mle,aell", "did you mean 'ael'"),
        ("stages=mle,discriminator", "must come before ael or regs"),
        ("stages=mle,tune_mmi", "must come after language_model"),
        ("stages=lm_pretraining,mle", "attention"),
        ("decoding.mmi_weight=0.5", "needs the stage language_model"),
        ("mle.epochs", "KEY=VALUE"),
    ],
)
def test_bad_settings(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        with_settings(assignment)


def test_a_users_recipe_extends_files_and_recipes(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "mmi-anti"\n[mle]\nepochs = 7\nclip = 1\n')
    own = '\ufeffextends = "base.toml"\r\nmle.clip = 2\r\n[when.ko]\r\nmle.clip = 3\r\n'
    (tmp_path / "mine.toml").write_bytes(own.encode())
    config = resolve(str(tmp_path / "mine.toml"), {})
    assert (config.name, config.mle.epochs, config.mle.clip) == ("mine", 7, 2)
    assert config.model.language_model
    assert resolve(str(tmp_path / "mine.toml"), {"text.language": "ko"}).mle.clip == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[mle]\nepoch = 1", "did you mean 'mle.epochs'"),
        ("[when.zh]\nmle.epochs = 'many'", "must be a number"),
        ("[when.french]\nseed = 1", "language's code"),
        ("when = 1", "[when.zh]"),
        ("stages = 'mle'", "must be a list"),
        ("[mle", "mine.toml: "),
        ("extends = 'mine.toml'", "extends itself"),
        ("extends = 'gan_ael'", "did you mean 'gan-ael'"),
        ("extends = 3", "extends must be"),
    ],
)
def test_bad_recipes(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(UserError, match=re.escape(message)):
        resolve(str(tmp_path / "mine.toml"), {})


def test_any_language_is_cut_by_the_general_tokeniser(tmp_path):
    pairs = [("Wie geht's?", "Schön, danke."), ("Tschüss", "Bis später!")]
    settings = {"training.by_heart": True}
    bot = aelfast.load(train_tiny(tmp_path, "seq2seq", "--language", "de", pairs=pairs, settings=settings))
    assert bot.config.text.language == "de"
    assert {"schön", "geht's", "später", "!"} <= set(bot.codec.words_by_id)
