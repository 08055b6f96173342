"""A character-level transformer and its text, Python's own help topics. Other examples train it."""

from pydoc_data.topics import topics

import torch
from torch import nn

BATCH, CONTEXT, WIDTH = 8, 32, 48
TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.characters(text) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def batches(steps: int, size: int = BATCH) -> torch.Tensor:
    """Random pieces of the text. Each is one character longer than the context."""
    return TEXT[torch.randint(len(TEXT) - CONTEXT, (steps, size, 1)) + torch.arange(CONTEXT + 1)]


def loss_of(logits: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
