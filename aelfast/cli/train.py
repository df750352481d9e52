"""`aelfast train`."""

import argparse
from pathlib import Path

from aelfast.cli import reading
from aelfast.terminal import printable
from aelfast.text.config import LANGUAGES

RECIPES = (
    *("seq2seq", "mmi-anti", "adver-regs", "gan-ael", "gan-ael-paper"),
    *("word-only", "syllable-only", "mixed", "mixed-lm", "mixed-two-step"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help=f"{', '.join(RECIPES)}, or a .toml file")
    add("data", metavar="DATA", nargs="+", help="files of dialogue, or demo")
    add("--out", metavar="RUN", type=Path, required=True, help="the run folder; the same command resumes it")
    add("--valid", metavar="FILE", nargs="+", action="extend", default=[], help="default: a held-out split")
    add("--text", metavar="FILE", nargs="+", action="extend", default=[], help="non-dialogue sentences")
    add("--language", choices=LANGUAGES, help="default: en")
    add(
        "--from", metavar="RUN", dest="origin", type=Path, help="start from this run's weights and vocabulary"
    )
    add("--max-steps", metavar="N", type=_positive, help="end each stage after N steps")
    add("--seed", metavar="N", type=int, help="default: 0")
    add("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="such as mle.epochs=5")
    add("--overwrite", action="store_true", help="replace the run in --out")
    reading.add_arguments(parser)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from aelfast.training.recipe import parse_setting
    from aelfast.training.trainer import Job, train

    flags = {"text.language": args.language, "training.max_steps": args.max_steps, "seed": args.seed}
    settings = dict(map(parse_setting, args.set)) | {k: v for k, v in flags.items() if v is not None}
    job = Job(
        args.recipe,
        args.data,
        args.out,
        valid=args.valid,
        text=args.text,
        origin=args.origin,
        settings=settings,
        options=reading.options(args),
        overwrite=args.overwrite,
    )
    if finished := train(job):
        for outcome in finished.summary().outcomes:
            print(printable(outcome))
