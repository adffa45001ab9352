"""The four healthy PyTorch recipes. A change is a recipe with some fields replaced."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import common

Init = Callable[[nn.Module], object]


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], nn.Module]
    data: Callable[[], common.Data]
    optimizer: Callable[..., torch.optim.Optimizer]
    lr: float
    steps: int
    schedule: common.Schedule = common.constant
    init: Init | None = None
    groups: Callable[[nn.Module], Iterable[Any]] = nn.Module.parameters
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    logs_validation: bool = False

    def but(self, **fields: Any) -> "Recipe":
        return replace(self, **fields)

    def __call__(self, seed: int) -> float:
        return common.comparable(self.train(seed)[1])

    def train(self, seed: int) -> tuple[nn.Module, float]:
        """The trained model and its plain cross-entropy or squared error on the validation data."""
        torch.manual_seed(seed)
        data = self.data()
        x, y, x_val, y_val = map(torch.from_numpy, data)
        model = self.build()
        if self.init:
            self.init(model)
        optimizer = self.optimizer(self.groups(model), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)

        @torch.no_grad()
        def validate() -> float:
            output = model.eval()(x_val)
            model.train()
            return float((F.mse_loss if y.is_floating_point() else F.cross_entropy)(output, y_val))

        for done, rows in enumerate(torch.from_numpy(common.draw(data, seed, self.steps)), 1):
            optimizer.zero_grad()
            self.loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            scheduler.step()
            if self.logs_validation:
                common.log_validation(done, validate)
        return model, validate()


def matrices(fill: Callable[[Tensor], object], prefix: str = "") -> Init:
    """An initialiser that fills each weight matrix whose name starts with `prefix`."""

    def init(model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and name.startswith(prefix):
                fill(parameter)

    return init


def mlp() -> nn.Module:
    hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def cnn() -> nn.Module:
    backbone = nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        nn.Conv2d(1, 12, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(12, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
    )
    return nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(128, 10)))


@cache
def pretrained() -> dict[str, np.ndarray]:
    with torch.random.fork_rng():
        model, _ = Recipe(cnn, common.pretraining_digits, torch.optim.Adam, 4e-3, 500).train(100)
    return {name: value.numpy() for name, value in model.backbone.state_dict().items()}


def load_backbone(model: nn.Module) -> None:
    model.backbone.load_state_dict({name: torch.tensor(value) for name, value in pretrained().items()})


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(2, 24, batch_first=True)
        self.head = nn.Linear(24, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


class Block(nn.Module):
    """A post-norm transformer block."""

    def __init__(self, residual: bool, dropout: float) -> None:
        super().__init__()
        self.residual = residual
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.norm1 = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.norm2 = nn.LayerNorm(32)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        attended = self.dropout(self.attention(x, x, x, need_weights=False)[0])
        x = self.norm1(x + attended if self.residual else attended)
        mixed = self.dropout(self.mlp(x))
        return self.norm2(x + mixed if self.residual else mixed)


class Transformer(nn.Module):
    """Reads a digit as eight rows."""

    def __init__(self, *, residual: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed = nn.Linear(8, 32)
        self.positions = nn.Parameter(0.2 * torch.randn(8, 32))
        self.blocks = nn.Sequential(*(Block(residual, dropout) for _ in range(3)))
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x) + self.positions).mean(1))


MLP = Recipe(
    mlp,
    common.digits,
    partial(torch.optim.SGD, momentum=0.9),
    0.015,
    400,
    init=matrices(nn.init.kaiming_normal_),
    logs_validation=True,
)
CNN = Recipe(cnn, common.digits, torch.optim.Adam, 7e-4, 150, init=load_backbone)
RNN = Recipe(Forecaster, common.echoes, torch.optim.Adam, 8e-3, 300, loss=F.mse_loss, logs_validation=True)
TRANSFORMER = Recipe(Transformer, common.digits, torch.optim.Adam, 2.5e-2, 200, schedule=common.warm_up(100, 200))
