"""`aelfast chat`: talk to a trained model."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from aelfast.cli import decoding
from aelfast.prompt import ask
from aelfast.terminal import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--encoding", default="utf-8", help="of queries from a pipe (default: %(default)s)")
    decoding.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.bot import load
    from aelfast.text.readers import read_lines

    bot = load(args.run, args.device, **decoding.options(args))
    # The same words should not always get the same answer, nor a good answer give way to a far worse one.
    chosen = args.n_best is not None or bot.decoding.n_best > 1
    pick = {} if chosen else {"n_best": bot.decoding.beam, "weighted": True}
    say(f"Running on {bot.describe()}. Each turn is answered on its own; Ctrl-D ends.")
    for query in _typed() if sys.stdin.isatty() else read_lines(None, args.encoding):
        print(printable(bot.reply([query], **pick)[0]), flush=True)


def _typed() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield ask("> ")
    say("")
