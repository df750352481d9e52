"""`aelfast rate`: blind ratings by a person, and their results."""

import argparse
import getpass
from pathlib import Path

from aelfast.cli import decoding, reading, scoring
from aelfast.errors import UserError
from aelfast.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="*", help="one run to score from 0 to 2, or two to compare"
    )
    parser.add_argument(
        "--data", metavar="DATA", nargs="+", help="pairs with the queries (default: type them)"
    )
    parser.add_argument(
        "--limit", type=int, default=200, metavar="N", help="queries from DATA (default: 200)"
    )
    parser.add_argument("--scores", action="store_true", help="score several runs from 0 to 2, shuffled")
    parser.add_argument("--rater", metavar="NAME", help="who is rating (default: your login name)")
    parser.add_argument(
        "--out", type=Path, default="ratings.jsonl", metavar="FILE", help="the answers (default: %(default)s)"
    )
    parser.add_argument(
        "--merge", type=Path, nargs="+", default=[], metavar="FILE",
        help="count the answers in these files too; without RUN, only print their results",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    decoding.add_arguments(parser)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.evaluation import ratings

    if not args.runs and not args.merge:
        raise UserError("give one or two runs to rate, or --merge FILE... for the results of earlier ratings")
    if len(args.runs) > 2 and not args.scores:
        raise UserError(f"a comparison takes two runs, not {len(args.runs)}; --scores rates any number")
    found = ratings.read(args.merge)
    if args.runs:
        _rate(args)
        found = ratings.read([args.out, *args.merge])
    summary = ratings.Summary(found)
    scoring.show(args, summary.as_dict(), summary.tables() or ["No ratings yet."])


def _rate(args: argparse.Namespace) -> None:
    from aelfast.evaluation.protocols import Session
    from aelfast.evaluation.runs import choose, load_named
    from aelfast.text.readers import read_pairs

    bots = load_named(args.runs, args.device, decoding.options(args))
    first, queries = next(iter(bots.values())), None
    if args.data:
        pairs = read_pairs(args.data, reading.options(args), first.config.text.language)
        queries = choose(dict.fromkeys(query for query, _ in pairs), args.limit)
    say(f"Running on {first.describe()}")
    pairwise = len(bots) == 2 and not args.scores
    Session(bots, args.out, args.rater or getpass.getuser(), pairwise=pairwise).rate(queries)
