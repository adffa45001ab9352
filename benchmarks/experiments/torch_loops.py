"""Pieces of a training loop that the PyTorch experiments share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def scaled(model: nn.Module, factor: float) -> nn.Module:
    """Multiplies each weight matrix, as the default initialiser left it."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.mul_(factor)
    return model


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Loss, x: Tensor, y: Tensor, batch_size: int
) -> None:
    for rows in torch.randperm(len(x)).split(batch_size):
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> float:
    value = float(loss(model.eval()(x), y))
    model.train()
    return value
