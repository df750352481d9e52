"""`aelfast evaluate`: score a run on held-out pairs."""

import argparse

from aelfast.cli import decoding, reading, scoring
from aelfast.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("data", metavar="DATA", nargs="+", help="pairs that the run was not trained on")
    scoring.add_arguments(parser)
    decoding.add_arguments(parser)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.bot import load
    from aelfast.evaluation.runs import choose, evaluate
    from aelfast.text.readers import read_pairs

    bot = load(args.run, args.device, **decoding.options(args))
    pairs = choose(read_pairs(args.data, reading.options(args), bot.config.text.language), args.limit)
    say(f"Running on {bot.describe()}")
    scores = evaluate(bot, pairs, args.vectors, args.encoder)
    scoring.show(args, scores.as_dict(), [scores.table()])
