"""CUDA graphs, which spare the host a step's hundreds of launches."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from aelfast.kernels.gpu.capture import CaptureError, capture, rehearsal

T = TypeVar("T")

MOST_GRAPHS = 128


class Inputs:
    """Nested tuples of int64 tensors on the CPU, in one pinned block that a single copy sends."""

    def __init__(self, nested: tuple[Any, ...]) -> None:
        self._nested, leaves = nested, list(_leaves(nested))
        self.shapes = tuple(leaf.shape for leaf in leaves)
        self.block = torch.cat([leaf.flatten() for leaf in leaves]).pin_memory()

    def within(self, block: Tensor) -> Any:
        """The same tuples, of views into a copy of the block."""
        parts = iter(block.split([shape.numel() for shape in self.shapes]))
        return pytree.tree_map_only(Tensor, lambda leaf: next(parts).view(leaf.shape), self._nested)


def _leaves(nested: tuple[Any, ...]) -> Iterator[Tensor]:
    for item in nested:
        if isinstance(item, tuple):
            yield from _leaves(item)
        elif item is not None:
            yield item


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Any
    blocks: list[Tensor]


class Graphs(Generic[T]):
    """Runs work plainly the first time, which compiles its kernels and makes its state, and then as a graph.

    A replay draws the random numbers that a plain run would. Tensors that the work finds outside its inputs
    must keep their addresses, and whatever else it reads must not change. If a capture fails, `undo` clears
    what the work left on the host, the graphs give their memory back, and all runs plainly from then on.
    """

    def __init__(self, device: torch.device, undo: Callable[[], None]) -> None:
        self.device, self._undo, self._room = device, undo, MOST_GRAPHS
        self.captured: dict[Hashable, _Captured] = {}
        self._seen: set[Hashable] = set()
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, name: Hashable, work: Callable[..., T], inputs: Sequence[Inputs]) -> T:
        """`work` on the `inputs`, moved to the device. The graphs share memory: a result lasts one call."""
        key = name, *(each.shapes for each in inputs)
        if key not in self.captured:
            blocks = [each.block.to(self.device, non_blocking=True) for each in inputs]
            arguments = [each.within(block) for each, block in zip(inputs, blocks, strict=True)]
            due = key in self._seen and len(self.captured) < self._room
            self._seen.add(key)
            if not (captured := due and self._capture(lambda: work(*arguments), blocks)):
                with rehearsal():
                    return work(*arguments)
            self.captured[key] = captured
        graph, result, blocks = self.captured[key]
        for each, block in zip(inputs, blocks, strict=True):
            block.copy_(each.block, non_blocking=True)
        graph.replay()
        return result

    def _capture(self, work: Callable[[], T], blocks: list[Tensor]) -> _Captured | None:
        try:
            return _Captured(*capture(work, self._stream, self._pool), blocks)
        except CaptureError as error:
            warnings.warn(
                f"a step could not be made a CUDA graph, so training is slower: {error}", stacklevel=2
            )
        self._room = 0
        self._undo()
        self.captured.clear()
        return None
