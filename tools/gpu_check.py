"""Build, test and benchmark on a machine with a GPU and no network, and write one JSON record.

Parts run in separate calls add to the same record.
"""

import argparse
import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

from benchmarks import table

ROOT = Path(__file__).resolve().parents[1]
KIT, WORK = ROOT / ".gpu-kit", ROOT / "build" / "gpu-check"
DEVICE = "cuda"
CALL_SECONDS = 490  # The build included. Stopping a command can take 30 more.
FIRST_CALL = "core", "speed", "headline"
CORE_SECONDS = 180
UNTIMED = "core", "tests", "sanitizer", "train"  # Those that are named in a row run at once.
BENCHMARK_PROCESSES = 12  # Each may hold several GB on the card.
BRIEF_STEPS = 200
QUERIES = "how are you?\nwhat is your favorite movie?\ndo you like music?\n"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PIP = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade", "--target"]
CORE_TESTS = [
    *(f"tests/gpu/test_{name}.py" for name in ("health", "card", "sweeps", "recurrences")),
    "-k",
    "right_kernels or full_size and bfloat16 and not flat or papers_widths or too_large or side_stream "
    "or callers_graph or same_bits or compiled_modules",
]
SMALL_TESTS = [
    "tests/gpu/test_recurrences.py",
    "tests/gpu/test_sweeps.py",
    "-k",
    "test_recurrences or papers_widths and sharp or tiny or too_large or large_k",
]

Result = dict[str, Any]  # Always with "passed".
Part = Callable[[float], Result]  # Takes its deadline.
T = TypeVar("T")


def describe_machine() -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch finds no CUDA device")
    card = torch.cuda.get_device_properties(0)
    versions = {name: version(name) for name in ("torch", "triton")}
    return {
        "gpu": card.name,
        "processors": card.multi_processor_count,
        "python": sys.version.split()[0],
        **versions,
    }


def fingerprint(*patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern) if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]


