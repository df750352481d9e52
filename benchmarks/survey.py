"""Times every op and module on a CPU at sizes that nothing was tuned to, to find where we are slowest.

    python -m benchmarks.survey survey.json [SETTING...]    # measure, and print the summary
    python -m benchmarks.survey survey.json --show

The rival is eager PyTorch, whole or in chunks. Compiling one for each of these shapes would take hours.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import aelfast
from aelfast import kernels
from aelfast.doctor import conditions
from aelfast.doctor.timing import Work, race
from benchmarks import stock
from benchmarks.harness import figures
from benchmarks.inputs import Shape, forward_and_backward, tables, word_ids
from benchmarks.test_rollout import frozen_decoder, stock_rollout

SHAPES = [
    Shape(1, 2000, 50, 50),
    Shape(8, 2000, 200, 300),
    Shape(1, 30_011, 200, 300),
    Shape(2, 260_000, 128, 64),
    Shape(5, 20_011, 1024, 1024),
    Shape(16, 100_003, 256, 256),
    Shape(23, 50_021, 131, 77),
    Shape(64, 5003, 64, 100),
    Shape(100, 260_000, 50, 50),
    Shape(300, 10_007, 1023, 512),
    Shape(777, 20_011, 384, 256),
    Shape(4096, 2000, 200, 300),
    Shape(16_384, 3001, 100, 100),
]
# Both sides are held to AVX2.
_AVX2 = {
    "AELFAST_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SETTINGS = {
    "bfloat16": (torch.bfloat16, 2, {}),
    "bfloat16, 1 thread": (torch.bfloat16, 1, {}),
    "float32": (torch.float32, 2, {}),
    "float16": (torch.float16, 2, {}),
    "float32, AVX2": (torch.float32, 2, _AVX2),
}
CPU, STEPS, LEAST, SECONDS_A_RACE = torch.device("cpu"), 4, 0.95, 0.4

Records = dict[str, dict[str, dict[str, Any]]]  # By work and shape.
Results = dict[str, Records]  # By setting.


def races(
    shape: Shape, dtype: torch.dtype
) -> Iterator[tuple[str, Callable[..., Work], object, Mapping[str, object]]]:
    """Each work's name, what makes a timed call of an entrant, our entrant and its rivals."""
    hidden, weight, _, bias = inputs = tables(shape, CPU, dtype)
    target, small = word_ids(shape.words, shape.rows), shape.rows <= 300

    def eager(rivals: stock.Rivals) -> stock.Rivals:
        return {name: op for name, op in rivals.items() if name in ("eager", "8192-word chunks")}

    def topk(hidden: Tensor, weight: Tensor, bias: Tensor, k: int) -> object:
        return aelfast.linear_topk(hidden, weight, k, bias)

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias)

    embed, embedders = aelfast.approximate_embedding, eager(stock.embedders(shape.words))
    projection = [hidden, weight, bias]
    yield "top 10", lambda op: partial(op, *projection, 10), topk, eager(stock.topks(shape.words))
    yield (
        "sample",
        lambda op: partial(op, *projection),
        aelfast.linear_sample,
        eager(stock.samplers(shape.words)),
    )
    yield "embedding, forward", lambda op: partial(op, *inputs), embed, embedders
    yield "embedding", lambda op: forward_and_backward(op, inputs, [hidden]), embed, embedders
    yield (
        "embedding with table gradients",
        lambda op: forward_and_backward(op, inputs, inputs),
        embed,
        embedders,
    )
    losses = eager(stock.losses(shape.rows, shape.words))
    yield "loss", lambda op: forward_and_backward(op, [*projection, target], projection), loss, losses

    fed = torch.randn(STEPS, shape.rows, shape.width, dtype=dtype)
    ours, theirs = (kind(shape.width, shape.hidden, dtype=dtype) for kind in (aelfast.nn.GRU, nn.GRU))
    yield (
        "GRU",
        lambda gru: forward_and_backward(lambda x: gru(x)[0], [fed], [fed, *gru.parameters()]),
        ours,
        {"torch.nn.GRU": theirs},
    )
    if small:
        decoder, state = frozen_decoder(shape, CPU, dtype), hidden.detach().tanh()
        rivals = {name: partial(stock_rollout, op, decoder) for name, op in embedders.items()}
        roll = partial(forward_and_backward, inputs=[fed[0].detach(), state, STEPS], wanted=[state])
        yield "rollout", roll, decoder, rivals
    tolerance = kernels.tolerance(CPU)
    if small and kernels.takes_pack(weight, tolerance):
        packed = decoder.packed(tolerance=tolerance)
        yield "packed rollout", roll, packed, rivals
        frozen = decoder.projection.weight, decoder.projection.bias
        rivals = {
            name: partial(op, weight=frozen[0], bias=frozen[1])
            for name, op in eager(stock.topks(shape.words)).items()
        }
        yield "packed top 10", lambda op: partial(op, hidden=state.detach(), k=10), packed.tables.topk, rivals


def measure(shapes: list[Shape], dtype: torch.dtype) -> Records:
    """Each race is run once, whoever wins it."""
    records: Records = {}
    for shape in shapes:
        for name, work, ours, rivals in races(shape, dtype):
            result = race(
                work(ours), {key: work(rival) for key, rival in rivals.items()}, CPU, SECONDS_A_RACE
            )
            records.setdefault(name, {})[str(shape)] = figures(result, LEAST, CPU, dtype)
    return records


def report(setting: str) -> None:
    """Prints the setting's records as JSON."""
    dtype, threads, _ = SETTINGS[setting]
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    conditions.grow_heap()
    # Stock float16 takes minutes on the others.
    shapes = [each for each in SHAPES if dtype != torch.float16 or each.rows * each.words < 1 << 20]
    print(json.dumps(measure(shapes, dtype)))


def summary(results: Results) -> Iterator[str]:
    """The median and the range over the shapes at which we take a millisecond or more; then all that lose."""
    yield f"| Work | {' | '.join(results)} |"
    yield "|---" * (len(results) + 1) + "|"
    for work in next(iter(results.values())):
        ratios = [
            [info["speedup"] for info in each.get(work, {}).values() if info["ms"] >= 1]
            for each in results.values()
        ]
        cells = [
            f"{statistics.median(some):.1f} ({min(some):.2f}–{max(some):.2f})" if some else ""
            for some in ratios
        ]
        yield f"| {work} | {' | '.join(cells)} |"
    yield ""
    for setting, works in results.items():
        for work, shapes in works.items():
            for shape, info in shapes.items():
                if info["speedup"] < info["target"]:
                    yield f"- {info['speedup']:.2f} at {info['ms']:.2f} ms: {work}; {shape}; {setting}"


def main(record: Path, settings: list[str], show: bool) -> None:
    conditions.arrange()  # The settings' processes inherit it.
    results: Results = json.loads(record.read_text()) if record.exists() else {}
    for setting in [] if show else settings or SETTINGS:
        # An instruction set is chosen as torch loads.
        program = f"from benchmarks.survey import report; report({setting!r})"
        environment = os.environ | SETTINGS[setting][2]
        results[setting] = json.loads(
            subprocess.check_output([sys.executable, "-c", program], env=environment)
        )
        record.write_text(json.dumps(results) + "\n")
    print("\n".join(summary(results)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("record", type=Path)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"of {list(SETTINGS)}")
    parser.add_argument("--show", action="store_true")
    main(**vars(parser.parse_args()))
