"""Xu et al.'s convolutional discriminator, and the baseline that Adver-REGS takes off its rewards."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.models.config import ModelConfig
from aelfast.models.sequences import places_of, within


class PooledConvolution(nn.Module):
    """ReLU and max-pooling of convolutions over a sequence cut or zero-padded to a fixed length.

    A window's response is a sum of one product per word in it, and zeros add nothing. So only real words
    are multiplied, and all the windows that lie wholly in the padding count as one response of zero.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.length = config.discriminator_length
        self.filters = config.filters
        self.convolutions = nn.ModuleList(
            nn.Conv1d(config.embedding_size, config.filters, window) for window in config.windows
        )

    def forward(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """The features (B, windows * filters) of `embedded` (B, T, D), read as zero past `lengths` (B,)."""
        lengths = lengths.clamp(max=self.length)
        rows, columns = places_of(within(lengths, embedded.shape[1]))
        words = embedded.flatten(0, 1).index_select(0, rows * embedded.shape[1] + columns)
        remaining = (lengths[rows] - columns)[:, None]
        pooled = []
        for taps, bias in self._taps(words):
            last_start = self.length - len(taps)
            response = taps[0]
            for offset, tap in enumerate(taps[1:], 1):
                response = response + tap.roll(-offset, 0) * (offset < remaining)
            response = response + _zero_if((columns <= last_start) & (remaining[:, 0] > 0), response)
            padding = _zero_if(lengths <= last_start, response).expand(-1, self.filters)
            if response.is_cpu:
                best = padding.scatter_reduce(0, rows[:, None].expand_as(response), response, "amax")
            else:  # Every place is there, and a scatter's atomic maxima would wait for each other.
                best = torch.cat([padding[:, None], response.unflatten(0, embedded.shape[:2])], 1).amax(1)
            pooled.append(best + bias)
        return torch.cat(pooled, dim=1).relu()

    def prefixes(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, windows * filters): at t, the features of the first t + 1 words, up to `lengths` (B,)."""
        steps = embedded.shape[1]
        kept = within(lengths, min(steps, self.length))
        places = places_of(kept)
        ends = torch.arange(kept.shape[1], device=kept.device)
        pooled = []
        for taps, bias in self._taps(embedded[places]):
            last_start = self.length - len(taps)
            blank = taps[0].new_zeros(*kept.shape, self.filters)
            best, response = _zero_if(ends < last_start, blank), blank
            for offset, tap in enumerate(taps):
                # At t, the window that starts at t - offset, with padding after t.
                response = response.roll(1, 1) + blank.index_put(places, tap)
                valid = response + _zero_if((ends >= offset) & (ends - offset <= last_start), blank)
                # Once a window is full, later words leave it as it is.
                best = torch.maximum(best, valid.cummax(1).values if offset == len(taps) - 1 else valid)
            pooled.append(best + bias)
        features = torch.cat(pooled, dim=2).relu()
        return features.index_select(1, torch.arange(steps, device=kept.device).clamp(max=self.length - 1))

    def _taps(self, words: Tensor) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        """Per convolution: the products (N, filters) of `words` (N, D) at each offset, and the bias."""
        weights = [layer.get_parameter("weight") for layer in self.convolutions]
        stacked = torch.cat([tap for weight in weights for tap in weight.unbind(2)])
        products = F.linear(words, stacked).split(self.filters, dim=1)
        for layer, weight in zip(self.convolutions, weights, strict=True):
            taps, products = products[: weight.shape[2]], products[weight.shape[2] :]
            yield taps, layer.get_parameter("bias")


def _zero_if(allowed: Tensor, like: Tensor) -> Tensor:
    """A column that is 0 where `allowed`, and elsewhere -inf, which no maximum picks."""
    return torch.where(allowed, 0.0, -torch.inf).to(like.dtype)[:, None]


class Discriminator(nn.Module):
    """The logit that a reply to a query is a person's."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.query_features = PooledConvolution(config)
        self.reply_features = PooledConvolution(config)
        size = 2 * len(config.windows) * config.filters
        self.head = nn.Sequential(
            nn.Linear(size, config.head_size), nn.ReLU(), nn.Linear(config.head_size, 1)
        )

    def forward(self, query_features: Tensor, reply_features: Tensor) -> Tensor:
        """Logits (...) from both sides' pooled features (..., windows * filters)."""
        logits = self.head(torch.cat([query_features, reply_features], dim=-1)).squeeze(-1)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def prefix_logits(self, query_features: Tensor, embedded: Tensor, lengths: Tensor) -> Tensor:
        """(B, T): at t, the logit of the first t + 1 words of `embedded` (B, T, D); zero past `lengths`."""
        replies = self.reply_features.prefixes(embedded, lengths)
        logits = self(query_features[:, None].expand_as(replies), replies)
        return logits * within(lengths, embedded.shape[1])


class Baseline(nn.Module):
    """The expected reward of the next word, from the generator's features before it."""

    def __init__(self, feature_size: int, head_size: int) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(feature_size, head_size), nn.ReLU(), nn.Linear(head_size, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Rewards (...) in 0..1 from `features` (..., F). No gradient reaches the generator."""
        return self.head(features.detach()).squeeze(-1).float().sigmoid()
