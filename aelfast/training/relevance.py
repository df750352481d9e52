"""The matcher's judgement of a generator's own replies, made differentiable by approximate embeddings."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.models import Generator
from aelfast.models.matcher import Matcher
from aelfast.models.sequences import pad, with_data
from aelfast.ops.approximate_embedding import approximate_embedding
from aelfast.text.batches import Batch
from aelfast.text.vocabulary import END, PAD

COMMON_WORDS = 2048


class Relevance:
    """For a `generator` whose tables are frozen, and a frozen `matcher`."""

    def __init__(self, generator: Generator, matcher: Matcher) -> None:
        self.generator, self.matcher = generator, matcher
        self.common = (
            generator.projection.bias.detach().argsort(descending=True, stable=True)[:COMMON_WORDS].cpu()
        )

    def shortlist(self, parts: Sequence[Batch]) -> Tensor:
        """The commonest words and those of a batch's real pairs, which are on the host."""
        words = torch.cat([self.common, *(side.ids.flatten() for part in parts for side in part)]).unique()
        return words.to(self.matcher.replies.device, non_blocking=True)

    def cosines(self, generated: Batch, words: Tensor) -> Tensor:
        """(B,): the matcher's cosine for each query and its generated reply.

        The gradient is straight-through: each word of a reply has that of the approximate embedding, in the
        matcher's table, of the softmax over `words` (K,) at its place.
        """
        generator, table = self.generator, self.matcher.replies
        queries, inputs, targets = generator.look_up(generated)
        features = generator.teacher_force(inputs, generator.encode(queries, generated.query))
        tables = (
            each.index_select(0, words)
            for each in (generator.projection.weight, table, generator.projection.bias)
        )
        soft = approximate_embedding(features, *tables).float() * (targets.data != END)[:, None]
        soft = pad(with_data(targets, soft)).sum(1)
        hard = F.embedding_bag(generated.reply.ids, table, mode="sum", padding_idx=PAD)
        replies = F.normalize(hard + (soft - soft.detach()))
        return (replies * self.matcher.encode_queries(generated.query.ids)).sum(1)
