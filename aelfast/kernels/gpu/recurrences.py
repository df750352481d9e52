"""The `Recurrences` protocol on the CUDA module. Only the rollout needs Triton, and imports it late.

A GPU has no packs, so `pack` is always empty.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aelfast.kernels.gpu import extension
from aelfast.kernels.gpu.extension import packing_space
from aelfast.kernels.interface import Attention, Cell, Scan, ScanGradients, Tables, Trace, TraceGradients


def scan(
    projected: Tensor,
    sizes: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor,
    reverse: bool,
    attention: Attention | None,
) -> Scan:
    result = Scan.empty(projected, state, weight, attention.keys if attention else None)
    extension.call(
        "scan_forward",
        state,
        projected=projected.contiguous(),
        state=state.contiguous(),
        bias=bias.contiguous(),
        packed=packing_space(state, 1, *weight.shape),
        **_scan_arguments(sizes, weight, len(state), reverse, attention),
        **result._asdict(),
    )
    return result


def scan_backward(
    scan: Scan,
    sizes: Tensor,
    weight: Tensor,
    reverse: bool,
    attention: Attention | None,
    grad_outputs: Tensor,
    grad_last: Tensor,
    grad_weights: Tensor,
) -> ScanGradients:
    result = ScanGradients.empty(grad_outputs, grad_last, weight, attention.keys if attention else None)
    extension.call(
        "scan_backward",
        weight,
        weights=scan.weights.contiguous(),
        previous=scan.previous.contiguous(),
        gates=scan.gates.contiguous(),
        grad_outputs=grad_outputs.contiguous(),
        grad_last=grad_last.contiguous(),
        grad_weights=grad_weights.contiguous(),
        grad_energies=scan.weights.new_empty(scan.weights.shape),
        packed=packing_space(weight, 1, *weight.T.shape),
        **_scan_arguments(sizes, weight, len(grad_last), reverse, attention),
        **_gradient_arguments(result),
    )
    return result


def takes_rollout(device: int, dtype: torch.dtype, hidden: int, width: int) -> bool:
    """Whether both sweeps stay on chip. What fits for one row fits for any number."""
    from aelfast.kernels.gpu import tilings

    return all(tilings.soft_plan(dtype, device, hidden, width, 1, 1, backward) for backward in (False, True))


def rollout(
    first_input: Tensor,
    state: Tensor,
    cell: Cell,
    tables: Tables,
    noise: Tensor,
    lengths: Tensor,
    straight_through: bool,
    end_id: int,
    pack: Sequence[Tensor],
    record: Tensor,
) -> Trace:
    hidden, width = state.shape[1], first_input.shape[1]
    trace = Trace.empty(first_input, noise)
    trace.lengths.copy_(lengths)
    for part in trace:
        if part is not trace.lengths:
            part.zero_()
    extension.call(
        "rollout_forward",
        state,
        first_input=first_input.contiguous(),
        state=state.contiguous(),
        unrounded=state.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        noise=noise.contiguous(),
        packed_ih=packing_space(state, 3, hidden, width),
        packed_hh=packing_space(state, 3, hidden, hidden),
        straight_through=straight_through,
        end_id=end_id,
        grad_outputs=None,
        **_contiguous(cell),
        **trace._asdict(),
        **_sweep_arguments(tables, trace, backward=False),
    )
    return trace


def rollout_backward(
    trace: Trace,
    state: Tensor,
    cell: Cell,
    tables: Tables,
    grad: Tensor,
    pack: Sequence[Tensor],
    record: Tensor,
) -> TraceGradients:
    from aelfast.kernels.gpu.launch import dense

    (batch, hidden), width = state.shape, grad.shape[2]
    result = TraceGradients.empty(state, grad)
    for part in result[:3]:
        part.zero_()
    extension.call(
        "rollout_backward",
        state,
        state=state.contiguous(),
        grad=grad.contiguous(),
        carried=state.new_zeros(batch, hidden, dtype=torch.float32),
        packed_ih=packing_space(state, 1, width, 3 * hidden),
        packed_hh=packing_space(state, 1, hidden, 3 * hidden),
        **_contiguous(cell),
        **{name: dense(part) for name, part in trace._asdict().items()},
        **_gradient_arguments(result),
        **_sweep_arguments(tables, trace, backward=True),
    )
    return result


def _contiguous(tensors: Attention | Cell) -> dict[str, Tensor]:
    return {name: tensor.contiguous() for name, tensor in tensors._asdict().items()}


def _gradient_arguments(gradients: ScanGradients | TraceGradients) -> dict[str, Tensor]:
    return {f"grad_{name}": tensor for name, tensor in gradients._asdict().items()}


def _scan_arguments(
    sizes: Tensor, weight: Tensor, batch: int, reverse: bool, attention: Attention | None
) -> dict[str, Any]:
    positions, attention_width = attention.keys.shape[1:] if attention else (0, 0)
    return {
        "sizes": sizes.contiguous(),
        "offsets": weight.new_empty(len(sizes) + 1, dtype=torch.int64),
        "steps": len(sizes),
        "batch": batch,
        "reverse": reverse,
        "weight": weight.contiguous(),
        "hidden": weight.shape[1],
        "positions": positions,
        "attention_width": attention_width,
        **(_contiguous(attention) if attention else dict.fromkeys(Attention._fields)),
    }


def _sweep_arguments(tables: Tables, trace: Trace, backward: bool) -> dict[str, Any]:
    """The sweep of one step, the tables as it reads them, and its working memory."""
    from aelfast.kernels.gpu import hopper, launch, sweeps, tilings
    from aelfast.kernels.gpu.rollout import rollout_sweep
    from aelfast.kernels.gpu.tiles import DTYPES, record_floats
    from aelfast.kernels.gpu.transform import seeds_of

    like = trace.states
    (steps, batch, hidden), (words, width), dtype = like.shape, tables.embedding.shape, like.dtype
    plan = tilings.soft_plan(dtype, like.get_device(), hidden, width, batch, words, backward)
    assert plan, "`kernels.takes_rollout` accepts only what stays on chip"
    weight, embedding, biases, options = tables = sweeps.stage(tables, dtype, plan)
    kind = hopper.Kind.EMBEDDING_BACKWARD if backward else hopper.Kind.EMBEDDING
    if faster := hopper.plan(kind, like[0], tables):
        plan, kernel = faster, {"sweep": 0, "kind": kind, "rows": trace.noisy, "rows_stride": hidden}
    else:
        constants = DTYPES[dtype], backward, options.seeds is not None, *sweeps.soft_constants(tables, plan)
        sweep = launch.load(rollout_sweep, like.get_device(), [torch.int64], (0,), constants, plan.warps)
        kernel = {
            "sweep": sweep.function,
            "sweep_threads": 32 * plan.warps,
            "sweep_shared": sweep.metadata.shared,
        }
    blocks, held, size = plan.grid[0], plan.tiles[0], record_floats(hidden if backward else width)
    return {
        "steps": steps,
        "batch": batch,
        "hidden": hidden,
        "width": width,
        "words": words,
        "weight": weight,
        "weight_stride": weight.stride(0),
        "embedding": embedding,
        "embedding_stride": embedding.stride(0),
        "biases": biases,
        "scale_bits": hopper.float_bits(options.scale),
        "seeds": seeds_of(options),
        **kernel,
        "sweep_blocks": blocks,
        "sweep_rows": held,
        "sweep_tiles": -(-words // plan.tiles[1]),
        "record_size": size,
        # As rows finish, the blocks split the vocabulary more ways, but never leave more records than this.
        "records": launch.floats(like, blocks * held, size),
        "running": like.new_empty(batch + 1, dtype=torch.int32),
        "scratch": like.new_empty(extension.module.rollout_bytes() // 8, dtype=torch.int64),
    }
