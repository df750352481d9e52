"""`aelfast doctor`."""

import argparse
import platform
from typing import TYPE_CHECKING

from aelfast.errors import UserError
from aelfast.terminal import printable

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--speed",
        action="store_true",
        help="also time the headline shapes against stock PyTorch, on the GPU if there is one",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from aelfast import kernels
    from aelfast.doctor import checks, conditions, install
    from aelfast.kernels.gpu import health

    if args.speed:
        conditions.arrange()
    try:
        back_ends = {device: kernels.describe(device) for device in checks.devices()}
        parts = list(install.parts())
    except ValueError as error:  # A bad AELFAST_BACKEND or AELFAST_ISA.
        raise UserError(str(error)) from None

    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}\n")
    for part in parts:
        print(printable(f"{part.name:16}{part.state}"))
        if part.remedy:
            print(f"{'':16}-> {part.remedy}")
    if any(install.REINSTALL in part.remedy for part in parts):
        print("SOURCE is the checkout, sdist or git URL that you installed from.")

    failures, width = 0, max(map(len, checks.CASES))
    for device, back_end in back_ends.items():
        print(f"\n{device}: {back_end}. Relative errors of results and gradients, against float64:")
        for check in checks.check(device):
            dtype = str(check.dtype).removeprefix("torch.")
            verdict = "ok" if check.passed else f"FAILED {printable(check.raised)}".rstrip()
            print(
                f"  {check.name:{width}}  {dtype:8}  {check.back_end:16}  {check.error:7.1e}  {verdict}",
                flush=True,
            )
            failures += not check.passed
    for (name, index), fault in health.FAULTS.items():
        if fault:
            print(printable(f"\ncuda:{index} goes without the {name}: {fault}"))
            failures += 1
    if args.speed and not failures:
        failures += _speed([*back_ends][-1])
    if failures:
        raise UserError(f"{failures} of the checks failed; AELFAST_BACKEND=reference turns the kernels off")


def _speed(device: "torch.device") -> int:
    """Print the table, and count its rows that err by over twice as much as stock PyTorch."""
    from aelfast import kernels
    from aelfast.doctor import conditions, speed

    if device.type == "cpu":
        conditions.grow_heap(speed.HEAP_BYTES)
    dtype, failures = str(kernels.precision(device)).removeprefix("torch."), 0
    print(
        f"\n{device}, {dtype}, forward and backward, against stock eager PyTorch. Errors are against float64."
    )
    for shape in speed.CASES:
        sizes = f"V={shape.words:,}, H={shape.hidden}"
        print(f"{sizes:30}{'rows':>6}{'error':>10}{'stock':>9}{'ms':>10}{'stock':>10}{'times stock':>13}")
        for row in speed.measure(shape, device):
            race = row.race
            print(
                f"  {row.case.name:28}{row.case.rows:6}{row.error:10.1e}{row.stock_error:9.1e}"
                f"{race.ours * 1e3:10.3f}{race.theirs * 1e3:10.3f}{race.speedup:13.2f}"
                + ("" if row.accurate else "  FAILED"),
                flush=True,
            )
            failures += not row.accurate
    return failures
