"""The rival that a user would pick: the same model on torch's nn.AdaptiveLogSoftmaxWithLoss.

It gets our corpus, batches, GRU, allocator settings and schedule, a sparse Adam on its embedding, and a head
bias at the words' frequencies. Validations before the last are left out of its time.
"""

import argparse
import json
import time

from aelfast.process import tune_allocator

tune_allocator()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

from aelfast import kernels  # noqa: E402
from aelfast.models.seq2seq import Seq2Seq  # noqa: E402
from aelfast.optim import clip_grad_norm_  # noqa: E402
from aelfast.text.corpus import prepare  # noqa: E402
from aelfast.text.readers import ReadOptions  # noqa: E402
from aelfast.training.recipe import resolve  # noqa: E402

POINTS = 8


def main(args: argparse.Namespace) -> None:
    config = resolve("seq2seq", {"text.min_count": args.min_count})
    corpus = prepare([args.train], [args.valid], [], config.text, ReadOptions(), 0)
    torch.manual_seed(args.seed)
    words, size = len(corpus.codec), config.mle.batch_size
    model = Seq2Seq(config.model, words)
    del model.projection
    model.embedding.sparse = True
    output = nn.AdaptiveLogSoftmaxWithLoss(
        config.model.hidden_size, words, args.cutoffs, args.div_value, head_bias=True
    )
    head, *clusters = (torch.as_tensor(corpus.train.reply_counts()) + 0.1).tensor_split(args.cutoffs)
    counts = torch.cat([head, torch.stack([cluster.sum() for cluster in clusters])])
    output.head.bias.data = (counts / counts.sum()).log().float()
    parameters = [*model.parameters(), *output.parameters()]
    optimizers = [
        torch.optim.SparseAdam(parameters[:1], args.rate),
        torch.optim.Adam(parameters[1:], args.rate, fused=True),
    ]

    def log_probs(batch: object) -> Tensor:
        with torch.autocast("cpu", enabled=kernels.precision("cpu") == torch.bfloat16):
            words, inputs, targets = model.look_up(batch)
            features = model.teacher_force(inputs, model.encode(words, batch.query))
            return output(features, targets.data).output.float()

    @torch.no_grad()
    def perplexity() -> float:
        parts = np.array_split(np.arange(len(corpus.valid)), -(-len(corpus.valid) // size))
        return (-torch.cat([log_probs(corpus.valid.batch(rows)) for rows in parts]).mean()).exp().item()

    curve, unpaid = [], 0.0
    for step in range(args.steps):
        (-log_probs(corpus.train.batch(corpus.train.indices(step, size, args.seed))).mean()).backward()
        clip_grad_norm_(parameters, config.mle.clip)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = args.rate * min(1, (1 - step / args.steps) / config.mle.decay)
            optimizer.step()
            optimizer.zero_grad()
        if (step + 1) * POINTS // args.steps > step * POINTS // args.steps:
            started, score = time.process_time(), perplexity()
            curve.append((time.process_time() - unpaid, score))
            unpaid += time.process_time() - started
    print(json.dumps(curve))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--cutoffs", type=int, nargs="+", required=True)
    parser.add_argument("--div-value", type=float, default=4.0)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--min-count", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
