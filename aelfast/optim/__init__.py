"""Optimising large tables at a cost that depends only on the rows that have a gradient."""

from aelfast.optim.gradients import clip_grad_norm_
from aelfast.optim.lazy_adam import LazyAdam

__all__ = ["LazyAdam", "clip_grad_norm_"]
