"""The decoding flags that several commands share. A flag that is left out keeps the run's own setting."""

import argparse
from typing import Any

_FLAGS = {
    "beam": (int, "search with a beam of N; 1 is greedy"),
    "best_of": (int, "draw N samples, and let the run's matcher pick one"),
    "guidance": (float, "how far the matcher steers those samples; less is more fluent and less relevant"),
    "n_best": (int, "pick each reply at random from the N best"),
    "temperature": (float, "sample, with the logits divided by X"),
    "top_k": (int, "sample among the N likeliest words"),
    "top_p": (float, "sample among the fewest likeliest words that hold X of the probability"),
    "noise_variance": (float, "add normal noise to the output layer's input; Xu et al. use 0.1"),
    "seed": (int, "the seed of samples, noise and random picks"),
    "min_length": (int, "the fewest units in a reply"),
    "max_length": (int, "the most units in a reply"),
    "length_penalty": (float, "divide a reply's score by its length to the power X"),
    "length_bonus": (float, "add X to a reply's score for each unit"),
    "no_repeat_ngram": (int, "never repeat a run of N units"),
    "mmi_weight": (float, "MMI's weight on the language model; 0 turns it off"),
    "mmi_words": (int, "how many of a reply's first words MMI scores"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding", "The defaults are the run's own.")
    group.add_argument("--sample", action="store_true", default=None, help="sample instead of searching")
    group.add_argument("--weighted", action="store_true", default=None, help="favour the better of --n-best")
    for name, (kind, summary) in _FLAGS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=summary)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, as keywords for `aelfast.load` or `Bot.reply`."""
    names = ("sample", "weighted", *_FLAGS)
    return {name: value for name in names if (value := getattr(args, name)) is not None}
