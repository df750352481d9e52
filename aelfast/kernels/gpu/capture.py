"""Capturing work as a CUDA graph, in such a way that a failure leaves the process as it was."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# torch's allocators may go on pointing at a graph whose capture CUDA refused.
_REFUSED: list[torch.cuda.CUDAGraph] = []
_REHEARSING = ContextVar("rehearsing", default=False)


class CaptureError(RuntimeError):
    """None of the work has run on the device, so it can still be run plainly."""


@contextmanager
def rehearsal() -> Iterator[None]:
    """Work that runs plainly in here takes the kernels that its graph would, and so has the same bits."""
    token = _REHEARSING.set(True)
    try:
        yield
    finally:
        _REHEARSING.reset(token)


def launches_are_free() -> bool:
    """Whether to choose kernels as for a graph, where one more costs the host nothing."""
    return _REHEARSING.get() or torch.cuda.is_current_stream_capturing()


def capture(work: Callable[[], T], stream: torch.cuda.Stream, pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of `work`, and the result that a replay fills in. `pool` is a `graph_pool_handle`.

    Only captures should use `stream`: the end of any graph of its own may free its cuBLAS workspace.
    After a `CaptureError`, the pool may take no further graph.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        return graph, _record(graph, work, stream, pool)
    except Exception as error:  # An error of the work's own comes again when it runs plainly.
        cause = str(error.__context__ or error).partition("\n")[0]
    # A capture that CUDA has refused leaves torch's allocator and generator as if it were still going on.
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        _REFUSED.append(graph)
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph.
        _record(torch.cuda.CUDAGraph(), lambda: None, stream, None)
    del graph  # Its memory may be what the plain run needs.
    raise CaptureError(cause)


def _record(graph: torch.cuda.CUDAGraph, work: Callable[[], T], stream: torch.cuda.Stream, pool: Any) -> T:
    """Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache."""
    current = torch.cuda.current_stream(stream.device)
    with ExitStack() as stack:
        if gc.isenabled():  # To free another graph would spoil the capture.
            gc.disable()
            stack.callback(gc.enable)
        stream.wait_stream(current)
        stack.callback(current.wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))
        with torch.inference_mode(False):  # It makes tensors that all the program's graphs share.
            graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        return work()
