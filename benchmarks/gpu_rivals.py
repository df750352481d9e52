"""The rivals that only a GPU has: CUDA graphs, padded tables, SDPA, and other libraries' fused losses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.doctor.timing import Work, seconds
from benchmarks import stock

GRAPHED = ", as a CUDA graph"
MOST_GRAPHS = 3  # Each keeps its own memory, so only the fastest go on to the race.
FAR_BEHIND = 8  # A rival that takes this many times the best one's time is left out.


def pad(tensor: Tensor, spare: int = 0) -> Tensor:
    """A copy with at least `spare` more columns, and a multiple of 16: 200 and 300 become 208 and 304."""
    return F.pad(tensor.detach(), (0, spare + -(tensor.shape[-1] + spare) % 16))


def sdpa(hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor) -> Tensor:
    """The expected embedding as one head of attention. Its fused kernels need padded widths."""
    heads = (tensor[None, None] for tensor in (hidden, weight, embedding))
    return F.scaled_dot_product_attention(*heads, attn_mask=bias[None, None, None], scale=1.0)[0, 0]


def embedders() -> stock.Rivals:
    """For padded inputs."""
    return {
        "padded": stock.embed,
        "padded, compiled": torch.compile(stock.embed, dynamic=False),
        "SDPA": sdpa,
    }


def on_padded_tables(
    embed: Callable[..., Tensor], weight: Tensor, embedding: Tensor
) -> Callable[..., Tensor]:
    """`embed` for a loop over frozen tables, which it pads once."""
    tables = pad(weight), pad(embedding)

    def padded(hidden: Tensor, _weight: Tensor, _embedding: Tensor, bias: Tensor) -> Tensor:
        hidden = F.pad(hidden, (0, tables[0].shape[1] - hidden.shape[1]))
        return embed(hidden, *tables, bias)[:, : embedding.shape[1]]

    return padded


def _liger(chunk: int, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # Its chunks hold `budget` times as many logits as `hidden` has numbers: 2 rows of 1,024 by default.
    budget = -(-chunk * len(weight) // hidden.numel())
    return liger_fused_linear_cross_entropy(hidden, weight, target, bias, chunk_mem_const=budget)


def _fla(chunk: int, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    from fla.modules import FusedLinearCrossEntropyLoss

    return FusedLinearCrossEntropyLoss(num_chunks=-(-len(hidden) // chunk))(hidden, target, weight, bias)


def _cut(filter_eps: str | None, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, target, filter_eps=filter_eps)


def losses(
    hidden: Tensor, weight: Tensor, bias: Tensor
) -> dict[str, tuple[Callable[..., Tensor], list[Tensor]]]:
    """Each rival with its inputs, which the target is to follow."""
    padded = [pad(hidden), pad(weight), bias]
    rivals = {"padded": stock.loss, "padded, compiled": torch.compile(stock.loss, dynamic=False)}
    for chunk in sorted({min(size, len(hidden)) for size in (256, 1024, 4096)}):
        rivals[f"Liger, {chunk} rows"] = partial(_liger, chunk)
        rivals[f"flash-linear-attention, {chunk} rows"] = partial(_fla, chunk)
    # Cut Cross-Entropy's release takes no bias, so that goes in a spare column.
    folded = [pad(hidden, 1), pad(weight, 1)]
    folded[0][:, -1], folded[1][:, -1] = 1, bias.detach()
    return {
        **{name: (rival, padded) for name, rival in rivals.items()},
        "Cut Cross-Entropy": (partial(_cut, None), folded),
        "Cut Cross-Entropy, dropping small gradients": (partial(_cut, "high"), folded),
    }


def graphed(work: Work) -> Work:
    """`work` as a CUDA graph. A trial first raises if it waits for the GPU, which would spoil a capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        torch.cuda.set_sync_debug_mode("error")
        with torch.cuda.stream(stream):
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


class Field(NamedTuple):
    ours: Work  # As a graph too, if it can be one.
    rivals: dict[str, Work]
    notes: dict[str, Any]  # For the benchmark's record.


def enter(ours: Work, rivals: Mapping[str, Work], more: Mapping[str, Work], device: torch.device) -> Field:
    """Add `more` to the rivals, and graphs of all that have a chance. One that cannot run is noted."""
    field, times, failures = dict(rivals), {name: _rough(work, device) for name, work in rivals.items()}, {}

    @contextmanager
    def noting(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures[name] = repr(error)[:300]

    for name, work in more.items():
        with noting(name):
            times[name], field[name] = _rough(work, device), work
    behind = {name: taken * 1e3 for name, taken in times.items() if taken > FAR_BEHIND * min(times.values())}
    field = {name: work for name, work in field.items() if name not in behind}
    graphs: list[tuple[float, str, Work]] = []
    for name, work in field.items():
        with noting(name + GRAPHED):
            graph = graphed(work)
            graphs = sorted([*graphs, (_rough(graph, device), name + GRAPHED, graph)])[:MOST_GRAPHS]
    ours()
    with noting("ours" + GRAPHED):
        ours = graphed(ours)
    field |= {name: graph for _, name, graph in graphs}
    return Field(ours, field, {"could_not_run": failures, "left_out_ms": behind})


def _rough(work: Work, device: torch.device) -> float:
    """The least of a few calls, which other work on the machine hardly moves."""
    work()
    first = seconds(work, device)
    return min([first, *(seconds(work, device) for _ in range(min(5, int(0.15 / first))))])
