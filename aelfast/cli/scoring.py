"""What the commands that score have in common."""

import argparse
import json
from collections.abc import Iterable
from typing import Any


def add_arguments(parser: argparse.ArgumentParser, *, limit: bool = True) -> None:
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="a sentence encoder on the Hugging Face hub or in a folder, for Relevance: "
        "sentence-transformers/all-MiniLM-L6-v2, say",
    )
    parser.add_argument(
        "--vectors", metavar="FILE", help="word2vec or GloVe vectors, for Average, Greedy, Extrema and Match"
    )
    if limit:
        parser.add_argument(
            "--limit", type=int, metavar="N", help="use N pairs, the same random ones each time"
        )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def show(args: argparse.Namespace, data: dict[str, Any], parts: Iterable[object]) -> None:
    """Print `data` if --json was given, and otherwise the same result's tables."""
    print(json.dumps(data, indent=2, allow_nan=False) if args.json else "\n\n".join(map(str, parts)))
