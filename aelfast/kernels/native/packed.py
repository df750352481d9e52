"""`PackedSweeps` on the C++ kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.kernels import rules
from aelfast.kernels.interface import COUNTED, Options, Pack, Soft, Tables
from aelfast.kernels.native.binding import (
    Matrix,
    instruction_set,
    matrix,
    projection_fields,
    row,
    run,
    table_fields,
    workspace,
)
from aelfast.kernels.native.sweeps import choices, empty_soft

_WEIGHT_DISTANCES = 2  # A `Priority` of csrc/cpu/packed/proposal.h.
_WORDS_AT_ONCE = 2048


def _layout(table: Tensor) -> list[int]:
    sizes = torch.empty(4, dtype=torch.int64, device=table.device)
    run("pack_layout", table.dtype, table.shape[1], row(sizes))
    return sizes.tolist()


def _quantize(table: Tensor, head: int) -> list[Tensor]:
    """The fields of a `QuantizedTable`. Without a head, the table's rows are never summed in 8 bits."""
    span, *columns = _layout(table)
    words, columns[2] = table[head:], columns[2] if head else 0
    tiles = -(-len(words) // span)
    parts = [table.new_empty(tiles, table.shape[1])]
    parts += [workspace(table.new_empty(tiles, size, dtype=torch.float32)).zero_() for size in columns]
    run("quantize", table.dtype, matrix(words), matrix(table[: head or span]), *_fields(parts))
    return parts


def _distances(table: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The mean word (1, H), and each word's squared distance from it, padded to `size`, then their median."""
    mean = torch.stack([part.float().sum(0) for part in table.split(_WORDS_AT_ONCE)]).sum(0) / len(table)
    squares = torch.cat([(part.float() - mean).square_().sum(1) for part in table.split(_WORDS_AT_ONCE)])
    return mean[None], torch.cat([F.pad(squares, (0, size - len(table))), squares.median()[None]])


def _priorities(of_weight: Tensor, of_embedding: Tensor) -> Tensor:
    """A word's size is the most by which its rows, or their product, exceed an ordinary word's."""
    first, second = ((each / each[-1].clamp(min=1e-30)).clamp(1, 1e12) for each in (of_weight, of_embedding))
    generator = torch.Generator().manual_seed(len(first))  # torch's own is left alone.
    uniform = torch.rand(len(first), dtype=first.dtype, device=first.device, generator=generator)
    return torch.stack([uniform, (first * second).sqrt(), of_weight, of_embedding])


def pack(weight: Tensor, has_head: bool, tolerances: tuple[float, ...]) -> Pack:
    quantized = _quantize(weight, rules.head(instruction_set()) if has_head else 0)
    result = Pack._make([*quantized, *[weight.new_empty(0)] * (len(Pack._fields) - len(quantized))])._replace(
        tolerances=weight.new_tensor(tolerances, dtype=torch.float32),
        counts=weight.new_zeros(len(COUNTED), 2, dtype=torch.int64),
    )
    if has_head:
        return result
    span, tiles = _layout(weight)[0], len(result.weight_centroids)
    whole_tiles = F.pad(weight, (0, 0, 0, tiles * span - len(weight))).reshape(tiles, span, -1)
    mean, distances = _distances(weight, tiles * span)
    return result._replace(
        transposed=whole_tiles.mT.contiguous().flatten(0, 1),
        priorities=_priorities(distances, distances),
        weight_mean=mean,
    )


def add_embedding(pack: Pack, embedding: Tensor, tied: bool) -> Pack:
    if not pack.priorities.numel():
        span = _layout(embedding)[0]
        head = (-(-len(embedding) // span) - len(pack.weight_centroids)) * span
        return Pack._make([*pack[:4], *(pack[:4] if tied else _quantize(embedding, head)), *pack[8:]])
    of_weight = pack.priorities[_WEIGHT_DISTANCES]
    mean, of_embedding = _distances(embedding, len(of_weight) - 1)
    return pack._replace(priorities=_priorities(of_weight, of_embedding), embedding_mean=mean)


def record_size(pack: Pack, width: int) -> int:
    """That of a `Record` or a `SampleRecord` in csrc/cpu/packed. The second holds an entry of 4 floats
    for a sixth of the words, or in float32, whose finer tolerance draws more, for a quarter."""
    if pack.priorities.numel():
        return pack.priorities.shape[1] // (4 if pack.weight_centroids.dtype == torch.float32 else 6) * 4
    return 2 * pack.weight_centroids.shape[0] + width + 1


def _fields(parts: list[Tensor] | tuple[Tensor, ...]) -> list[Matrix]:
    return [matrix(part) if part.numel() else None for part in parts]


def pack_fields(pack: Pack | None) -> list[Matrix]:
    return [None] * (len(Pack._fields) - 1) if pack is None else _fields(pack[:-1])


def count(pack: Pack | None, op: str, paths: tuple[int, int]) -> None:
    if pack is not None:  # Through numpy, since autograd objects to a change in a tensor that it has saved.
        pack.counts.numpy()[COUNTED.index(op)] += paths


def soft_embed(hidden: Tensor, tables: Tables, pack: Pack) -> tuple[Soft, Tensor]:
    soft = empty_soft(hidden, tables)
    record = soft.lse.new_empty(len(hidden), record_size(pack, tables.embedding.shape[1]))
    inputs = matrix(hidden), *table_fields(tables), *pack_fields(pack)
    paths = run("packed_embed", hidden.dtype, *inputs, *map(matrix, (*soft, record)))
    count(pack, "approximate_embedding", paths)
    return soft, record


def soft_embed_backward(
    hidden: Tensor, tables: Tables, pack: Pack, soft: Soft, record: Tensor, grad: Tensor
) -> Tensor:
    d_hidden = record.new_empty(hidden.shape)
    inputs = matrix(hidden), *table_fields(tables), *pack_fields(pack)
    paths = run("packed_embed_backward", hidden.dtype, *inputs, *map(matrix, (*soft, record, grad, d_hidden)))
    count(pack, "approximate_embedding", paths)
    return d_hidden.to(hidden.dtype)


def _projection(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, pack: Pack
) -> list[object]:
    return [matrix(hidden), *projection_fields(weight, bias, Options(scale)), *pack_fields(pack)]


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, pack: Pack
) -> tuple[Tensor, Tensor]:
    losses, d_hidden = (hidden.new_empty(shape, dtype=torch.float32) for shape in (len(hidden), hidden.shape))
    inputs = *_projection(hidden, weight, bias, 1.0, pack), record_size(pack, hidden.shape[1])
    paths = run("packed_loss", hidden.dtype, *inputs, *map(matrix, (target, losses, d_hidden)))
    count(pack, "cross_entropy", paths)
    return losses, d_hidden


def topk(hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int, pack: Pack) -> tuple[Tensor, Tensor]:
    chosen, inputs = choices(hidden, len(hidden), k), _projection(hidden, weight, bias, 1.0, pack)
    count(pack, "topk", run("packed_topk", hidden.dtype, *inputs, *map(matrix, chosen)))
    return chosen


def sample(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor, pack: Pack
) -> tuple[Tensor, Tensor]:
    chosen, inputs = choices(hidden, len(hidden)), _projection(hidden, weight, bias, scale, pack)
    count(pack, "sample", run("packed_sample", hidden.dtype, *inputs, *map(matrix, (uniform, *chosen))))
    return chosen
