"""Which sweeps stay on chip on which card, in what tiles, and on how many blocks."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch

from aelfast.kernels.gpu.matrices import padded
from aelfast.kernels.interface import FEW_ROWS


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # The most that one block may have.

    @property
    def product(self) -> str:
        """The tensor cores' instruction. Only `mma` takes both operands from registers."""
        return {9: "wgmma", 10: "tcgen05", 11: "tcgen05"}.get(self.capability[0], "mma")


@cache
def card(device: int) -> Card:
    found = torch.cuda.get_device_properties(device)
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card((found.major, found.minor), found.multi_processor_count, shared_bytes)


class Tiling(NamedTuple):
    """A block keeps `held` rows (or words, for a table's gradient) and streams the others in tiles."""

    held: int
    tile: int
    warps: int
    stages: int
    together: int = 1  # The blocks that share a processor.


class Load(NamedTuple):
    """What a block carries, in 16 bits."""

    held: tuple[int, ...]  # The widths of the matrices that it keeps.
    streamed: tuple[int, ...]  # The widths of those that it streams.
    summed: int  # The width of its running sums.
    rounds: bool = False  # Whether the streamed ones are stored in float32, and rounded as they are read.
    vectors: int = 4  # The floats that are streamed beside each of their rows.


# In order of preference. Triton keeps `stages` - 2 tiles in flight while it multiplies.
TILINGS = [
    Tiling(128, 64, 8, 3),
    Tiling(128, 32, 8, 4),
    Tiling(128, 32, 8, 3),
    Tiling(128, 16, 8, 3),
    Tiling(64, 64, 4, 4),
    Tiling(64, 32, 4, 4),
    Tiling(64, 32, 4, 3),
    Tiling(64, 16, 4, 4),
    Tiling(64, 16, 4, 3),
]
# Two of these on a Hopper processor take turns: one's exponentials run behind the other's products. They read
# twice the bytes from L2, which a sweep can afford if it streams only one table.
PAIRED = Tiling(64, 64, 4, 3, together=2)


def by_strips(device: int) -> Tiling:
    """For the tables' gradients from few rows. A stage takes up to 24 KB."""
    gpu = card(device)
    return Tiling(64, FEW_ROWS, 8 if gpu.product == "mma" else 4, 5 if gpu.shared_bytes > 128 << 10 else 3)


def shared_bytes(tiling: Tiling, load: Load, gpu: Card) -> int:
    """An upper bound on what Triton allocates, which it only checks at a launch."""
    held = 2 * tiling.held * sum(map(padded, load.held))
    # A buffer that the tensor cores read in place cannot be refilled yet; one to be rounded is copied.
    each = 4 * (tiling.stages - 1) + 2 if load.rounds else 2 * (tiling.stages - (gpu.product == "mma"))
    streamed = each * sum(map(padded, load.streamed))
    summed = [1 << bit for bit in range(10) if padded(load.summed) >> bit & 1]
    if gpu.product == "tcgen05":  # Each part's product is a stage of its own, and the widest waits longest.
        streamed += sum(2 * width * waits for waits, width in enumerate(summed, 1))
    vectors = 4 * load.vectors * (tiling.stages - 1)
    factors = 0 if gpu.product == "wgmma" else 2 * tiling.held  # On their way to the second product.
    results = 4 * tiling.held * max(summed, default=0)  # On their way out, in the buffers' place.
    return max(held + tiling.tile * (streamed + vectors + factors), results) + 512  # For reductions.


