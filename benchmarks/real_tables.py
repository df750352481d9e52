"""Trains real tables at the papers' size, for the benchmarks and error measurements that depend on them.

    python -m benchmarks.real_tables SENTENCES.txt tables.safetensors

The model is a GRU language model over the 150,000 commonest strings between spaces, trained with the sampled
softmax. The file holds its tables and cell, and `state`: its hidden states after the first word of sentences
that it did not train on.
"""

import argparse
from collections import Counter
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from tqdm import trange

import aelfast
from aelfast import kernels
from benchmarks.inputs import Shape

SHAPE = Shape(256)
START, END = 0, 1


def main(source: Path, output: Path, steps: int) -> None:
    torch.manual_seed(0)
    sentences = [line.split() for line in source.read_text(encoding="utf-8").splitlines()]
    common = Counter(chain(*sentences)).most_common(SHAPE.words - 2)
    ids = {word: index for index, (word, _) in enumerate(common, 2)}
    counts = torch.tensor([1, len(sentences), *(count for _, count in common)])
    order = torch.randperm(len(sentences))

    embedding = nn.Embedding.from_pretrained(0.3 * torch.randn(len(counts), SHAPE.width), False, sparse=True)
    cell, projection = nn.GRUCell(SHAPE.width, SHAPE.hidden), nn.Linear(SHAPE.hidden, len(counts))
    projection.bias.data = (counts / counts.sum()).log()
    model = nn.ModuleDict({"embedding": embedding, "cell": cell, "projection": projection})
    criterion = aelfast.nn.SampledCrossEntropyLoss(projection, counts)
    optimizer = aelfast.optim.LazyAdam(model.parameters(), 3e-3)

    def read(step: int) -> tuple[PackedSequence, Tensor]:
        """A batch's states, and the words that follow them."""
        rows = order[(step * SHAPE.rows + torch.arange(SHAPE.rows)) % len(order)]
        known = [[START, *(ids[word] for word in sentences[row] if word in ids), END] for row in rows]
        pairs = pack_sequence([torch.tensor(words).unfold(0, 2, 1) for words in known], enforce_sorted=False)
        inputs = pairs._replace(data=embedding(pairs.data[:, 0]))
        return aelfast.nn.functional.gru(inputs, torch.zeros(SHAPE.rows, SHAPE.hidden), cell)[0], pairs.data[
            :, 1
        ]

    for step in (progress := trange(steps, mininterval=10)):
        with torch.autocast("cpu", enabled=kernels.precision("cpu") == torch.bfloat16):
            states, targets = read(step)
            loss = criterion(states.data, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), refresh=False)

    optimizer.catch_up()
    state = torch.cat([read(-step)[0].data[SHAPE.rows : 2 * SHAPE.rows] for step in range(1, 5)]).detach()
    save_file({"state": state, **model.state_dict()}, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    main(**vars(parser.parse_args()))
