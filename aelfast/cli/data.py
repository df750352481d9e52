"""`aelfast data`: what would be trained on."""

import argparse
import json
import sys
from dataclasses import fields

from aelfast.cli import reading
from aelfast.terminal import printable
from aelfast.text.config import LANGUAGE_DEFAULTS, UNITS, TextConfig, language_code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="dialogue files, or demo")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--print", action="store_true", help="write every pair read as JSON Lines instead")
    output.add_argument("--json", action="store_true", help="write the report as JSON")
    parser.add_argument("--valid", nargs="+", metavar="FILE", help="validation pairs (default: held out)")
    parser.add_argument("--text", nargs="+", metavar="FILE", help="non-dialogue text, a sentence a line")
    parser.add_argument("--language", type=language_code, default="en", metavar="CODE", help="default: en")
    parser.add_argument("--units", choices=UNITS, help="default: word")
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="picks the held-out pairs (default: 0)"
    )
    for name in ("min_length", "max_length", "max_vocabulary", "min_count"):
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, metavar="N", help=f"as text.{name} in training"
        )
    reading.add_arguments(parser)


def _json_line(value: object) -> str:
    """JSON that keeps Korean and Chinese legible, yet holds nothing that could drive a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    return text if printable(text) == text else json.dumps(value)


def run(args: argparse.Namespace) -> None:
    from aelfast.text.readers import read_pairs
    from aelfast.text.survey import Survey

    options = reading.options(args)
    if args.print:
        for query, response in read_pairs(args.data, options, args.language):
            sys.stdout.write(_json_line({"query": query, "response": response}) + "\n")
        return
    given = {field.name: getattr(args, field.name, None) for field in fields(TextConfig)}
    settings = LANGUAGE_DEFAULTS.get(args.language, {}) | {
        name: value for name, value in given.items() if value is not None
    }
    report = Survey(args.data, args.valid, args.text, TextConfig(**settings), options, args.seed).report
    print(_json_line(report.as_dict()) if args.json else "\n".join(map(printable, report.lines())))
