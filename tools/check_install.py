"""Install the committed package in every way that a user might, and train with each install.

Each install goes into a new virtual environment, which borrows its libraries from an existing one so that
torch is not fetched again. It takes minutes, and needs Linux, GCC and pip's index for the build's own tools.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "nvcc")
IMPORT_TIME = """import time, torch
start = time.process_time()
from aelfast import approximate_embedding
print(time.process_time() - start)"""
# Between them, these use every library that has a floor.
FLOOR_TESTS = [
    "tests/text/test_readers.py",
    "tests/text/test_cache.py",
    "tests/text/test_units.py",
    "tests/evaluation/test_metrics.py",
    "tests/evaluation/test_rate.py",
    "tests/training/test_runs.py",
    "tests/training/test_faults.py::test_two_trainers_cannot_write_one_folder",
    "tests/training/test_faults.py::test_a_process_waits_for_as_long_as_another_tokenises",
    "tests/training/test_recipes.py::test_both_logs_hold_what_there_is_to_watch",
]


def run(*command: object, cwd: Path | None = None, **environment: str) -> str:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "CUDA_HOME", "CUDA_PATH")
    }
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}check_install: {' '.join(words)} failed")
    return done.stdout


def require(condition: object, otherwise: str) -> None:
    if not condition:
        sys.exit(f"check_install: {otherwise}")


def mirror(folders: Iterable[str], into: Path, without: tuple[str, ...]) -> Path:
    """Link the folders' entries, but for those whose names start with one of `without`."""
    into.mkdir(exist_ok=True)
    for entry in (entry for folder in map(Path, folders) if folder.is_dir() for entry in folder.iterdir()):
        if not entry.name.startswith(without) and not os.path.lexists(into / entry.name):
            (into / entry.name).symlink_to(entry)
    return into


