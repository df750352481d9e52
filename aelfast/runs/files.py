"""Files that are whole or absent, whenever the process dies, that hold data only, and that show damage."""

import json
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_128

from aelfast.errors import UserError

PARTIAL = ".partial"
_CHECKSUM = "xxh3_128"
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    """Replace `path` by the joined `parts`, or raise OSError and leave it as it was."""
    partial = path.with_name(PARTIAL)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None, *, unless: str = ""
) -> str:
    """Write a safetensors file with a checksum, and give that. Nothing is written if it equals `unless`.

    The tensors go from their own memory to the file. The library's `save` copies them twice, and its
    `save_file` leaves a temporary file of unknown name after a kill.
    """
    # The widest come first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    on_host = {name: tensors[name].detach().cpu().contiguous() for name in names}
    checksum = _checksum(on_host, metadata or {})
    if checksum == unless:
        return checksum
    header: dict[str, object] = {"__metadata__": (metadata or {}) | {_CHECKSUM: checksum}}
    end = 0
    for name, tensor in on_host.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(path, len(text).to_bytes(8, "little"), text, *map(_memory, on_host.values()))
    return checksum


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors, on the CPU, and its metadata. A file with a checksum must match it."""
    try:
        with safe_open(path, framework="pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            # Copied, because the library maps the file, and a trainer may replace it.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error})") from None
    if (stored := metadata.pop(_CHECKSUM, None)) is not None and stored != _checksum(tensors, metadata):
        raise UserError(f"{path} is damaged (its content does not match its checksum)")
    return tensors, metadata


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    digest = xxh3_128(json.dumps([layout, metadata], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(_memory(tensors[name]))
    return digest.hexdigest()


def _memory(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, not copied."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
