"""From a recipe and the command line to a full config."""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_origin

from aelfast.errors import UserError
from aelfast.runs import Config, schema
from aelfast.text.config import LANGUAGE_DEFAULTS, LANGUAGES

RECIPES = Path(__file__).with_name("recipes")
# A recipe's table [when.X] applies only in the language X, or only to the demo corpus.
CONDITIONS = (*LANGUAGES, "demo")
# Xu et al.'s size for Tieba.
_CHINESE = {"model.embedding_size": 100}
# What the vocabulary and the generator's shapes depend on.
_SHAPES = (
    *(f"text.{name}" for name in ("language", "units", "lowercase", "max_vocabulary", "min_count")),
    *(f"model.{name}" for name in ("architecture", "embedding_size", "hidden_size")),
    *(f"model.{name}" for name in ("syllable_size", "syllable_filters")),
)
DISCRIMINATOR_SHAPES = ("model.windows", "model.filters", "model.head_size")
_INHERITED = (*_SHAPES, *DISCRIMINATOR_SHAPES, "seed", "text.min_length", "text.max_length")

Settings = dict[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def parse_setting(assignment: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML, except that text needs no quotes and a list no brackets."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, not {assignment!r}")
    hint = dict(schema.annotations(Config)).get(key)
    if get_origin(hint) is tuple:
        return key, [_parse_value(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
    value = _parse_value(text)
    return key, text if hint is str and not isinstance(value, str) else value


def _parse_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text)  # TOML has no ".5"
    return text


def resolve(recipe: str, overrides: Settings, *, demo: bool = False, origin: Config | None = None) -> Config:
    """Each of these replaces the one before: defaults, the language's, `origin`'s, the recipe, `overrides`.

    `origin` is the config of the run that training starts from. Its vocabulary and sizes cannot change.
    """
    overrides = schema.check(Config, overrides)
    files = _read(recipe, Path())
    inherited = {key: origin.flat()[key] for key in _INHERITED} if origin else {}
    chosen = inherited | _merge(files, []) | overrides
    language = chosen.get("text.language", "en")
    if language not in LANGUAGES:
        raise UserError(f"text.language must be one of {', '.join(LANGUAGES)}, not {language!r}")
    defaults = {f"text.{key}": value for key, value in LANGUAGE_DEFAULTS[language].items()}
    defaults |= _CHINESE if language == "zh" else {}
    settings = defaults | inherited | _merge(files, [language, "demo"] if demo else [language]) | overrides
    if origin:
        for key in _SHAPES:
            # A recipe's sizes give way to the run's, but its kind of model does not.
            asked = key in overrides or key in ("text.language", "text.units", "model.architecture")
            if asked and settings[key] != inherited[key]:
                raise UserError(
                    f"{key} is {settings[key]!r} here, but {inherited[key]!r} in the run given by --from"
                )
            settings[key] = inherited[key]
        if settings.get("model.vectors"):
            raise UserError("model.vectors and --from would both set the embeddings; leave one out")
    return _with_networks(schema.build(Config, settings))


def _merge(files: Sequence[dict[str, Settings]], conditions: Sequence[str]) -> Settings:
    merged: Settings = {}
    for tables in files:
        for name in ("", *conditions):
            merged |= tables.get(name, {})
    return merged


def _read(recipe: str, folder: Path, seen: tuple[Path, ...] = ()) -> list[dict[str, Settings]]:
    """The recipes that `recipe` extends, and then itself. Each maps a condition, or "", to settings."""
    path = RECIPES / f"{recipe}.toml" if recipe in recipe_names() else folder / recipe
    if path.suffix != ".toml":
        names = recipe_names()
        raise UserError(
            f"unknown recipe {recipe!r}; did you mean {schema.nearest(recipe, names)!r}? "
            f"Give a .toml file, or one of {', '.join(names)}"
        )
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        base, when = table.pop("extends", ""), table.pop("when", {})
        if not isinstance(base, str):
            raise UserError("extends must be a recipe's name or a file's")
        if not isinstance(when, dict) or not all(
            name in CONDITIONS and isinstance(values, dict) for name, values in when.items()
        ):
            raise UserError(f"the only conditional tables are {', '.join(f'[when.{c}]' for c in CONDITIONS)}")
        parts = {"": {"name": path.stem} | table, **when}
        own = {name: schema.check(Config, schema.flatten(values)) for name, values in parts.items()}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    return [*(_read(base, path.parent, (*seen, path.resolve())) if base else []), own]


def _with_networks(config: Config) -> Config:
    """`config` with just the networks that its stages train, once it is clear that the stages fit."""
    stages = config.stages

    def precedes(stage: str, *others: str) -> bool:
        return any(stage in stages[:index] for index, name in enumerate(stages) if name in others)

    if "discriminator" in stages and not precedes("discriminator", "ael", "regs"):
        raise UserError("the stage discriminator must come before ael or regs, whose replies it learns on")
    if "tune_mmi" in stages and not precedes("language_model", "tune_mmi"):
        raise UserError("the stage tune_mmi must come after language_model")
    if config.decoding.mmi_weight and "language_model" not in stages:
        raise UserError("decoding.mmi_weight needs the stage language_model, as in the recipe mmi-anti")
    if config.model.architecture != "attention" and (
        "lm_pretraining" in stages or config.mle.lm_weight or config.text.units == "mixed"
    ):
        raise UserError('mixed units, lm_pretraining and mle.lm_weight need model.architecture = "attention"')
    model = replace(
        config.model,
        discriminator="ael" in stages or "regs" in stages,
        language_model="language_model" in stages,
        baseline="regs" in stages,
    )
    return replace(config, model=model)