def run(name: str, command: list[Any], deadline: float, stdin: str = "", **environment: str) -> Result:
    """At the deadline the command is interrupted, so that pytest writes what it has, and then killed."""
    log, start, late = WORK / f"{name}.log", time.monotonic(), False
    path = os.pathsep.join(filter(None, [str(WORK / "kit"), os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env={**os.environ, "PYTHONPATH": path, **environment}, text=True,
            stdin=subprocess.PIPE, stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        try:
            process.communicate(stdin, timeout=max(deadline - start, 0))
        except subprocess.TimeoutExpired:
            late = True
        finally:
            stop(process)
    return {
        "passed": process.returncode == 0 and not late,
        "timed_out": late,
        "seconds": round(time.monotonic() - start, 1),
        "output": log.read_text(errors="replace")[-6000:],
    }


def stop(process: subprocess.Popen[str]) -> None:
    for number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)


def at_once(jobs: dict[str, Callable[[], T]]) -> dict[str, T]:
    with ThreadPoolExecutor(len(jobs)) as pool:
        return dict(zip(jobs, pool.map(lambda job: job(), jobs.values()), strict=True))


def together(results: dict[str, Result]) -> Result:
    return {"passed": all(result["passed"] for result in results.values()), "steps": results}


def outcomes(report: Path) -> tuple[int, dict[str, str]]:
    """How many tests ran, and what each that failed said."""
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    ran = [case for case in cases if case.find("skipped") is None]
    return len(ran), {
        f"{case.get('classname')}.{case.get('name')}": (fault.text or "")[-1500:]
        for case in ran
        for fault in (*case.iter("failure"), *case.iter("error"))
    }


def run_tests(
    name: str, arguments: list[str], deadline: float, under: tuple[str, ...] = (), **environment: str
) -> Result:
    cases = WORK / f"{name}.xml"
    cases.unlink(missing_ok=True)
    result = run(
        name, [*under, *PYTEST, "-m", "gpu", f"--junitxml={cases}", *arguments], deadline, **environment
    )
    count, failures = outcomes(cases)
    return result | {"passed": result["passed"] and bool(count), "tests": count, "failures": failures}


def build(deadline: float) -> Result:
    """With plain pip, into a folder of our own. The modules are copied to where the tests import them."""
    command = [*PIP, WORK / "package", "--no-build-isolation", "."]
    steps = {"package": run("build", command, deadline, AELFAST_STRICT_BUILD="1")}
    for module in (WORK / "package" / "aelfast").glob("*.so"):
        (ROOT / "aelfast" / module.name).unlink(missing_ok=True)  # A running process may have it mapped.
        shutil.copy(module, ROOT / "aelfast")
    if wheels := sorted((KIT / "wheels").glob("*.whl")):
        steps["kit"] = run("kit", [*PIP, WORK / "kit", *wheels], deadline)
    steps["import"] = run("import", [sys.executable, "-c", "import aelfast._cuda"], deadline)
    return together(steps)


def tests(name: str, selection: list[str], deadline: float) -> Result:
    # Most of the time goes on Triton's compiler. The full-size tests take several GB each.
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
    return run_tests(
        name, [*selection, "--continue-on-collection-errors", *workers], deadline, OMP_NUM_THREADS="2"
    )


def core(deadline: float) -> Result:
    """It leaves time for the timings."""
    return tests("core", CORE_TESTS, min(deadline, time.monotonic() + CORE_SECONDS))


def report(name: str, arguments: list[str], deadline: float) -> Result:
    """A Python module whose output is the result."""
    return run(name, [sys.executable, "-m", *arguments], deadline) | {"shown": True}


def sanitizer(deadline: float) -> Result:
    """Without torch's caching allocator, so that each tensor has bounds of its own."""
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        return {"passed": False, "output": "compute-sanitizer is not on PATH"}

    def check(kind: str) -> Result:
        # Triton places its own barriers, so only its addresses are checked.
        kernels = [
            "aelfast",
            *(["_sweep", "_rows", "merge_", "pick_", "prepare_bias"] if kind == "memcheck" else []),
        ]
        under = [tool, "--tool", kind, "--error-exitcode", "1", "--report-api-errors", "no"]
        under += [word for kernel in kernels for word in ("--kernel-name", f"kns={kernel}")]
        selection = SMALL_TESTS if kind == "memcheck" else SMALL_TESTS[:1]
        return run_tests(kind, selection, deadline, tuple(under), PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    return together(at_once({kind: partial(check, kind) for kind in ("memcheck", "racecheck", "synccheck")}))


def train(deadline: float) -> Result:
    """`gan-ael` in full and Kim et al.'s model briefly, on the kit's corpus; replies on both devices."""
    aelfast, corpus = [sys.executable, "-m", "aelfast"], next((KIT / "corpus").glob("*.gz"), "demo")

    def one(recipe: str, *options: Any) -> Result:
        folder = WORK / "runs" / recipe
        shutil.rmtree(folder, ignore_errors=True)
        steps = {
            recipe: run(recipe, [*aelfast, "train", recipe, corpus, "--out", folder, *options], deadline)
        }
        generate = [*aelfast, "generate", folder, "--device"]
        return steps | at_once(
            {
                f"{recipe} on {device}": partial(
                    run, f"{recipe}-{device}", [*generate, device], deadline, QUERIES, OMP_NUM_THREADS="2"
                )
                for device in (DEVICE, "cpu")
            }
        )

    text, lines = WORK / "sentences.txt", QUERIES.splitlines(keepends=True)
    if isinstance(corpus, Path):
        with gzip.open(corpus, "rt", encoding="utf-8") as pairs:
            lines = [line.split("\t")[-1] for line in islice(pairs, 20_000)]
    text.write_text("".join(lines), encoding="utf-8")
    brief = "--max-steps", str(BRIEF_STEPS), "--text", text
    found = at_once(
        {
            "doctor": lambda: {"doctor": run("doctor", [*aelfast, "doctor"], deadline, OMP_NUM_THREADS="2")},
            "xu": partial(one, "gan-ael"),
            "kim": partial(one, "mixed-two-step", *brief),
        }
    )
    return together(
        {name: step | {"shown": True} for steps in found.values() for name, step in steps.items()}
    )


def benchmark(name: str, selection: list[Any], deadline: float) -> Result:
    """At the deadline it keeps the rows that are done, and passes if there are any and none failed."""
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    def share(index: int) -> Result:
        written, cases = folder / f"{index}.json", folder / f"{index}.xml"
        options = [
            "--device",
            DEVICE,
            f"--turns={folder}",
            f"--benchmark-json={written}",
            f"--junitxml={cases}",
        ]
        result = run(
            f"{name}-{index}", [*PYTEST, *selection, *options], deadline,
            OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="1",
        )  # fmt: skip
        record = json.loads(written.read_text() or "null") if written.exists() else None
        return result | {"record": record, "failures": outcomes(cases)[1]}

    count = min(BENCHMARK_PROCESSES, os.cpu_count() or 1)
    shares = at_once({str(index): partial(share, index) for index in range(count)}).values()
    records = [each["record"] for each in shares if each["record"]]
    rows = sorted((row for record in records for row in record["benchmarks"]), key=lambda row: row["name"])
    crashed = [each["output"] for each in shares if not (each["passed"] or each["timed_out"])]
    failures = {case: said for each in shares for case, said in each["failures"].items()}
    return {
        "passed": bool(rows) and not failures and not crashed,
        "timed_out": any(each["timed_out"] for each in shares),
        "seconds": max(each["seconds"] for each in shares),
        "failures": failures,
        "output": "\n".join([*crashed, *table.lines((row["name"], row["extra_info"]) for row in rows)]),
        "pytest_benchmark": records[0] | {"benchmarks": rows} if records else None,
        "shown": True,
    }


def parts() -> dict[str, Part]:
    files = {
        path.stem.replace("test_", "bench-"): path for path in sorted((ROOT / "benchmarks").glob("test_*.py"))
    }
    return {
        "core": core,
        "speed": partial(report, "speed", ["aelfast", "doctor", "--speed"]),
        "headline": partial(benchmark, "headline", ["benchmarks", "-m", "headline", "--no-plain"]),
        "bench": partial(benchmark, "bench", ["benchmarks", "--no-plain"]),
        "tests": partial(tests, "tests", ["tests"]),
        "sanitizer": sanitizer,
        "train": train,
        "tilings": partial(report, "tilings", ["tools.gpu_tilings"]),
        **{name: partial(benchmark, name, [path]) for name, path in files.items()},
    }


def show(name: str, result: Result) -> None:
    late = ", at the deadline" if result.get("timed_out") else ""
    print(f"{name}: {'passed' if result['passed'] else 'FAILED'}{late}", flush=True)
    for step in result.get("steps", {name: result}).values():
        if not step["passed"] or step.get("shown"):
            print(step["output"], flush=True)


def main() -> None:
    known, start, writing = parts(), time.monotonic(), threading.Lock()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(known)}; default: {' '.join(FIRST_CALL)}"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or WORK,
        help="a folder for gpu-check.json; default: $OUT",
    )
    parser.add_argument(
        "--seconds", type=float, default=CALL_SECONDS, help="when to stop; default: %(default)s"
    )
    args = parser.parse_args()
    deadline = start + args.seconds
    if unknown := [name for name in args.parts if name not in known]:
        parser.error(f"no such part: {unknown[0]}")
    machine = describe_machine()
    # A shell's background jobs ignore SIGINT, and the commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for folder in (WORK, args.out):
        folder.mkdir(parents=True, exist_ok=True)
    kept = WORK / "gpu-check.json"
    record = json.loads(kept.read_text()) if kept.exists() else {}
    if record.get("machine") != machine:
        record = {"machine": machine, "parts": {}}

    def perform(name: str, part: Part, sources: str) -> bool:
        result = part(deadline) | {"sources": sources}
        with writing:
            record["parts"][name] = result
            for path in (kept, args.out / kept.name):
                path.write_text(json.dumps(record, indent=1))
            show(name, result)
        return bool(result["passed"])

    native = fingerprint("csrc/**/*", "setup.py", ".gpu-kit/wheels/*")
    last = record["parts"].get("build", {})
    current = last.get("passed") and last["sources"] == native and any((ROOT / "aelfast").glob("_cuda*.so"))
    if not current and not perform("build", build, native):
        sys.exit(1)
    sources = fingerprint("csrc/**/*", "aelfast/**/*.py")
    passed = []
    for untimed, group in groupby(args.parts or FIRST_CALL, UNTIMED.__contains__):
        for names in [list(group)] if untimed else ([name] for name in group):
            if time.monotonic() < deadline:
                passed += at_once(
                    {name: partial(perform, name, known[name], sources) for name in names}
                ).values()
            else:
                print(f"{' '.join(names)}: FAILED to start in time; give it a call of its own")
                passed.append(False)
    print(f"The record is {args.out / kept.name}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
