"""Adver-REGS (Li et al. 2017): REINFORCE, with a reward from the discriminator for every generation step."""

from functools import partial

import torch
from torch import Tensor

from aelfast.decoding.rollouts import complete_prefixes, sample_replies
from aelfast.models.discriminator import Baseline
from aelfast.models.sequences import within
from aelfast.text.batches import Batch, Tokens
from aelfast.training.cluster import Losses
from aelfast.training.stages.adversarial import Adversarial, discrimination
from aelfast.training.stages.base import Group, Phase, Totals
from aelfast.training.stages.likelihood import teacher_forced

# A batch has thousands of completions, whose embeddings are looked up this many at a time.
_CHUNK = 512


class Regs(Adversarial):
    """A step is several updates of the discriminator, then one of the policy, then a teacher-forced one."""

    name = "regs"

    @property
    def baseline(self) -> Baseline:
        assert self.networks.baseline is not None
        return self.networks.baseline

    def groups(self) -> dict[str, Group]:
        return super().groups() | {
            "baseline": Group(list(self.baseline.parameters()), self.config.regs.baseline_rate)
        }

    def judging(self) -> Phase:
        search = self.search if self.config.regs.beam_share else None
        return Phase(self.discriminator_loss, self.pairs, graph="judging", search=search)

    def phases(self, step: int) -> list[Phase]:
        settings, teaching = (
            self.config.regs,
            partial(teacher_forced, self.generator, output=self.decoder.output),
        )
        return [
            *[self.judging()] * settings.discriminator_steps,
            Phase(self.policy_loss, self.pairs, graph="policy" if settings.reward == "prefixes" else None),
            Phase(teaching, self.pairs, graph="teaching"),
        ]

    def policy_loss(self, batch: Batch, totals: Totals) -> Losses:
        sampled = Batch(batch.query, self.sample(batch.query))
        rewards = self.rewards(sampled)
        log_probs, features = self.generator.score(sampled, self.decoder.output)
        advantages = (rewards - self.baseline(features)) * within(sampled.reply.lengths, rewards.shape[1])
        # It shares an optimiser with the teacher-forced loss, whose gradient would drown it unweighted.
        policy = -(advantages.detach() * log_probs).sum() / totals.reply_tokens
        baseline = advantages.square().sum() / totals.reply_tokens
        reward = (rewards.sum(1) / sampled.reply.lengths).sum() / totals.pairs
        return {
            "loss": self.config.regs.policy_weight * policy + baseline,
            "generator_loss": policy,
            "baseline_loss": baseline,
            "reward": reward,
        }

    def discriminator_loss(self, batch: Batch, totals: Totals) -> Losses:
        """Samples alone are too like people's replies to tell apart. The beam's show what dullness is."""
        query, share = self.query_features(batch.query), self.config.regs.beam_share
        real, on_real = self.judged(query, batch.reply, 1.0)
        ways = (self.sample, 1 - share), (lambda queries: totals.searched or self.search(queries), share)
        negatives = [self.judged(query, answer(batch.query), part) for answer, part in ways if part]
        fake, on_fake = (torch.cat(each) for each in zip(*negatives, strict=True))
        return discrimination(real, fake, totals, (on_real, on_fake))

    def judged(self, query: Tensor, replies: Tokens, share: float) -> tuple[Tensor, Tensor]:
        """The logits (N,) of the replies or of their prefixes, and weights that give each reply `share`."""
        if self.config.regs.reward == "completions":
            logits = self.discriminator(query, self.reply_features(replies))
            return logits, torch.full_like(logits, share)
        # Li et al. draw one prefix of each reply. This is that draw's expectation.
        weights = share * within(replies.lengths, replies.ids.shape[1]) / replies.lengths[:, None]
        return self.prefix_logits(query, replies).flatten(), weights.flatten()

    @torch.no_grad()
    def rewards(self, sampled: Batch) -> Tensor:
        """(B, T): at t, the chance that a reply with these first t + 1 words is a person's; then 0."""
        settings, reply, query = self.config.regs, sampled.reply, self.query_features(sampled.query)
        if settings.reward == "prefixes":
            return self.prefix_logits(query, reply).sigmoid() * within(reply.lengths, reply.ids.shape[1])
        whole, rows, steps = complete_prefixes(
            self.generator,
            self.decoder.output,
            sampled,
            settings.completions,
            self.config.decoding.max_length,
        )
        chunks = map(Tokens, whole.ids.split(_CHUNK), whole.lengths.split(_CHUNK))
        judged = self.discriminator(
            query[rows], torch.cat([self.reply_features(c) for c in chunks])
        ).sigmoid()
        first = slice(None, None, settings.completions)
        means = judged.view(-1, settings.completions).mean(1)
        return means.new_zeros(reply.ids.shape).index_put((rows[first], steps[first]), means)

    def sample(self, queries: Tokens) -> Tokens:
        return sample_replies(self.generator, self.decoder.output, queries, self.config.decoding.max_length)

    def prefix_logits(self, query: Tensor, replies: Tokens) -> Tensor:
        return self.discriminator.prefix_logits(query, self.generator.embedding(replies.ids), replies.lengths)