def floor_pins() -> list[str]:
    """Each dependency at its lowest version, but for torch, triton and the extra that needs transformers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        lines for name, lines in project["optional-dependencies"].items() if name not in ("dev", "encoder")
    ]
    pins = []
    for requirement in (Requirement(line) for lines in (project["dependencies"], *extras) for line in lines):
        floors = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        require(floors, f"{requirement.name} has no floor")
        if requirement.name not in ("torch", "triton"):
            pins.append(f"{requirement.name}=={floors[0]}")
    return pins


class Machine:
    """An empty environment beside the libraries of `python`, and a PATH, less some of each."""

    def __init__(
        self,
        folder: Path,
        python: str = sys.executable,
        libraries: tuple[str, ...] = (),
        tools: tuple[str, ...] = (),
    ) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        run(python, "-m", "venv", "--clear", "--without-pip", folder)
        paths = json.loads(run(python, "-I", "-c", "import json, sys; print(json.dumps(sys.path))"))
        sites = [path for path in paths if path.endswith("-packages")]
        borrowed = mirror(sites, folder / "borrowed", ("aelfast", "__editable__", *libraries))
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
        self.tools = mirror(os.get_exec_path(), folder / "tools", tools)

    def run(self, *command: object, **environment: str) -> str:
        return run(
            *command,
            cwd=self.folder,
            PATH=str(self.tools),
            AELFAST_CACHE=str(self.folder / "cache"),
            **environment,
        )

    def script(self, name: str, body: str) -> str:
        (self.tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.tools / name).chmod(0o755)
        return name

    def check(self, source: object, *findings: str, **environment: str) -> None:
        """Install, train, and look for `findings` in what the doctor says."""
        self.run(self.python, "-m", "pip", "install", "--no-deps", source, **environment)
        aelfast = self.python.with_name("aelfast")
        self.run(aelfast, "train", "gan-ael", "demo", "--max-steps", 3, "--out", "run")
        report = self.run(aelfast, "doctor")
        print(f"== {self.folder.name}\n{report.partition('Relative errors')[0]}", flush=True)
        for finding in findings:
            require(finding in " ".join(report.split()), f"the doctor did not say {finding!r}")


class Checks:
    def __init__(self, work: Path, others: list[str]) -> None:
        self.work, self.others, self.checkout = work, others, work / "checkout"
        if not self.checkout.exists():
            run("git", "clone", ROOT, self.checkout)

    def built(self, kind: str, pattern: str) -> Path:
        if not any(self.work.glob(pattern)):
            run(sys.executable, "-m", "build", kind, "--outdir", self.work, self.checkout)
        return next(self.work.glob(pattern))

    @cached_property
    def native(self) -> list[str]:
        return ["cpu: native", "OpenMP team", *(["CUDA kernels present"] if shutil.which("nvcc") else [])]

    def wheel(self) -> None:
        """One wheel, with everything that this machine can build, under each torch."""
        for number, python in enumerate([sys.executable, *self.others]):
            Machine(self.work / f"wheel-{number}", python).check(self.built("--wheel", "*.whl"), *self.native)

    def start(self) -> None:
        """The median CPU time of five starts."""
        machine = Machine(self.work / "start")
        machine.run(machine.python, "-m", "pip", "install", "--no-deps", self.built("--wheel", "*.whl"))

        def help_time() -> float:
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            machine.run(machine.python.with_name("aelfast"), "--help")
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

        importing = statistics.median(float(machine.run(machine.python, "-c", IMPORT_TIME)) for _ in range(5))
        helping = statistics.median(help_time() for _ in range(5))
        print(f"== start\nan op's import: {importing * 1e3:.0f} ms; aelfast --help: {helping * 1e3:.0f} ms")
        require(importing < 0.1 and helping < 0.5, "the limits are 100 ms and 500 ms")

    def floors(self) -> None:
        """This working tree, as it is built, on the lowest versions that pyproject.toml allows."""
        pins, libraries, folder = floor_pins(), self.work / "floors", self.work / "floors-runs"
        for stale in (libraries, folder):
            shutil.rmtree(stale, ignore_errors=True)
        folder.mkdir()
        environment = {"PYTHONPATH": f"{libraries}:{ROOT}", "AELFAST_CACHE": str(folder / "cache")}

        def python(*words: object, cwd: Path = folder) -> str:
            return run(sys.executable, "-m", *words, cwd=cwd, **environment)

        python("pip", "install", "--no-deps", "--no-compile", "--target", libraries, *pins)
        (folder / "queries.txt").write_text("How are you?\n")
        python("aelfast", "train", "gan-ael", "demo", "--max-steps", 3, "--out", "run")
        require(python("aelfast", "generate", "run", "queries.txt").strip(), "generate gave no reply")
        python("aelfast", "evaluate", "run", "demo", "--limit", 50)
        python("aelfast", "compare", "run", "--data", "demo", "--limit", 50, "--out", "report.html")
        tests = python("pytest", "-q", "-p", "no:benchmark", *FLOOR_TESTS, cwd=ROOT)
        print(f"== floors\n{' '.join(pins)}\n{tests.splitlines()[-1]}")

    def sdist(self) -> None:
        """Without nvcc."""
        machine = Machine(self.work / "sdist", tools=("nvcc",))
        machine.check(self.built("--sdist", "*.tar.gz"), "cpu: native", "no nvcc", PIP_NO_CACHE_DIR="1")

    def git(self) -> None:
        """With an nvcc that fails, and a compiler that has no OpenMP."""
        machine = Machine(self.work / "git", tools=("nvcc",))
        machine.script("nvcc", 'test "$1" = --version && echo "release 13.0"')
        compiler = machine.script("no-openmp", 'case "$*" in *-fopenmp*) exit 1;; esac; exec g++ "$@"')
        findings = "cpu: native", "the compiler failed", "without OpenMP"
        machine.check(f"git+{self.checkout.as_uri()}", *findings, CXX=compiler)

    def bare(self) -> None:
        """With no compiler and no triton."""
        machine = Machine(self.work / "bare", libraries=("triton",), tools=COMPILERS)
        findings = "cpu: plain PyTorch", "no C++ compiler", "pip install triton"
        machine.check(self.built("--sdist", "*.tar.gz"), *findings, CXX="", PIP_NO_CACHE_DIR="1")

    def clang(self) -> None:
        machine = Machine(self.work / "clang", tools=("nvcc",))
        compiler = max(machine.tools.glob("clang++*"), default=None)
        require(compiler, "clang++ is not on PATH")
        machine.check(
            self.built("--sdist", "*.tar.gz"), "cpu: native", CXX=str(compiler), PIP_NO_CACHE_DIR="1"
        )


def main() -> None:
    names = ["wheel", "start", "floors", "sdist", "git", "bare", "clang"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--under", metavar="PYTHON", nargs="+", default=[],
        help="this version of Python in environments with other builds of torch, to run the wheel under",
    )  # fmt: skip
    parser.add_argument(
        "--keep", metavar="FOLDER", type=Path, help="work here, and reuse its clone and builds"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks((args.keep or Path(folder)).resolve(), args.under)
        for name in args.only:
            getattr(checks, name)()
    print(f"Passed: {', '.join(args.only)}")


if __name__ == "__main__":
    main()
