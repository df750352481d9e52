"""The `Recurrences` on the C++ kernels, whose loops run with the GIL released."""

import torch
from torch import Tensor

from aelfast.kernels.interface import (
    Attention,
    Cell,
    Pack,
    Scan,
    ScanGradients,
    Tables,
    Trace,
    TraceGradients,
)
from aelfast.kernels.native.binding import Matrix, column, matrix, row, run, table_fields, workspace
from aelfast.kernels.native.packed import count, pack_fields


def _attention_fields(attention: Attention | None) -> tuple[Matrix, ...]:
    if attention is None:
        return (None,) * 5
    keys, values, score, lengths, order = attention
    return matrix(keys), matrix(values), row(score), matrix(lengths), matrix(order)


def scan(
    projected: Tensor,
    sizes: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor,
    reverse: bool,
    attention: Attention | None,
) -> Scan:
    result = Scan.empty(projected, state, weight, None if attention is None else attention.keys)
    result = result._replace(previous=workspace(result.previous), gates=workspace(result.gates))
    inputs = matrix(projected), matrix(sizes), matrix(state), matrix(weight), row(bias), reverse
    run("scan", state.dtype, *inputs, *_attention_fields(attention), *map(matrix, result))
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
    result = ScanGradients.empty(
        grad_outputs, grad_last, weight, None if attention is None else attention.keys
    )
    result = result._replace(projected=workspace(result.projected), recurrent=workspace(result.recurrent))
    sums = result._replace(
        keys=torch.zeros_like(result.keys, dtype=torch.float32), score=result.score.zero_()
    )
    inputs = (
        None,
        None,
        *map(matrix, scan[2:]),
        matrix(sizes),
        matrix(weight),
        reverse,
        *_attention_fields(attention),
    )
    upstream = matrix(grad_outputs), matrix(grad_last), matrix(grad_weights), None, None
    run("scan_backward", weight.dtype, *inputs, *upstream, *map(matrix, sums))
    result.keys.copy_(sums.keys)
    return result


def _cell_fields(cell: Cell) -> tuple[Matrix, ...]:
    return matrix(cell.weight_ih), matrix(cell.weight_hh), row(cell.bias_ih), row(cell.bias_hh)


def _pack_fields(pack: Pack | None, record: Tensor) -> list[Matrix]:
    return [*pack_fields(pack), None if pack is None else matrix(record)]


def _trace_fields(trace: Trace) -> list[Matrix]:
    return [matrix(part) if part.dim() == 3 else column(part.contiguous()) for part in trace]


def rollout(
    first_input: Tensor,
    state: Tensor,
    cell: Cell,
    tables: Tables,
    noise: Tensor,
    lengths: Tensor,
    straight_through: bool,
    end_id: int,
    pack: Pack | None,
    record: Tensor,
) -> Trace:
    trace = Trace(*(part.zero_() for part in Trace.empty(first_input, noise)))
    torch.clamp(lengths, 0, noise.shape[0], out=trace.lengths)
    inputs = matrix(first_input), matrix(state), *_cell_fields(cell), *table_fields(tables)
    paths = run(
        "rollout",
        state.dtype,
        *inputs,
        *_pack_fields(pack, record),
        matrix(noise),
        straight_through,
        end_id,
        *_trace_fields(trace),
    )
    count(pack, "approximate_embedding", paths)
    return trace


def rollout_backward(
    trace: Trace,
    state: Tensor,
    cell: Cell,
    tables: Tables,
    grad: Tensor,
    pack: Pack | None,
    record: Tensor,
) -> TraceGradients:
    result = TraceGradients(*(part.zero_() for part in TraceGradients.empty(state, grad)))
    inputs = *_trace_fields(trace), matrix(state), *_cell_fields(cell), *table_fields(tables)
    paths = run(
        "rollout_backward",
        state.dtype,
        *inputs,
        *_pack_fields(pack, record),
        matrix(grad),
        *map(matrix, result),
    )
    count(pack, "approximate_embedding", paths)
    return result
