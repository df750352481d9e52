"""Started by torchrun: runs the jobs in a folder's jobs.json, and records how each ended in this process."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from aelfast.cli import main
from aelfast.training.cluster import Cluster
from aelfast.training.loop import Loop
from tests.training.support import before_step


def run_jobs(folder, rank):
    statuses, checksums, run = [], [], Loop.run

    def run_and_sum(self):
        outcome = run(self)
        checksums.append([weight.double().sum().item() for weight in self.stage.networks.parameters()])
        return outcome

    sent, mean = [], Cluster.mean_of_rows

    def count_and_mean(self, gradient):
        sent.append((gradient.coalesce()._nnz(), len(gradient)))
        return mean(self, gradient)

    for job in json.loads((folder / "jobs.json").read_text()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Loop, "run", run_and_sum)
            if "training.softmax=sampled" in job["arguments"]:
                patch.setattr(Cluster, "mean_of_rows", count_and_mean)
            if "signal" in job and rank == 1:
                stage, step, number = job["signal"]
                before_step(patch, stage, step, partial(os.kill, os.getpid(), number))
            try:
                statuses.append(main(job["arguments"]))
            except SystemExit as stop:
                statuses.append(stop.code)
    if rank == 0:
        (folder / "sent.json").write_text(json.dumps(sent))
    (folder / f"rank{rank}.json").write_text(json.dumps({"statuses": statuses, "checksums": checksums}))


if __name__ == "__main__":
    run_jobs(Path(sys.argv[1]), int(os.environ["RANK"]))
