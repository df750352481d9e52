"""The options of every command that reads dialogue files."""

import argparse

from aelfast.text.readers.options import FORMATS, ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument("--encoding", default="utf-8", help="such as cp949, gbk or utf-16 (default: utf-8)")
    group.add_argument(
        "--format",
        choices=FORMATS,
        help="only where a file does not show it. conversations: one a line, with tabs between turns; "
        "turns: one a line, empty lines between conversations; parallel: source and target files in turn",
    )
    group.add_argument(
        "--query-column", metavar="NAME", help="the queries' column: a name, or a number from 1"
    )
    group.add_argument("--response-column", metavar="NAME", help="the responses' column, likewise")
    group.add_argument(
        "--no-check", action="store_true", help="take pairs that do not look like dialogue, such as digits"
    )


def options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(args.encoding, args.format, args.query_column, args.response_column, not args.no_check)
