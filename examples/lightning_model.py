"""A language model under Lightning, on aelfast's GRU and loss, in mixed precision with a tied table."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import aelfast


class LanguageModel(L.LightningModule):
    def __init__(self, words: int, width: int = 200) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(words, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.gru = aelfast.nn.GRU(width, width, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        """The mean loss of each next word of `ids` (B, T)."""
        hidden, _ = self.gru(self.embedding(ids[:, :-1]))
        return aelfast.linear_cross_entropy(hidden.flatten(0, 1), self.embedding.weight, ids[:, 1:].flatten())

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(words: int = 50_000, steps: int = 50) -> L.Trainer:
    L.seed_everything(0)
    # Each sentence counts upwards from one of the first hundred words.
    sentences = torch.randint(100, (32 * steps, 1)) + torch.arange(16)
    trainer = L.Trainer(max_epochs=1, precision="bf16-mixed", logger=False, enable_checkpointing=False)
    trainer.fit(LanguageModel(words), DataLoader(sentences, batch_size=32))
    return trainer


if __name__ == "__main__":
    main()
