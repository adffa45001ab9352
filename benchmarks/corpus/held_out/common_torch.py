"""The plain PyTorch loop and building blocks that the cases share."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import data as sets


def batches(data: sets.Data, seed: int, steps: int, size: int = 32) -> Iterator[tuple[Tensor, Tensor]]:
    for x, y in sets.batches(data, seed, steps, size):
        yield torch.from_numpy(x), torch.from_numpy(y)


def predict(model: nn.Module, data: sets.Data) -> Tensor:
    model.eval()
    with torch.no_grad():
        return model(torch.from_numpy(data.x_val)).float()


def error(model: nn.Module, data: sets.Data) -> float:
    return sets.score(predict(model, data).numpy(), data.y_val)


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: sets.Data,
    seed: int,
    steps: int,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    size: int = 32,
    clip: float | None = None,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
) -> float:
    """Train, and return the validation error."""
    model.train()
    for x, y in batches(data, seed, steps, size):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return error(model, data)


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    """A classifier of 1x8x8 digits."""
    return nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(12, 24, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(384, 48),
        nn.ReLU(),
        nn.Linear(48, 10),
    )


class Recurrent(nn.Module):
    """A head on the last state of a batch-first recurrent layer."""

    def __init__(self, rnn: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.rnn = rnn
        self.head = nn.Linear(rnn.hidden_size, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


class TextEncoder(nn.Module):
    """A two-layer transformer that finds the topic of a document."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(200, 24)
        self.positions = nn.Parameter(0.02 * torch.randn(12, 24))
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(24, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions).mean(1))
