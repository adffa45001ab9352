"""The models and the plain training loop that the PyTorch cases share."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .data import Data, score


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for n_in, n_out in pairwise(widths) for layer in (nn.Linear(n_in, n_out), activation())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    """A classifier of 1x8x8 images."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def linears(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


class Recurrent(nn.Module):
    """Reads a sequence and classifies its last state."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(rnn.hidden_size, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


class Transformer(nn.Module):
    """Classifies an 8x8 image read as 8 rows."""

    def __init__(self, depth: int = 1) -> None:
        super().__init__()
        self.embed = nn.Linear(8, 32)
        self.position = nn.Parameter(0.3 * torch.randn(8, 32))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True) for _ in range(depth))
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x) + self.position).mean(1))


class Adapter(nn.Module):
    """A frozen linear layer plus a low-rank update whose second factor starts at zero."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def adam(model: nn.Module, lr: float = 3e-3) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr)


def sgd(model: nn.Module, lr: float = 0.05) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9)


def batches(data: Data, seed: int, steps: int, size: int = 32) -> Iterator[tuple[Tensor, Tensor]]:
    for x, y in data.batches(seed, steps, size):
        yield torch.from_numpy(x), torch.from_numpy(y)


def usual_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets) if targets.is_floating_point() else F.cross_entropy(outputs, targets)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, data: Data, dtype: torch.dtype | None = None) -> float:
    model.eval()
    return score(model(torch.tensor(data.test_x, dtype=dtype)).float().numpy(), data.test_y)


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Data,
    seed: int,
    steps: int = 300,
    size: int = 32,
    loss: Callable[[Tensor, Tensor], Tensor] = usual_loss,
    schedule: torch.optim.lr_scheduler.LRScheduler | None = None,
) -> float:
    """Train, and return the error on the test set."""
    model.train()
    for x, y in batches(data, seed, steps, size):
        descend(optimizer, loss(model(x), y))
        if schedule:
            schedule.step()
    return evaluate(model, data)
