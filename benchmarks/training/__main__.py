"""Times the whole `aelfast train seq2seq` command against the full softmax and an adaptive softmax.

Each seed takes about 20 minutes of one core, and the adaptive softmax and our shorter runs 8 more.
"""

import argparse
import json
import platform
import subprocess
import tempfile
from pathlib import Path

import torch

from aelfast import kernels
from benchmarks.training import corpora, report
from benchmarks.training.race import RELEASED, ROOT, build_released, race


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("record", type=Path, help="the JSON file to write")
    parser.add_argument("--sentences", type=Path, help="one sentence a line, with 150,000 words or more")
    parser.add_argument("--dialogue", type=Path, help="the prefix of .train.tsv, .valid.tsv and .test.tsv")
    parser.add_argument("--released", type=Path, help=f"a built checkout of {RELEASED}; default: make one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    if not (args.sentences or args.dialogue):
        parser.error("give --sentences, --dialogue or both")
    torch.set_num_threads(1)
    released = (args.released or build_released(ROOT / "build" / "released")).resolve()
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    dtype = str(kernels.precision("cpu")).removeprefix("torch.")
    setting = (
        f"{dtype}, {kernels.describe('cpu')}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory() as folder:
        cases = [corpora.halves(args.sentences, Path(folder))] if args.sentences else []
        cases += [corpora.dialogue(args.dialogue.resolve())] if args.dialogue else []
        results = {case.name: race(case, released, Path(folder), args.seeds) for case in cases}
    record = {"commit": commit, "released": RELEASED, "setting": setting, "corpora": results}
    args.record.write_text(json.dumps(record, indent=1) + "\n")
    print("\n".join(report.lines(record)))


if __name__ == "__main__":
    main()
