"""How a sweep is launched: its tile sizes, its number of blocks, and the layout of what it streams."""

import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aelfast.kernels.gpu.matrices import padded, part_width, streamed_width
from aelfast.kernels.interface import FEW_ROWS

PACK_BYTES = 2048  # The shared memory that a packed sweep may need beyond a plain one.
# If two threads compiled one kernel, Triton would drop the first copy and unload it from under its graphs.
_LOADING = threading.Lock()


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # The most that one block may have.

    @property
    def hopper(self) -> bool:
        return self.capability >= (9, 0)


@cache
def card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card((found.major, found.minor), found.multi_processor_count, shared_bytes)


class Tiling(NamedTuple):
    """A block keeps `held` rows (or words, for a table's gradient) and streams the others in tiles."""

    held: int
    tile: int
    warps: int
    stages: int
    resident: bool = True  # The form of its blocks: see `matrices`.

    @property
    def options(self) -> dict[str, int]:
        # STAGES is the outer loop's. Remote sums are read after they are written, so it must not run ahead.
        outer = self.stages if self.resident else 1
        return {
            "RESIDENT": self.resident,
            "STAGES": outer,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Load(NamedTuple):
    """What a block carries."""

    dtype: torch.dtype
    held: tuple[int, ...]  # The widths of the matrices that it keeps.
    streamed: tuple[tuple[int, torch.dtype], ...]  # The widths and stored dtypes of those that it streams.
    summed: int  # The width of its running sums.


# In order of preference. Triton keeps `stages` - 2 tiles in flight while it multiplies.
_RESIDENT_TILINGS = [
    Tiling(128, 64, 8, 3),
    Tiling(128, 32, 8, 4),
    Tiling(128, 32, 8, 3),
    Tiling(64, 64, 4, 4),
    Tiling(64, 32, 4, 4),
    Tiling(64, 32, 4, 3),
    Tiling(64, 16, 4, 4),
    Tiling(64, 16, 4, 3),
]


def shared_bytes(tiling: Tiling, load: Load, hopper: bool) -> int:
    """An upper bound on what Triton allocates, which it only checks at a launch."""
    if not tiling.resident:
        return (tiling.held + tiling.tile) * 128 * (tiling.stages + 2)
    held = tiling.held * sum(2 * padded(width) for width in load.held)
    # A buffer that Hopper's tensor cores are reading cannot be refilled yet; one to be rounded is copied.
    buffers = tiling.stages if hopper else tiling.stages - 1
    streamed = sum(
        padded(width) * (2 * buffers if dtype == load.dtype else dtype.itemsize * (tiling.stages - 1) + 2)
        for width, dtype in load.streamed
    )
    vectors = 16 * (tiling.stages - 1)
    factors = 0 if hopper else 2 * tiling.held  # Between the two products, when their warps lie differently.
    results = 4 * tiling.held * part_width(load.summed, 0)  # On their way out, in the buffers' place.
    return max(held + tiling.tile * (streamed + vectors + factors), results) + 512  # For reductions.


def fits(tiling: Tiling, load: Load, gpu: Card) -> bool:
    """Whether a resident block fits shared memory, and 255 registers a thread."""
    tile_bytes = tiling.tile * sum(padded(width) * dtype.itemsize for width, dtype in load.streamed)
    return (
        shared_bytes(tiling, load, gpu.hopper) <= gpu.shared_bytes
        and tile_bytes <= 256 * 32 * tiling.warps  # Every copy in flight has its address in registers.
        and padded(load.summed) + 2 * tiling.tile * len(load.held) <= 384
        and padded(load.summed) <= 304
    )


@cache
def choose_tiling(load: Load, gpu: Card, few: bool) -> Tiling:
    single = load.dtype == torch.float32  # Tensor cores take it in two halves, which no resident block fits.
    unknown = gpu.capability[0] in (10, 11)  # `shared_bytes` does not hold for cards with tensor memory.
    for tiling in () if single or unknown else _RESIDENT_TILINGS:
        if (tiling.held <= FEW_ROWS or not few) and fits(tiling, load, gpu):
            return tiling
    held = 64 if few or single else 128
    tile = 32 if len(load.held) > 1 or (single and not gpu.hopper) else 64
    return Tiling(held, tile, held // 16, 3, resident=False)


@lru_cache(maxsize=1024)
def count_splits(held_blocks: int, tiles: int, processors: int) -> int:
    """How many ways to split the streamed side so that the last wave of blocks leaves few processors idle."""
    start_cost = 6  # A block's prologue and its records, in tiles.

    def cost(splits: int) -> int:
        return -(-held_blocks * splits // processors) * (-(-tiles // splits) + start_cost)

    return min(range(1, min(tiles, max(1, 4 * processors // held_blocks)) + 1), key=cost)


class Plan(NamedTuple):
    tiling: Tiling
    splits: int
    blocks: int
    takes_pack: bool = False


def plan(load: Load, device: torch.device, held: int, streamed: int) -> Plan:
    gpu = card(device)
    tiling = choose_tiling(load, gpu, held <= FEW_ROWS)
    # Before Hopper both operands pass through registers, and a second loop would spill hundreds of bytes.
    room = (
        gpu.hopper and tiling.resident and shared_bytes(tiling, load, True) + PACK_BYTES <= gpu.shared_bytes
    )
    return spread(tiling, device, held, streamed)._replace(takes_pack=room)


def spread(tiling: Tiling, device: torch.device, held: int, streamed: int) -> Plan:
    held_blocks = -(-held // tiling.held)
    # A resident block hides latency with its stages. Two small remote ones hide each other's.
    at_once = card(device).processors * (1 if tiling.resident else 8 // tiling.warps)
    splits = count_splits(held_blocks, -(-streamed // tiling.tile), at_once)
    return Plan(tiling, splits, splits * held_blocks)


class Loaded(NamedTuple):
    function: int  # A CUfunction, which lives as long as Triton's cache.
    threads: int
    shared_bytes: int


def load_kernel(kernel: Any, *args: Any, **options: Any) -> Loaded:
    """Compile `kernel` for these arguments and load it on the current device, for C++ to launch."""
    with _LOADING:
        compiled = kernel.warmup(*args, grid=(1,), **options)
        compiled._init_handles()
    return Loaded(compiled.function, 32 * compiled.metadata.num_warps, compiled.metadata.shared)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned to 16 bytes. Triton would compile a slower kernel for anything else."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def streamable(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix` as `dtype` with rows that can be copied asynchronously: itself if it can be, else a copy."""
    count, width = matrix.shape
    stride, step = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and stride % 2 == 0 and width % 2 == 0
    if matrix.dtype == dtype and step == 1 and aligned and width <= stride:
        return matrix
    allocate = matrix.new_empty if streamed_width(width) == width else matrix.new_zeros
    return allocate((count, -(-width // 8) * 8), dtype=dtype)[:, :width].copy_(matrix)
