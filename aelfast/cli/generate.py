"""`aelfast generate`: queries in, one reply a line out."""

import argparse
from pathlib import Path

from aelfast.cli import decoding
from aelfast.terminal import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("file", metavar="FILE", nargs="?", help="one query a line (default: standard input)")
    parser.add_argument("--encoding", default="utf-8", help="the queries' encoding (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="queries decoded together")
    parser.add_argument("--scores", action="store_true", help="put each reply's score and a tab before it")
    decoding.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.bot import load
    from aelfast.text.readers import read_line_blocks

    bot = load(args.run, args.device, **decoding.options(args))
    # A block is what had arrived, so a pipe or a terminal is answered before more is asked of it.
    blocks = read_line_blocks(None if args.file in (None, "-") else Path(args.file), args.encoding)
    replies = (reply for queries in blocks for reply in bot.scored(queries, batch_size=args.batch_size))
    for index, reply in enumerate(replies):
        if index == 0:
            say(f"Running on {bot.describe()}")
        print(f"{reply.score:.4f}\t" * args.scores + printable(reply.text), flush=True)
