"""`aelfast compare`: print the papers' tables for several runs, and write them as a page with plots."""

import argparse
from pathlib import Path

from aelfast.cli import decoding, reading, scoring
from aelfast.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run folders")
    parser.add_argument("--data", metavar="DATA", nargs="+", required=True, help="held-out pairs")
    parser.add_argument(
        "--out",
        type=Path,
        default="comparison.html",
        metavar="FILE",
        help="the report (default: %(default)s)",
    )
    parser.add_argument(
        "--ratings",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="add the results of `aelfast rate`",
    )
    scoring.add_arguments(parser)
    decoding.add_arguments(parser)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.evaluation import ratings
    from aelfast.evaluation.comparison import Comparison
    from aelfast.evaluation.report import check_destination, write_report
    from aelfast.evaluation.runs import choose, load_named
    from aelfast.text.readers import read_pairs

    check_destination(args.out)
    rated = ratings.Summary(ratings.read(args.ratings))
    bots = load_named(args.runs, args.device, decoding.options(args))
    first = next(iter(bots.values()))
    pairs = choose(read_pairs(args.data, reading.options(args), first.config.text.language), args.limit)
    say(f"Running on {first.describe()}")
    comparison = Comparison(bots, pairs, args.vectors)
    tables = comparison.tables() + rated.tables()
    try:
        write_report(args.out, comparison, tables)
    finally:
        scoring.show(args, comparison.as_dict(), [comparison.heading(), *tables])
    say(f"Wrote {args.out}")
