"""From a recipe and the command line to a full config."""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aelfast import schema
from aelfast.errors import UserError
from aelfast.runs import FORMAT_VERSION, Config
from aelfast.runs.config import MachineConfig
from aelfast.runs.migration import earlier_release
from aelfast.text.config import LANGUAGE_DEFAULTS, Language

RECIPES = Path(__file__).with_name("recipes")
# What differs from the fields' defaults in Chinese. The sizes are Xu et al.'s for Tieba.
_DEFAULTS = {"when": {"zh": {"text": LANGUAGE_DEFAULTS["zh"], "model.embedding_size": 100}}}
# What the vocabulary and the generator's shapes depend on.
_SHAPES = (
    *(f"text.{name}" for name in ("language", "units", "lowercase")),
    *(f"model.{name}" for name in ("architecture", "embedding_size", "hidden_size")),
    *(f"model.{name}" for name in ("syllable_size", "syllable_filters")),
)
DISCRIMINATOR_SHAPES = ("model.windows", "model.filters", "model.head_size")
# These choose the words that are added to the vocabulary of the run given by --from.
_WORD_LIMITS = ("text.max_vocabulary", "text.min_count")
_INHERITED = (
    *_SHAPES,
    *_WORD_LIMITS,
    *DISCRIMINATOR_SHAPES,
    "model.matcher_size",
    "seed",
    "text.min_length",
    "text.max_length",
)

Settings = dict[str, Any]
# A recipe's settings by the condition under which they apply: "" for always, a language, or "demo".
Layer = dict[str, Settings]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def parse_setting(assignment: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML, except that text needs no quotes and a list no brackets."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, not {assignment!r}")
    kind = schema.plain_type(dict(schema.annotations(Config)).get(key))
    if kind is tuple:
        return key, [_parse_value(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
    value = _parse_value(text)
    return key, text if kind is str and not isinstance(value, str) else value


def _parse_value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text)  # TOML has no ".5"
    return text


def resolve(
    recipe: str,
    overrides: Settings,
    *,
    demo: bool = False,
    origin: Config | None = None,
    version: int = FORMAT_VERSION,
) -> Config:
    """Each of these replaces the one before: defaults, the language's, `origin`'s, the recipe, `overrides`.

    `origin` is the config of the run that training starts from. Its kind of unit and sizes cannot change.
    The defaults and the built-in recipes are those of the format `version`.
    """
    settings = _settings(recipe, overrides, demo, origin, version)
    if "matcher" not in settings.get("stages", ()) or settings.get("decoding.mmi_weight"):
        # A recipe that extends gan-ael without its matcher, or with MMI, decodes by its beam.
        settings["decoding.best_of"] = overrides.get("decoding.best_of", 0)
    return _with_networks(schema.build(Config, settings))


def resolve_machine(recipe: str, overrides: Settings, *, demo: bool, origin: Config | None) -> MachineConfig:
    """The one section that a resumed run takes from today's defaults and command."""
    settings = _settings(recipe, overrides, demo, origin, FORMAT_VERSION)
    return schema.build(Config, {k: v for k, v in settings.items() if k.startswith("machine.")}).machine


def _settings(recipe: str, overrides: Settings, demo: bool, origin: Config | None, version: int) -> Settings:
    overrides = schema.check(Config, overrides)
    defaults, earlier = (_DEFAULTS, {}) if version == FORMAT_VERSION else earlier_release(version)
    files = _read(recipe, Path(), earlier)
    inherited = {key: value for key, value in origin.flat().items() if key in _INHERITED} if origin else {}
    language = (inherited | _merge(files, []) | overrides).get("text.language", "en")
    layers = [_layer(defaults), {"": inherited}, *files, {"": overrides}]
    settings = _merge(layers, [language, "demo"] if demo else [language])
    if origin:
        for key in _SHAPES:
            # A recipe's sizes give way to the run's, but its kind of model does not.
            asked = key in overrides or key in ("text.language", "text.units", "model.architecture")
            if asked and settings[key] != inherited[key]:
                raise UserError(
                    f"{key} is {settings[key]!r} here, but {inherited[key]!r} in the run given by --from"
                )
            settings[key] = inherited[key]
        settings |= {key: overrides.get(key, inherited[key]) for key in _WORD_LIMITS}
        if settings.get("model.vectors"):
            raise UserError("model.vectors and --from would both set the embeddings; leave one out")
    return settings


def _merge(layers: Sequence[Layer], conditions: Sequence[str]) -> Settings:
    merged: Settings = {}
    for layer in layers:
        for name in ("", *conditions):
            merged |= layer.get(name, {})
    return merged


def _layer(table: Settings) -> Layer:
    when = table.get("when", {})
    if not isinstance(when, dict) or not all(isinstance(values, dict) for values in when.values()):
        raise UserError("a conditional table is [when.demo], or a language's, such as [when.zh]")
    parts = {"": {key: value for key, value in table.items() if key not in ("extends", "when")}}
    for name, values in when.items():
        parts[name if name == "demo" else schema.convert(name, Language, "X in [when.X]")] = values
    return {name: schema.check(Config, schema.flatten(values)) for name, values in parts.items()}


def _read(
    recipe: str, folder: Path, earlier: dict[str, Settings], seen: tuple[Path, ...] = ()
) -> list[Layer]:
    """The recipes that `recipe` extends, and then itself. Those in `earlier` replace today's."""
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
        table = earlier.get(recipe) or tomllib.loads(path.read_text(encoding="utf-8-sig"))
        base = schema.convert(table.get("extends", ""), str, "extends")
        own = _layer({"name": path.stem} | table)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    return [*(_read(base, path.parent, earlier, (*seen, path.resolve())) if base else []), own]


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
    if config.decoding.best_of and "matcher" not in stages:
        raise UserError("decoding.best_of needs the stage matcher, as in the recipe gan-ael")
    if config.model.architecture != "attention" and (
        "lm_pretraining" in stages or config.mle.lm_weight or config.text.units == "mixed"
    ):
        raise UserError('mixed units, lm_pretraining and mle.lm_weight need model.architecture = "attention"')
    model = replace(
        config.model,
        discriminator="ael" in stages or "regs" in stages,
        language_model="language_model" in stages,
        baseline="regs" in stages,
        matcher="matcher" in stages,
    )
    return replace(config, model=model)
