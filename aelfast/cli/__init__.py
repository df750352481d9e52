"""The `aelfast` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from aelfast.errors import UserError
from aelfast.process import tune_allocator
from aelfast.terminal import printable

COMMANDS = {
    "train": "train a recipe on dialogue pairs, or resume a run",
    "generate": "answer queries, one reply a line",
    "chat": "talk to a trained model",
    "evaluate": "score a run on held-out pairs",
    "score": "score any system's replies against references",
    "data": "report what would be trained on",
    "compare": "print the papers' tables for several runs",
    "reproduce": "train and score every system in one of the papers' experiments",
    "rate": "rate replies blind, in the terminal",
    "doctor": "show the back end each op takes here, and check it",
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="aelfast", description="Train and run recurrent reply generators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            if name in ("train", "reproduce"):
                tune_allocator()  # before torch is imported
            module = import_module(f"aelfast.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left early, as `head` does. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"aelfast: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
