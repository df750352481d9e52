"""A plain PyTorch seq2seq that learns to copy words. seq2seq.patch moves it to aelfast."""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Seq2Seq(nn.Module):
    def __init__(self, words: int, width: int = 200) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, words)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The mean loss of `target` (B, T) given `source` (B, S). Word 0 starts a reply."""
        _, state = self.encoder(self.embedding(source))
        hidden, _ = self.decoder(self.embedding(F.pad(target[:, :-1], (1, 0))), state)
        hidden, target = hidden.flatten(0, 1), target.flatten()
        return F.cross_entropy(self.output(hidden), target)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="continued if it exists")
    parser.add_argument("--words", type=int, default=50_000)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Seq2Seq(args.words).to(device)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])

    frequencies = 1 / torch.arange(1, args.words, device=device)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        sentences = 1 + frequencies.multinomial(64 * 16, replacement=True).view(64, 16)
        loss = model(sentences, sentences)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(f"step {step}: loss {loss.item():.4f} in {time.perf_counter() - start:.3f} s")
    torch.save({"model": model.state_dict(), "optimiser": optimiser.state_dict()}, args.checkpoint)


if __name__ == "__main__":
    main()
