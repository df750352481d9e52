"""A drop-in for torch.nn.LinearCrossEntropyLoss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.nn import layers
from aelfast.ops._checks import ArgumentError
from aelfast.ops.linear_cross_entropy import linear_cross_entropy


class LinearCrossEntropyLoss(nn.Module):
    """torch's arguments and state_dict. The table is `self.linear`: assign yours to it to share it.

    `options` tunes torch's chunking, and has no effect here.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
    ) -> None:
        super().__init__()
        if weight is not None and weight.shape != (num_classes,):
            raise ArgumentError(f"weight has shape {tuple(weight.shape)}, but num_classes is {num_classes}")
        if not 0 <= label_smoothing <= 1:
            raise ArgumentError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}")
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features, self.reduction = num_classes, out_features, reduction
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.linear = nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of input (..., H) against word ids (...)."""
        ignore_index = -100 if self.ignore_index is None else self.ignore_index
        # The sweep is over one vocabulary, with one target a row.
        sweeps = not (
            self.out_features
            or target.is_floating_point()
            or (self.weight is not None and self.label_smoothing)
        )
        if not (sweeps and layers.fusable(self.linear, nn.Linear)):
            logits = layers.logits(self.linear, input).reshape(-1, self.num_classes, *self.out_features)
            rows = target.reshape(-1, *logits.shape[1 if target.is_floating_point() else 2 :])
            loss = F.cross_entropy(
                logits,
                rows if target.is_floating_point() else rows.long(),
                None if self.weight is None else self.weight.to(logits.dtype),
                reduction=self.reduction,
                ignore_index=ignore_index,
                label_smoothing=self.label_smoothing,
            )
            return loss.reshape((*input.shape[:-1], *self.out_features)) if self.reduction == "none" else loss
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=ignore_index,
            label_smoothing=self.label_smoothing,
        )

    def extra_repr(self) -> str:
        names = "reduction", "ignore_index", "label_smoothing"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
