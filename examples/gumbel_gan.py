"""A text GAN on straight-through Gumbel-softmax, which never forms a rows × V tensor.

A GRU language model is trained by likelihood, and then against a CNN. The CNN reads the embeddings of words
that were really drawn, and its gradient reaches the GRU through the softmax behind each draw.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import aelfast

PAD, GO, END, UNK = range(4)
STEPS, BATCH, MOST_WORDS = 12, 64, 20_000


def read(path: Path) -> tuple[list[str], Tensor]:
    """The vocabulary, and the ids (N, STEPS) of the sentences that fit, with their end words."""
    lines = (line.lower().split() for line in path.read_text(encoding="utf-8-sig").splitlines())
    sentences = [words for words in lines if 0 < len(words) < STEPS]
    counts = Counter(word for words in sentences for word in words)
    vocabulary = ["", "", "", "<unk>", *(word for word, _ in counts.most_common(MOST_WORDS))]
    index = {word: number for number, word in enumerate(vocabulary)}
    rows = [[index.get(word, UNK) for word in words] + [END] for words in sentences]
    return vocabulary, torch.tensor([row + [PAD] * (STEPS - len(row)) for row in rows])


def likelihood_loss(generator: aelfast.nn.AELDecoder, ids: Tensor) -> Tensor:
    pairs = torch.stack([F.pad(ids[:, :-1], (1, 0), value=GO), ids], dim=2)
    packed = pack_padded_sequence(pairs, (ids != PAD).sum(1), batch_first=True, enforce_sorted=False)
    inputs = packed._replace(data=generator.embedding(packed.data[:, 0]))
    start = torch.zeros(len(ids), generator.cell.hidden_size)
    states, output = aelfast.nn.functional.gru(inputs, start, generator.cell)[0].data, generator.projection
    return aelfast.linear_cross_entropy(states, output.weight, packed.data[:, 1], linear_bias=output.bias)


def draw(generator: aelfast.nn.AELDecoder, count: int) -> aelfast.nn.Rollout:
    go = generator.embedding(torch.full((count,), GO))
    return generator.rollout(go, torch.zeros(count, generator.cell.hidden_size), STEPS)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(argv: list[str] | None = None) -> aelfast.nn.AELDecoder:
    parser = argparse.ArgumentParser(description="Train a Gumbel-softmax text GAN.")
    parser.add_argument("text", type=Path, help="one sentence a line")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--mle-steps", type=int, default=1000)
    parser.add_argument("--gan-steps", type=int, default=200)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    (vocabulary, sentences), width = read(args.text), args.width
    held_out, training = sentences.tensor_split([len(sentences) // 20])
    layers = nn.GRUCell(width, width), nn.Linear(width, len(vocabulary)), nn.Embedding(len(vocabulary), width)
    generator = aelfast.nn.AELDecoder(*layers, gumbel=True, straight_through=True, end_id=END)
    critic = nn.Sequential(
        nn.Conv1d(width, 128, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        nn.Linear(128, 1),
    )

    def batch() -> Tensor:
        return training[torch.randint(len(training), (BATCH,))]

    @torch.no_grad()
    def report(stage: str) -> None:
        print(f"after {stage}: held-out perplexity {likelihood_loss(generator, held_out).exp():.1f}")
        for words in draw(generator, 5).words.tolist():
            print("  " + " ".join(vocabulary[word] for word in words if word > END))

    optimizer = torch.optim.Adam(generator.parameters(), lr=0.01, fused=True)
    for _ in range(args.mle_steps):
        descend(optimizer, likelihood_loss(generator, batch()))
    report("likelihood")

    # The CNN reads the generator's embeddings, so only the cell may move.
    generator.projection.requires_grad_(False), generator.embedding.requires_grad_(False)
    optimizer = torch.optim.Adam(generator.cell.parameters(), lr=1e-4)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
    for step in range(args.gan_steps):
        ids, fake = batch(), draw(generator, BATCH).embeddings.mT
        real = (generator.embedding(ids) * (ids != PAD)[..., None]).mT
        margins = torch.cat([critic(real), -critic(fake.detach())])
        descend(critic_optimizer, F.softplus(-margins).mean())
        descend(optimizer, F.softplus(-critic(fake)).mean())
        if step % 50 == 0:
            print(f"step {step}: the discriminator's accuracy is {(margins > 0).float().mean():.2f}")
    report("the GAN")
    return generator


if __name__ == "__main__":
    main()
