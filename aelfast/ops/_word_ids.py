"""The check that word ids lie in the vocabulary. On a GPU it does not make the host wait."""

import torch
from torch import Tensor

from aelfast.ops._registry import Op


def _checked_ids(ids: Tensor, words: int, ignore_index: int | None, name: str) -> Tensor:
    """A contiguous copy of int64 `ids`, with -1 for `ignore_index`."""
    ignored = None if ignore_index is None else ids == ignore_index
    counted = ids if ignored is None else ids.masked_fill(ignored, 0)
    inside = counted.clamp(0, words - 1)
    if ids.device.type != "cpu":
        torch._assert_async((inside == counted).all(), f"a {name} lies outside the vocabulary")
    elif not inside.equal(counted):
        raise IndexError(
            f"{name} {ids[inside != counted][0]} is out of bounds for a vocabulary of {words} words"
        )
    return (inside if ignored is None else inside.masked_fill_(ignored, -1)).contiguous()


checked_ids = Op(_checked_ids, lambda ids, *_: ids.new_empty(ids.shape))
