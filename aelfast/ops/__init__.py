"""The registered autograd ops, one a file. Importing this registers all, as a saved program needs."""

from aelfast.ops import (  # noqa: F401
    approximate_embedding,
    linear,
    linear_cross_entropy,
    linear_log_probs,
    linear_sample,
    linear_topk,
    packed,
    rollout,
    scan,
)
