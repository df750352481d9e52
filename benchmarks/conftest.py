# ruff: noqa: E402
import string
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice, product
from pathlib import Path
from typing import Any

import pytest
import torch

from aelfast.doctor import conditions

conditions.arrange()  # Before any import can make a tensor.

from aelfast import kernels
from benchmarks import inputs, table
from benchmarks.chart import HEADLINES
from benchmarks.harness import Contest
from benchmarks.inputs import Shape
from benchmarks.turns import Turns

_RECORDS: list[tuple[str, dict[str, Any]]] = []
_TURNS = pytest.StashKey[Turns]()
# Processes that take turns start on the rows that are slowest to set up, so as to wait for those just once.
_SLOWEST = "test_step", "test_attention", "test_beam"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu")
    parser.addoption("--tables", help="a file from benchmarks/real_tables.py")
    parser.addoption("--eole", help="the eole command of another environment")
    parser.addoption(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 if the hardware has it"
    )
    parser.addoption("--no-plain", action="store_true", help="do not time eager float32")
    parser.addoption("--turns", type=Path, help="an empty folder, to share the rows with other processes")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "headline: a row of the README's chart")
    if folder := config.getoption("--turns"):
        config.stash[_TURNS] = Turns(folder)


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.name in HEADLINES:
            item.add_marker("headline")
    if _TURNS in config.stash:
        items.sort(key=_urgency, reverse=True)


def _urgency(item: Any) -> tuple[bool, bool, float]:
    """A run that is cut short loses the rows with the lowest targets."""
    target = item.callspec.params.get("target", 2) if hasattr(item, "callspec") else 2
    return item.name.startswith(_SLOWEST), item.name in HEADLINES, target


@pytest.hookimpl(tryfirst=True)  # Before the fixtures.
def pytest_runtest_setup(item: pytest.Item) -> None:
    if _TURNS in item.config.stash and not item.config.stash[_TURNS].claim(item.nodeid):
        pytest.skip("another process has it")


@pytest.fixture
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def dtype(request: pytest.FixtureRequest, device: torch.device) -> torch.dtype:
    name = request.config.getoption("--dtype")
    return getattr(torch, name) if name else kernels.precision(device)


@pytest.fixture
def without_bfloat16(device: torch.device, dtype: torch.dtype) -> None:
    if not kernels.tolerance(device) or dtype != torch.float32:
        pytest.skip("needs a CPU without bfloat16, or the AVX2 variables of benchmarks/survey.py")


@pytest.fixture
def contest(
    request: pytest.FixtureRequest, benchmark: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[Contest]:
    if device.type == "cpu":
        conditions.grow_heap()
    torch.manual_seed(0)
    torch.compiler.reset()  # Or a compiled rival would fall back to eager after a few shapes.
    turns, with_plain = request.config.stash.get(_TURNS, None), not request.config.getoption("--no-plain")
    yield Contest(benchmark, device, dtype, with_plain, turns.alone if turns else nullcontext)
    if "speedup" in benchmark.extra_info:
        _RECORDS.append((benchmark.name, benchmark.extra_info))


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Zipfian words in sentences of real lengths. Each word of the vocabulary also occurs once more."""
    torch.manual_seed(0)
    size = Shape(1).words
    words = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), size)]
    sizes = inputs.lengths(160_000, 30)
    ids = torch.cat([torch.arange(size), inputs.word_ids(size, int(sizes.sum()) - size)])
    shuffled = map(words.__getitem__, ids[torch.randperm(len(ids))].tolist())
    sentences = [" ".join(islice(shuffled, size)) for size in sizes.tolist()]
    path = tmp_path_factory.mktemp("corpus") / "pairs.tsv"
    path.write_text(
        "".join(f"{query}\t{reply}\n" for query, reply in zip(sentences[::2], sentences[1::2], strict=True))
    )
    return path


def pytest_benchmark_group_stats() -> list[Any]:
    """No table of pytest-benchmark's own times: the races have their own clock."""
    return []


def pytest_benchmark_update_json(output_json: dict[str, Any]) -> None:
    """A record is for publishing: it keeps the races' figures, and leaves out the host's name."""
    output_json["benchmarks"] = [
        {key: entry[key] for key in ("name", "extra_info")} for entry in output_json["benchmarks"]
    ]
    cpu = output_json["machine_info"]["cpu"]
    output_json["machine_info"] = {
        "cpu": {key: cpu.get(key) for key in ("brand_raw", "family", "model", "count")}
    }
    output_json["commit_info"] = {key: output_json["commit_info"].get(key) for key in ("id", "dirty")}


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _RECORDS:
        info = _RECORDS[0][1]
        terminalreporter.section(f"{info['device']}, {table.setting(info)}")
        terminalreporter.write_line("\n".join(table.lines(_RECORDS)))
