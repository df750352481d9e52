"""Every op and module as an nn.Module of one input (rows, 24), so that a test can cover them all."""

import pytest
import torch
from torch import nn

import aelfast

HIDDEN, WIDTH, WORDS = 24, 24, 301


class Subject(nn.Module):
    def __init__(self, kind, bias=True, tied=False, hidden=HIDDEN, words=WORDS):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        projection, embedding = nn.Linear(hidden, words, bias), nn.Embedding(words, hidden)
        if tied:
            projection.weight = embedding.weight
        loss = aelfast.nn.LinearCrossEntropyLoss(hidden, words, reduction="sum" if kind == "loss" else "none")
        loss.linear = projection
        self.inner = {
            "embedding": aelfast.nn.ApproximateEmbedding(projection, embedding),
            "decoder": aelfast.nn.AELDecoder(nn.GRUCell(hidden, hidden, bias), projection, embedding),
            "gru": aelfast.nn.GRU(hidden, hidden, bias=bias, batch_first=True, bidirectional=True),
            "attention": aelfast.nn.AttentionGRU(hidden, hidden, hidden, 5),
            "log_probs": projection,
            "topk": projection,
            "top_k sample": projection,
            "sample": projection,
        }.get(kind, loss)
        if kind == "gru":
            self.inner.defers_to_cudnn = False

    def forward(self, x):
        """Each row's result depends on that row alone. Only "loss" sums them."""
        inner, sequences = self.inner, torch.stack([x, x.flip(1), -x], 1)
        negative = (x < 0).sum(1)
        match self.kind:
            case "embedding":
                return inner(x)
            case "decoder":
                return inner(x, x.flip(1), 3, 2 + negative % 2)
            case "gru":
                return inner(sequences)[0]
            case "attention":
                return torch.cat(
                    inner(sequences, x, inner.prepare(sequences, 1 + negative % 3), 2 + negative % 2), 2
                )
            case "log_probs":
                found = aelfast.linear_log_probs(
                    x, inner.weight, negative, inner.bias, temperature=0.7, softcap=2
                )
                return torch.stack(found, 1)
            case "top_k sample":
                options = {"softcap": 20, "banned": negative[:, None] - 1, "top_k": 3, "top_p": 0.9}
                uniform = negative / (x.shape[1] + 1)
                return aelfast.linear_sample(x, inner.weight, inner.bias, uniform=uniform, **options)[0]
            case "topk":
                return aelfast.linear_topk(x, inner.weight, 2, inner.bias)[0]
            case "sample":
                return aelfast.linear_sample(
                    x, inner.weight, inner.bias, uniform=negative / (x.shape[1] + 1)
                )[0]
        return inner(x, negative)


KINDS = [
    "embedding",
    "loss",
    "losses",
    "log_probs",
    "topk",
    "sample",
    "top_k sample",
    "decoder",
    "gru",
    "attention",
]
every_kind = pytest.mark.parametrize("kind", KINDS)


def rows(count=5, device="cpu", dtype=torch.float32, hidden=HIDDEN):
    return (
        torch.randn(count, hidden, generator=torch.Generator().manual_seed(count))
        .to(device, dtype)
        .requires_grad_()
    )


def results(subject, x, call=None):
    """The output and every gradient."""
    output = subject(x) if call is None else call(x)
    return [output, *torch.autograd.grad(output.sin().sum(), [x, *subject.parameters()])]
