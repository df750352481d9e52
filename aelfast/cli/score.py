"""`aelfast score`: score any system's replies against references."""

import argparse

from aelfast.cli import reading, scoring
from aelfast.text.config import language_code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hypotheses", metavar="HYPOTHESES", help="one reply a line; - for standard input")
    parser.add_argument("references", metavar="REFERENCES", help="one reference a line")
    parser.add_argument(
        "--queries", metavar="FILE", help="one query a line, for Echo and similarity to the query"
    )
    parser.add_argument("--train", metavar="DATA", nargs="+", help="the training pairs, for Novelty")
    parser.add_argument(
        "--language", type=language_code, metavar="CODE", default="en", help="(default: %(default)s)"
    )
    scoring.add_arguments(parser, limit=False)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.evaluation.files import common_words, read_aligned
    from aelfast.evaluation.scores import score
    from aelfast.text.readers import read_pairs

    names = [args.references, args.hypotheses, *([args.queries] if args.queries else [])]
    references, replies, *queries = read_aligned(names, args.encoding, args.language)
    training = args.train and read_pairs(args.train, reading.options(args), args.language)
    scores = score(
        replies,
        references,
        queries=queries[0] if queries else None,
        language=args.language,
        vectors=args.vectors,
        encoder=args.encoder,
        common_words=common_words(training, args.language) if training else None,
    )
    scoring.show(args, scores.as_dict(), [scores.table()])