def fits(tiling: Tiling, load: Load, gpu: Card) -> bool:
    """Whether a block fits shared memory, and 255 registers a thread."""
    tile_bytes = tiling.tile * sum(map(padded, load.streamed)) * (4 if load.rounds else 2)
    logits = tiling.tile * len(load.held)
    passing = padded(load.summed) + 4 * tiling.tile * len(load.streamed)
    if gpu.product == "tcgen05" and tiling.held * passing > 168 * 256:
        return False  # Sums and logits pass through registers on their way from and to tensor memory.
    if gpu.capability[0] == 12 and load.summed and (logits > 32 or (load.summed > 128 and tiling.tile > 16)):
        return False  # ptxas reads further ahead there, and would spill.
    # Eight warps that stream one table keep so few addresses that wgmma has registers for wider sums.
    lean = gpu.product == "wgmma" and len(load.streamed) == 1 and (tiling.warps, tiling.tile) == (8, 32)
    summed = padded(load.summed) - 32 * lean
    return (
        tiling.together * (shared_bytes(tiling, load, gpu) + 1024) <= gpu.shared_bytes + 1024
        and tile_bytes <= 256 * 32 * tiling.warps  # Every copy in flight has its address in registers.
        and summed + (3 if gpu.product == "mma" else 2) * logits <= 384
        and summed <= 304
        and max(load.held) <= 512  # Wider rows fit only with tiles so small that cuBLAS is quicker.
    )


@cache
def candidates(load: Load, gpu: Card, few: bool) -> list[Tiling]:
    """The tilings that fit, best first."""
    # With 128 rows, only wgmma has registers for a fourth stage. A tile of 16 leaves any tensor cores but
    # mma's waiting, and mma has no registers for it in a backward sweep.
    deep, narrow = gpu.product == "wgmma", gpu.product == "mma" and len(load.held) == 1
    found = [
        each
        for each in TILINGS
        if each.held <= FEW_ROWS or (not few and (deep or each.stages == 3) and (narrow or each.tile > 16))
    ]
    if gpu.product == "tcgen05":  # Two groups of warps can share 64 rows there.
        found = [each._replace(warps=8) for each in found]
    if gpu.product == "wgmma" and len(load.streamed) == 1 and not few:
        found.insert(0, PAIRED)
    return [each for each in found if fits(each, load, gpu)]


@lru_cache(maxsize=1024)
def count_splits(held_blocks: int, tiles: int, processors: int) -> int:
    """How many ways to split the streamed side so that the last wave of blocks leaves few processors idle."""
    start_cost = 6  # A block's prologue and its records, in tiles.

    def cost(splits: int) -> int:
        return -(-held_blocks * splits // processors) * (-(-tiles // splits) + start_cost)

    return min(range(1, min(tiles, max(1, 4 * processors // held_blocks)) + 1), key=cost)


class Plan(NamedTuple):
    rounds: bool  # If not, float32 tables have to be rounded first.
    warps: int
    splits: int
    grid: tuple[int, int]
    tiles: tuple[int, int, int]  # The last constants of every sweep: `held`, `tile` and `stages`.


@lru_cache(maxsize=4096)
def plan(
    dtype: torch.dtype,
    device: int,
    held: tuple[int, ...],
    streamed: tuple[int, ...],
    summed: int,
    held_count: int,
    streamed_count: int,
    stored: torch.dtype | None = None,
    vectors: int = 4,
) -> Plan | None:
    """How to launch a sweep with that `Load`, or None if it does not stay on chip.

    Tables `stored` in float32 are rounded as they are read only if they are read once.
    """
    if dtype.itemsize != 2:
        return None
    gpu, few = card(device), held_count <= FEW_ROWS
    for rounds in (True, False) if few and stored == torch.float32 else (False,):
        if found := candidates(Load(held, streamed, summed, rounds, vectors), gpu, few):
            tiling = found[0]
            held_blocks, at_once = -(-held_count // tiling.held), gpu.processors * tiling.together
            splits = count_splits(held_blocks, -(-streamed_count // tiling.tile), at_once)
            tiles = tiling.held, tiling.tile, tiling.stages
            return Plan(rounds, tiling.warps, splits, (splits * held_blocks, 1), tiles)
    return None


def soft_plan(
    dtype: torch.dtype,
    device: int,
    hidden: int,
    width: int,
    rows: int,
    words: int,
    backward: bool,
    stored: torch.dtype | None = None,
) -> Plan | None:
    """The `plan` of an expected embedding, or of its rows' gradient."""
    both = hidden, width
    held, summed = (both, hidden) if backward else ((hidden,), width)
    return plan(dtype, device, held, both, summed, rows, words, stored)
