import random

import torch
from hypothesis import strategies as st

from tests.accuracy import SHAPES

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 2**16)


def spread(**choices):
    """A value for each name, and a seed. Drawn one by one, Hypothesis's examples are mostly near-copies."""

    def draw(seed):
        chance = random.Random(seed)
        return {name: chance.choice(values) for name, values in choices.items()} | {"seed": seed}

    return SEEDS.map(draw)


# Sizes on both sides of every vector, group, tile and block boundary.
PROBLEMS = spread(
    rows=[1, 2, 5, 15, 16, 17, 33, 63, 65, 130, 257, 300],
    words=[2, 3, 17, 159, 161, 320, 481, 600, 1003],
    hidden=[7, 16, 31, 50, 64, 131, 200],
    width=[3, 16, 33, 65, 100, 300],
    shape=SHAPES,
    dtype=[torch.float32, torch.bfloat16, torch.float16],
)


def _column_slice(tensor):
    return torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]


def _transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


LAYOUTS = st.sampled_from([torch.Tensor.contiguous, _column_slice, _transposed, _every_other])
