"""The calls to CUDA that a `Loop` needs."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aelfast.kernels.gpu.capture import CaptureError, capture, rehearsal

# Each device's stream for captures, and its first graph, which keeps alive the memory pool that all share.
# They run one at a time and leave nothing in it, so it stays about as large as one step needs.
_SHARED: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def run_and_capture(step: Callable[[], None], device: torch.device) -> Callable[[], None] | None:
    """Take a step, which also loads its kernels. Returns its graph's replay, if it can be captured."""
    # Autocast's cached copies of the weights would go stale.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    with torch.cuda.device(device), uncached, rehearsal():
        step()
        stream, first = _SHARED.get(device) or (torch.cuda.Stream(device), None)
        try:
            graph, _ = capture(step, stream, first.pool() if first else torch.cuda.graph_pool_handle())
        except CaptureError as error:
            _SHARED.pop(device, None)  # That pool takes no further graph.
            warnings.warn(
                f"a step could not be made a CUDA graph, so decoding is slower: {error}", stacklevel=2
            )
            return None
    _SHARED.setdefault(device, (stream, graph))
    return graph.replay


def fetch(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. Returns a function that waits for it, and not for later work."""
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return copy.numpy()

    return wait
