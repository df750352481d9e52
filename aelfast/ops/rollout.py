"""The soft rollout (GRU, noise, approximate embedding, feedback) as one autograd node."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import Cell, Gradients, Options, Pack, Tables, Trace, TraceGradients, wide
from aelfast.ops._registry import Op, asked, is_plain, through_formula
from aelfast.ops.approximate_embedding import soft_embed, soft_embed_backward
from aelfast.ops.linear import linear

_Ten = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
_Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def rollout(
    first_input: Tensor,
    state: Tensor,
    cell: Cell,
    tables: Tables,
    noise: Tensor,
    lengths: Tensor,
    hard: bool,
    end_id: int,
    pack: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Embeddings (T, B, D), top words (T, B) and lengths (B,): see `Recurrences.rollout`.

    The caller has checked shapes and dtypes, and T is at least 1. `hard` is straight-through. `pack` is
    a `Pack`, or empty.
    """
    if state.shape[0] and kernels.takes_rollout(
        state.device, state.dtype, state.shape[1], first_input.shape[1], tables.options
    ):
        trace = fused_rollout(first_input, state, *cell, *tables, noise, lengths, hard, end_id, list(pack))
        return trace[:3]

    # As in the kernels, the state stays wide from step to step.
    dtype, loop = state.dtype, wide(state.dtype)
    if state.is_cuda:  # cuBLAS cannot round a table as it reads, so every step would make a copy.
        weight, embedding = (table if table.requires_grad else table.to(dtype) for table in tables[:2])
        tables = tables._replace(weight=weight, embedding=embedding)

    def embed(hidden: Tensor, step: int) -> tuple[Tensor, Tensor]:
        options = tables.options.of_rows(step)
        soft, _expected, _offset, top, _lse = soft_embed(hidden.to(dtype), *tables[:3], options, loop)
        return reference.straight_through(soft, tables.embedding, top) if hard else soft, top

    first_input, state, *parameters = (tensor.to(loop) for tensor in (first_input, state, *cell))
    advance = partial(reference.gru_cell, Cell(*parameters))
    outputs, top, lengths = plain_rollout(first_input, state, advance, embed, noise, lengths, end_id)
    return outputs.to(dtype), top, lengths


