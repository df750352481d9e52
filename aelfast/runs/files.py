"""Files that are whole or absent, whenever the process dies, and that hold data only."""

import os
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from aelfast.errors import UserError

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, or raise OSError and leave it as it was."""
    partial = path.with_name(PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(on_host, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors, on the CPU, and its metadata."""
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            # Copied, because the library maps the file, and a trainer may replace it.
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error})") from None
