"""`aelfast reproduce`: train every system in one of the papers' tables, and score them."""

import argparse
import json
from pathlib import Path

from aelfast.cli import reading, scoring, train
from aelfast.experiments.studies import STUDIES
from aelfast.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", choices=STUDIES, help="; ".join(f"{name}: {each.title}" for name, each in STUDIES.items()))
    add("data", metavar="DATA", nargs="+", help="files of dialogue to train on")
    add("--test", metavar="FILE", nargs="+", action="extend", required=True, help="held-out pairs to score")
    add(
        "--out",
        metavar="FOLDER",
        type=Path,
        required=True,
        help="for runs and reports; the same command resumes",
    )
    add(
        "--seeds", metavar="N", type=int, nargs="+", default=[0], help="train and score with each; default: 0"
    )
    add(
        "--only",
        metavar="SYSTEM",
        nargs="+",
        default=[],
        help="just these, and the system that they start from",
    )
    train.add_training_arguments(parser)
    scoring.add_arguments(parser)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from aelfast.experiments.reproduction import Reproduction
    from aelfast.runs.files import write_atomically

    work = Reproduction(
        STUDIES[args.study].only(args.only),
        train.job(args, ""),
        args.test,
        args.vectors,
        args.encoder,
        args.limit,
    )
    if (results := work.run(args.seeds)) is None:
        return
    parts = [results.heading(), *results.tables(), results.replies()]
    scoring.show(args, results.as_dict(), parts)
    write_atomically(args.out / "results.json", json.dumps(results.as_dict(), indent=1).encode() + b"\n")
    write_atomically(args.out / "results.txt", "\n\n".join(map(str, parts)).encode() + b"\n")
    say(f"Wrote results.txt and results.json in {args.out}, and a report with plots beside each seed's runs")
