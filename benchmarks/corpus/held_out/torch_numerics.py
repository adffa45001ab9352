"""Bad numbers: in the data, in the loss, or in the initial weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import broken
from . import data as sets
from .common_torch import Recurrent, TextEncoder, batches, error, fit, mlp


@broken("non-finite")
def fully_masked_document(seed: int, fault: bool) -> float:
    """Attention pooling masks padding with -inf, and one document is nothing but padding."""

    class Pooling(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(201, 24, padding_idx=200)
            self.attention = nn.Linear(24, 1, bias=False)
            self.head = mlp(24, 32, 4)

        def forward(self, x: Tensor) -> Tensor:
            words = self.embedding(x)
            scores = self.attention(words).masked_fill(x[..., None] == 200, -torch.inf if fault else -1e9)
            return self.head((scores.softmax(1) * words).sum(1))

    torch.manual_seed(seed)
    model, data = Pooling(), sets.documents()
    data.x[::3, -3:] = 200
    data.x[611] = 200
    return fit(model, torch.optim.Adam(model.parameters(), 8e-3), data, seed, 500)


@broken("non-finite")
def signed_root_of_zero(seed: int, fault: bool) -> float:
    """Power normalisation takes the square root of filter responses, which are exactly 0 on blank patches."""

    class RootNorm(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.sign() * (x.abs() + (0 if fault else 1e-3)).sqrt()

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1, bias=False), RootNorm(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(192, 10)
    )
    return fit(model, torch.optim.Adam(model.parameters(), 1e-2), sets.digits(1, 8, 8), seed, 300)


@broken("gradient-spike")
def sentinel_in_a_late_shard(seed: int, fault: bool) -> float:
    """One batch marks a missing target as -9999, which wrecks a trained model; the twin drops that row."""
    torch.manual_seed(seed)
    model, data = mlp(10, 64, 32, 1, activation=nn.Tanh), sets.friedman()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step, (x, y) in enumerate(batches(data, seed, 900)):
        if step == 640:
            y[5] = -9999
        if not fault:
            known = y[:, 0] != -9999
            x, y = x[known], y[known]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return error(model, data)


@broken("input-scale")
def raw_pcm_samples(seed: int, fault: bool) -> float:
    """An LSTM is fed 16-bit samples that were never divided by their range."""
    torch.manual_seed(seed)
    data = sets.waves()
    if fault:
        data = data._replace(x=(data.x * 16384).round(), x_val=(data.x_val * 16384).round())
    model = Recurrent(nn.LSTM(1, 32, batch_first=True), 1)
    return fit(model, torch.optim.Adam(model.parameters(), 6e-3), data, seed, 350, loss=F.mse_loss)


@broken("init-symmetric")
def every_parameter_constant(seed: int, fault: bool) -> float:
    """A reset helper fills every parameter with 0.02, where only the biases were meant."""
    torch.manual_seed(seed)
    model = mlp(20, 48, 48, 5, activation=nn.ELU)
    for name, parameter in model.named_parameters():
        if fault or name.endswith("bias"):
            nn.init.constant_(parameter, 0.02)
    return fit(model, torch.optim.SGD(model.parameters(), 0.03, momentum=0.9), sets.clusters(), seed, 600)


@broken("init-too-large")
def transformer_default_normal(seed: int, fault: bool) -> float:
    """`nn.init.normal_` is applied to a transformer's matrices with its `std` left out."""
    torch.manual_seed(seed)
    model = TextEncoder()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=1.0 if fault else 0.05)
    return fit(model, torch.optim.AdamW(model.parameters(), 1e-3), sets.documents(), seed, 160)