def plain_rollout(
    first_input: Tensor, state: Tensor, cell: Any, embed: Any, noise: Tensor, lengths: Tensor, end_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`reference.rollout`, which stops once every row has ended, unless a tracer or a graph records it.

    Looking makes the host wait for a GPU. So there it is done seldom, and only for an end word.
    """
    look_every = int(is_plain(lengths))
    if look_every and not lengths.is_cpu:
        capturing = lengths.is_cuda and torch.cuda.is_current_stream_capturing()
        look_every = 0 if capturing or end_id < 0 else 4
    return reference.rollout(first_input, state, cell, embed, noise, lengths, end_id, look_every)


def _fused_rollout(
    first_input: Tensor,
    state: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    options: Options,
    noise: Tensor,
    lengths: Tensor,
    hard: bool,
    end_id: int,
    pack: Sequence[Tensor],
) -> _Ten:
    """The trace, and the record that goes with `pack`."""
    cell, tables = Cell(weight_ih, weight_hh, bias_ih, bias_hh), Tables(weight, embedding, bias, options)
    back_end, record = kernels.recurrences(state.device), _record(pack, first_input, noise)
    return *back_end.rollout(
        first_input, state, cell, tables, noise, lengths, hard, end_id, Pack(*pack) if pack else None, record
    ), record


def _record(pack: Sequence[Tensor], first_input: Tensor, noise: Tensor) -> Tensor:
    size = kernels.packed_sweeps().record_size(Pack(*pack), first_input.shape[1]) if pack else 0
    return noise.new_empty(*noise.shape[:2], size, dtype=torch.float32)


def _empty_trace(first_input: Tensor, *args: Any) -> _Ten:
    return *Trace.empty(first_input, args[-5]), _record(args[-1], first_input, args[-5])


def _fused_rollout_backward(
    trace: Sequence[Tensor],
    state: Tensor,
    cell: Sequence[Tensor],
    weight: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    options: Options,
    pack: Sequence[Tensor],
    record: Tensor,
    grad: Tensor,
) -> _Five:
    back_end, tables = kernels.recurrences(state.device), Tables(weight, embedding, bias, options)
    return back_end.rollout_backward(
        Trace(*trace), state, Cell(*cell), tables, grad, Pack(*pack) if pack else None, record
    )


def _empty_gradients(trace: Any, state: Tensor, *args: Any) -> _Five:
    return TraceGradients.empty(state, args[-1])


def _table_gradients(trace: Trace, tables: Tables, d_outputs: Tensor, needs: Sequence[bool]) -> Gradients:
    """One sweep over all the steps' rows."""
    parts = [trace.noisy, d_outputs, trace.expected, trace.offset, trace.top, trace.lse]
    running = torch.arange(d_outputs.shape[0], device=d_outputs.device)[:, None] < trace.lengths
    if d_outputs.device.type == "cpu" and not torch.compiler.is_compiling():
        parts = [part[running] for part in parts]
        options = tables.options.of_rows(running)
    else:  # Selecting rows would need a host sync. An infinite log-sum-exp gives the finished ones no mass.
        parts = [part.flatten(0, 1) for part in (*parts[:-1], trace.lse.masked_fill(~running, torch.inf))]
        seeds = tables.options.seeds
        options = tables.options._replace(seeds=None if seeds is None else seeds.flatten())
    hidden, grad, *soft = parts
    return asked(soft_embed_backward(hidden, *tables[:3], options, soft, grad, [False, *needs])[1:], needs)


def _plain_gradients(ctx: Any, inputs: Sequence[Any], noise: Tensor, trace: Trace, grad: Tensor) -> Gradients:
    def formula(first_input: Tensor, state: Tensor, *parameters: Any) -> Tensor:
        weight, embedding, bias = parameters[4:]

        def embed(hidden: Tensor, step: int) -> tuple[Tensor, Tensor]:
            soft = reference.approximate_embedding(hidden, weight, embedding, bias, ctx.options.of_rows(step))
            top = trace.top[step]
            return reference.straight_through(soft, embedding, top) if ctx.hard else soft, top

        cell = partial(reference.gru_cell, Cell(*parameters[:4]))
        return reference.rollout(first_input, state, cell, embed, noise, trace.lengths, -1)[0]

    return through_formula(formula, inputs, ctx.needs_input_grad[:9], grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Ten) -> None:
    ctx.save_for_backward(*inputs[:9], inputs[10], *output[:9], *inputs[14], output[9])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.hard, ctx.pack_size = inputs[9], inputs[12], len(inputs[14])


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    constants = *(None,) * 5, [None] * ctx.pack_size
    if grad is None:
        return *(None,) * 9, *constants
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    (first_input, state), cell, trace = saved[:2], saved[2:6], Trace(*saved[10:19])
    if torch.is_grad_enabled():
        return *_plain_gradients(ctx, saved[:9], saved[9], trace, grad), *constants

    tables = Tables(saved[6], saved[7], saved[8], ctx.options)
    projected, recurrent, d_outputs, d_first, d_state = fused_rollout_backward(
        trace, state, cell, *tables, saved[19:-1], saved[-1], grad
    )

    def weight_gradient(d_gates: Tensor, first: Tensor, later: Tensor) -> Tensor:
        return linear(d_gates.flatten(0, 1).T, torch.cat([first[None], later[:-1]]).flatten(0, 1).T)

    return (
        d_first,
        d_state,
        weight_gradient(projected, first_input, trace.outputs) if needs[2] else None,
        weight_gradient(recurrent, state, trace.states) if needs[3] else None,
        projected.sum((0, 1)) if needs[4] else None,
        recurrent.sum((0, 1)) if needs[5] else None,
        *(_table_gradients(trace, tables, d_outputs, needs[6:9]) if any(needs[6:9]) else (None,) * 3),
        *constants,
    )


fused_rollout = Op(_fused_rollout, _empty_trace)
fused_rollout_backward = Op(_fused_rollout_backward, _empty_gradients)
fused_rollout.differentiate(_save, _backward)
