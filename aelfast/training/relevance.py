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
        self.common = generator.projection.bias.detach().argsort(descending=True, stable=True)[:COMMON_WORDS]

    def shortlist(self, parts: Sequence[Batch]) -> Tensor:
        """The commonest words and those of a batch's real pairs, in order. On a GPU, repeats become -1."""
        real = torch.cat([side.ids.flatten() for part in parts for side in part])
        words = torch.cat([self.common, real.to(self.common.device, non_blocking=True)])
        if words.is_cpu and parts[0].reply.places is None:
            return words.unique()
        words = words.sort().values  # Dropping the repeats would be a wait.
        return words.where(words != F.pad(words[:-1], (1, 0), value=-1), -1)

    def cosines(self, generated: Batch, words: Tensor) -> Tensor:
        """(B,): the matcher's cosine for each query and its generated reply.

        The gradient is straight-through: each word of a reply has that of the approximate embedding, in the
        matcher's table, of the softmax over `words` (K,) at its place. A word of -1 is none.
        """
        generator, table = self.generator, self.matcher.replies
        queries, inputs, targets = generator.look_up(generated)
        features = generator.teacher_force(inputs, generator.encode(queries, generated.query))
        weight, rows, bias = (
            each.index_select(0, words.clamp(min=0))
            for each in (generator.projection.weight, table, generator.projection.bias)
        )
        soft = approximate_embedding(features, weight, rows, bias.masked_fill(words < 0, -torch.inf)).float()
        soft = soft * ((targets.data != END) & (targets.data != PAD))[:, None]
        soft = pad(with_data(targets, soft)).sum(1)
        hard = F.embedding_bag(generated.reply.ids, table, mode="sum", padding_idx=PAD)
        replies = F.normalize(hard + (soft - soft.detach()))
        return (replies * self.matcher.encode_queries(generated.query.ids)).sum(1)
