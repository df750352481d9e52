"""A drop-in for torch.nn.GRU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast import kernels
from aelfast.kernels import exporting
from aelfast.nn.compiling import allow_in_compiler
from aelfast.nn.functional import gru_layer, with_data
from aelfast.ops import _checks


class GRU(nn.GRU):
    """torch.nn.GRU on our kernels. Unlike torch's, it is traced by torch.compile."""

    # Whether cuDNN gets the calls on a GPU that it may run faster. In a CUDA graph those are fewer.
    defers_to_cudnn = True

    def forward(self, input: Tensor | PackedSequence, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        if exporting.to_onnx() or torch.jit.is_tracing():  # Both have a GRU of their own, for any length.
            return super().forward(input, hx)
        packed = isinstance(input, PackedSequence)
        data = _checks.leading("input", input.data if isinstance(input, PackedSequence) else input)
        if data.dim() not in ((2,) if packed else (2, 3)) or data.shape[-1] != self.input_size:
            raise _checks.ArgumentError(
                f"input needs 2 or 3 dimensions and input_size={self.input_size}, not {tuple(data.shape)}"
            )
        swap = self.batch_first and data.dim() == 3
        steps = input.batch_sizes.shape[0] if isinstance(input, PackedSequence) else data.shape[int(swap)]
        if not torch.compiler.is_compiling() and (
            kernels.stock_gru_is_faster(data, steps)
            or (self.defers_to_cudnn and kernels.cudnn_is_faster(data, steps, self.hidden_size))
            or not kernels.takes_scan(data.device, data.dtype, self.hidden_size)
        ):
            return _stock(self, input, hx, data)
        if isinstance(input, PackedSequence):
            state = _initial(self, hx, (int(input.batch_sizes[0]),), data)
            outputs, last = _layers(
                self, data, input.batch_sizes, self.permute_hidden(state, input.sorted_indices)
            )
            return with_data(input, outputs), self.permute_hidden(last, input.unsorted_indices)

        data = data.transpose(0, 1) if swap else data
        if data.shape[0] == 0:
            raise _checks.ArgumentError("input must have a sequence length larger than 0")
        state = _initial(self, hx, tuple(data.shape[1:-1]), data)
        batched = state if data.dim() == 3 else state[:, None]
        outputs, last = _layers(self, data.reshape(-1, self.input_size), data.shape[0], batched)
        outputs = outputs.reshape(*data.shape[:-1], outputs.shape[1])
        return outputs.transpose(0, 1) if swap else outputs, last.reshape(state.shape)


allow_in_compiler(GRU)


# These are not methods, since `convert` puts the class under subclasses that may use any name.
def _stock(gru: GRU, input: Any, hx: Tensor | None, data: Tensor) -> tuple[Any, Tensor]:
    forward: Any = nn.GRU.forward
    if not (data.is_cuda and data.dtype == torch.bfloat16 and torch.is_autocast_enabled("cuda")):
        return forward(gru, input, hx)
    # Autocast would run cuDNN in float16, whose small gradients vanish without a scaled loss.
    dtype = next(gru.parameters()).dtype
    with _checks.without_autocast(data):
        outputs, last = forward(gru, input.to(dtype), None if hx is None else hx.to(dtype))
    return outputs.to(data.dtype), last.to(data.dtype)


def _initial(gru: GRU, hx: Tensor | None, batch: tuple[int, ...], data: Tensor) -> Tensor:
    shape = gru.num_layers * (1 + gru.bidirectional), *batch, gru.hidden_size
    return data.new_zeros(shape) if hx is None else _checks.operand("hx", hx, shape, "input", data)


def _layers(gru: GRU, data: Tensor, sizes: Tensor | int, state: Tensor) -> tuple[Tensor, Tensor]:
    """Packed rows (N, I) and states (layers × directions, B, H) in, the same out."""
    last: list[Tensor] = []
    for layer in range(gru.num_layers):
        if layer:
            data = F.dropout(data, gru.dropout, gru.training)
        outputs = []
        for direction in ("", "_reverse")[: 1 + gru.bidirectional]:
            output, final = gru_layer(
                gru, f"_l{layer}{direction}", data, sizes, state[len(last)], bool(direction)
            )
            outputs.append(output)
            last.append(final)
        data = torch.cat(outputs, 1) if gru.bidirectional else outputs[0]
    return data, torch.stack(last)
