"""Tables that suit a pack's shortcut, and tables made to spoil it."""

import torch

HIDDEN, WIDTH = 40, 36
KINDS = [
    "long-tailed", "steep", "flat", "sharp", "shuffled", "spike", "tied", "clustered", "clustered far out",
    "loud tail", "quiet head", "shifted", "banned", "no bias",
]  # fmt: skip


def make_tables(kind, words, hidden=HIDDEN):
    """weight, embedding and bias, in no order."""
    torch.manual_seed(0)
    weight, embedding = torch.randn(words, hidden) * 3 / hidden**0.5, torch.randn(words, WIDTH)
    bias = -1.4 * torch.arange(1.0, words + 1).log()
    tail = slice(words // 2 if kind == "clustered far out" else 300, None)
    match kind:
        case "steep":
            bias *= 2
        case "flat":
            weight, bias = weight / 50, bias / 100
        case "sharp":
            weight *= 8
        case "shuffled":  # The frequencies hide in the weight, where sorting cannot find them.
            weight[:, 0], bias = bias[torch.randperm(words)] * 2, bias * 0
        case "spike":
            weight[[words // 3, words // 2, words - 1]] *= 25
        case "tied":
            embedding = weight[:, :WIDTH] * 2
        case "clustered" | "clustered far out":  # The light words' errors all point one way.
            cluster = torch.randint(4, (len(weight[tail]),))
            weight[tail], embedding[tail] = weight[cluster], 3 * embedding[cluster]
        case "loud tail":
            embedding[tail] *= 100
        case "quiet head":
            embedding[:2000] = 0
        case "shifted":
            weight, embedding = weight + 2, embedding + 5
        case "banned":
            bias[torch.rand(words) < 0.5] = -torch.inf
        case "no bias":
            bias *= 0
    order = torch.randperm(words)
    return weight[order], embedding[order], bias[order]
