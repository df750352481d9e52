"""`aelfast doctor`."""

import argparse
import platform

from aelfast.errors import UserError
from aelfast.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    import torch

    from aelfast import kernels
    from aelfast.doctor import checks, install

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
    if failures:
        raise UserError(f"{failures} of the checks failed; AELFAST_BACKEND=reference turns the kernels off")
