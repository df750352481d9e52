"""Times every op and module on a CPU at sizes that nothing was tuned to, to find where we are slowest.

    python -m benchmarks.survey survey.json [SETTING...]    # measure, and print the summary
    python -m benchmarks.survey survey.json --show

A figure is the best time of eager PyTorch, whole or in chunks, over our best time. Compiling a rival for each
of these shapes would take hours.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import aelfast
from benchmarks import stock
from benchmarks.harness import Work, fastest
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
CPU, STEPS, LEAST = torch.device("cpu"), 4, 0.95

Results = dict[str, dict[str, dict[str, list[float]]]]  # By setting, work and shape: the ratio, and our ms.


def races(shape: Shape, dtype: torch.dtype) -> Iterator[tuple[str, Callable[..., Work], list[object]]]:
    """Each work's name, what makes a timed call of an entrant, and the entrants, ours first."""
    hidden, weight, _, bias = inputs = tables(shape, CPU, dtype)
    target, small = word_ids(shape.words, shape.rows), shape.rows <= 300

    def eager(rivals: stock.Rivals) -> list[Callable[..., Tensor]]:
        return [op for name, op in rivals.items() if name in ("eager", "8192-word chunks")]

    def topk(hidden: Tensor, weight: Tensor, bias: Tensor, k: int) -> object:
        return aelfast.linear_topk(hidden, weight, k, bias)

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias)

    embedders = [aelfast.approximate_embedding, *eager(stock.embedders(shape.words))]
    projection = [hidden, weight, bias]
    yield "top 10", lambda op: partial(op, *projection, 10), [topk, *eager(stock.topks(shape.words))]
    yield (
        "sample",
        lambda op: partial(op, *projection),
        [aelfast.linear_sample, *eager(stock.samplers(shape.words))],
    )
    yield "embedding, forward", lambda op: partial(op, *inputs), embedders
    yield "embedding", lambda op: forward_and_backward(op, inputs, [hidden]), embedders
    yield "embedding with table gradients", lambda op: forward_and_backward(op, inputs, inputs), embedders
    losses = [loss, *eager(stock.losses(shape.rows, shape.words))]
    yield "loss", lambda op: forward_and_backward(op, [*projection, target], projection), losses

    fed = torch.randn(STEPS, shape.rows, shape.width, dtype=dtype)
    layers = [kind(shape.width, shape.hidden, dtype=dtype) for kind in (aelfast.nn.GRU, nn.GRU)]
    yield (
        "GRU",
        lambda gru: forward_and_backward(lambda x: gru(x)[0], [fed], [fed, *gru.parameters()]),
        layers,
    )
    if small:
        decoder, state = frozen_decoder(shape, CPU, dtype), hidden.detach().tanh()
        rivals = [partial(stock_rollout, op, decoder) for op in embedders[1:]]
        roll = partial(forward_and_backward, inputs=[fed[0].detach(), state, STEPS], wanted=[state])
        yield "rollout", roll, [decoder, *rivals]
        if dtype == torch.bfloat16:
            yield "packed rollout", roll, [decoder.packed(), *rivals]


def measure(setting: str) -> None:
    """Prints the setting's results as JSON."""
    dtype, threads, _ = SETTINGS[setting]
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    results: dict[str, dict[str, list[float]]] = {}
    # Stock float16 takes minutes on the others.
    for shape in (each for each in SHAPES if dtype != torch.float16 or each.rows * each.words < 1 << 20):
        for name, work, entrants in races(shape, dtype):
            for budget in (0.06, 0.8):  # The first calls pay for new pages, so a loss gets a longer look.
                ours, *theirs = (fastest(work(entrant), CPU, budget) for entrant in entrants)
                if min(theirs) >= LEAST * ours:
                    break
            results.setdefault(name, {})[str(shape)] = [round(min(theirs) / ours, 2), round(ours * 1e3, 3)]
    print(json.dumps(results))


def summary(results: Results) -> Iterator[str]:
    """The median and the range over the shapes at which we take a millisecond or more; then all that lose."""
    yield f"| Work | {' | '.join(results)} |"
    yield "|---" * (len(results) + 1) + "|"
    for work in next(iter(results.values())):
        ratios = [
            [ratio for ratio, ms in each.get(work, {}).values() if ms >= 1] for each in results.values()
        ]
        cells = [
            f"{statistics.median(some):.1f} ({min(some):.2f}–{max(some):.1f})" if some else ""
            for some in ratios
        ]
        yield f"| {work} | {' | '.join(cells)} |"
    yield ""
    for setting, works in results.items():
        for work, shapes in works.items():
            for shape, (ratio, ms) in shapes.items():
                if ratio < LEAST:
                    yield f"- {ratio:.2f} at {ms:.2f} ms: {work}; {shape}; {setting}"


def main(record: Path, settings: list[str], show: bool) -> None:
    results: Results = json.loads(record.read_text()) if record.exists() else {}
    for setting in [] if show else settings or SETTINGS:
        # An instruction set is chosen as torch loads.
        program = f"from benchmarks.survey import measure; measure({setting!r})"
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
