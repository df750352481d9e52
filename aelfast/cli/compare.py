"""`aelfast compare`: print the papers' tables for several runs, and write them as a page with plots."""

import argparse
from pathlib import Path

from aelfast.cli import decoding, reading, scoring
from aelfast.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run folders")
    parser.add_argument("--data", metavar="DATA", nargs="+", required=True, help="held-out pairs")
    parser.add_argument(
        "--train", metavar="DATA", nargs="+", help="the training pairs, for a row of TF-IDF retrieval"
    )
    parser.add_argument(
        "--replies",
        metavar="FILE",
        nargs="+",
        default=[],
        help="other systems' replies: a line for each pair of --data",
    )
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
    from aelfast.evaluation.files import read_systems
    from aelfast.evaluation.report import check_destination, write_report
    from aelfast.evaluation.retrieval import retrieve
    from aelfast.evaluation.runs import BASELINES, RETRIEVAL, choose, load_named
    from aelfast.text.readers import read_pairs

    check_destination(args.out)
    rated = ratings.Summary(ratings.read(args.ratings))
    bots = load_named(args.runs, args.device, decoding.options(args))
    first = next(iter(bots.values()))
    options, language = reading.options(args), first.config.text.language
    pairs = list(read_pairs(args.data, options, language))
    files = read_systems(args.replies, args.encoding, len(pairs), [*bots, *BASELINES, RETRIEVAL])
    pairs = choose(pairs, args.limit)
    others = {name: choose(replies, args.limit) for name, replies in files.items()}
    if args.train:
        training = read_pairs(args.train, options, language)
        others[RETRIEVAL] = retrieve([query for query, _ in pairs], training, language)
    say(f"Running on {first.describe()}")
    comparison = Comparison(bots, pairs, args.vectors, args.encoder, others)
    tables = comparison.tables() + rated.tables()
    try:
        write_report(args.out, comparison, tables)
    finally:
        scoring.show(args, comparison.as_dict(), [comparison.heading(), *tables])
    say(f"Wrote {args.out}")
