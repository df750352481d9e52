"""`aelfast train`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from aelfast.cli import reading
from aelfast.terminal import printable

if TYPE_CHECKING:
    from aelfast.training.trainer import Job

RECIPES = (
    *("seq2seq", "mmi-anti", "adver-regs", "gan-ael", "gan-ael-paper"),
    *("word-only", "syllable-only", "mixed", "mixed-lm", "mixed-two-step"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help=f"{', '.join(RECIPES)}, or a .toml file")
    add("data", metavar="DATA", nargs="+", help="files of dialogue, or demo")
    add("--out", metavar="RUN", type=Path, required=True, help="the run folder; the same command resumes it")
    add(
        "--from", metavar="RUN", dest="origin", type=Path, help="start from this run's weights and vocabulary"
    )
    add("--seed", metavar="N", type=int, help="default: 0")
    add("--overwrite", action="store_true", help="replace the run in --out")
    add_training_arguments(parser)
    reading.add_arguments(parser)


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `reproduce` has too."""
    add = parser.add_argument
    add("--valid", metavar="FILE", nargs="+", action="extend", default=[], help="default: a held-out split")
    add("--text", metavar="FILE", nargs="+", action="extend", default=[], help="non-dialogue sentences")
    add("--language", metavar="CODE", help="such as zh, ko or de (default: en)")
    add("--max-steps", metavar="N", type=_positive, help="end each stage after N steps")
    add("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="such as mle.epochs=5")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def job(args: argparse.Namespace, recipe: str, seed: int | None = None) -> "Job":
    from aelfast.training.recipe import parse_setting
    from aelfast.training.trainer import Job

    flags = {"text.language": args.language, "training.max_steps": args.max_steps, "seed": seed}
    settings = dict(map(parse_setting, args.set)) | {k: v for k, v in flags.items() if v is not None}
    return Job(
        recipe, args.data, args.out, args.valid, args.text, settings=settings, options=reading.options(args)
    )


def run(args: argparse.Namespace) -> None:
    from aelfast.training.trainer import train

    if finished := train(
        replace(job(args, args.recipe, args.seed), origin=args.origin, overwrite=args.overwrite)
    ):
        for outcome in finished.summary().outcomes:
            print(printable(outcome))
