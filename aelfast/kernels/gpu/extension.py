"""Calls into `aelfast._cuda`, which knows addresses and sizes by name, and nothing of torch."""

from importlib import import_module

import torch
from torch import Tensor

module = import_module("aelfast._cuda")

_ELEMENTS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def queue(device: torch.device) -> dict[str, int]:
    return {"device": device.index, "stream": torch.cuda.current_stream(device).cuda_stream}


def call(function: str, like: Tensor, **arguments: Tensor | int | None) -> None:
    """Queue `function` on the current stream of `like`'s device, in `like`'s dtype.

    Temporaries may be freed once this returns: torch reuses their memory on that stream only.
    """
    values = {
        name: value.data_ptr() if isinstance(value, Tensor) else int(value or 0)
        for name, value in arguments.items()
    }
    with torch.cuda.device_of(like):
        getattr(module, function)({**values, **queue(like.device), "dtype": _ELEMENTS[like.dtype]})


def packing_space(like: Tensor, sections: int, rows: int, columns: int) -> Tensor:
    """Room for `sections` matrices of rows x columns in the tensor cores' order."""
    return like.new_empty(module.packed_bytes(sections, rows, columns, like.itemsize), dtype=torch.uint8)
