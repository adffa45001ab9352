"""The founding cases in PyTorch."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import broken
from .data import blurred, digits, pixels, volumes
from .loops_torch import adam, batches, descend, fit, linears, mlp


class ChannelMax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.max(dim=1, keepdim=True).values


class ConvLSTM(nn.Module):
    def __init__(self, pool: bool) -> None:
        super().__init__()
        width, after = (1, ChannelMax) if pool else (1000, nn.Identity)
        self.features = nn.Sequential(
            nn.Conv1d(2, 1000, 1), nn.ELU(), after(), nn.Conv1d(width, 1000, 1), nn.ELU(), after()
        )
        self.lstm, self.head = nn.LSTM(width, 16, batch_first=True), nn.Linear(16, 4)
        for convolution in self.features[::3]:
            nn.init.xavier_uniform_(convolution.weight)
            nn.init.zeros_(convolution.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.features(x.mT).mT)[0][:, -1])


@broken("gradient-bottleneck")
def case_a_max_over_channels(seed: int, fault: bool) -> float:
    """A max over 1,000 channels follows each convolution; the twin keeps the channels."""
    torch.manual_seed(seed)
    model = ConvLSTM(pool=fault)
    x, y = torch.arange(1.0, 9.0).reshape(1, 4, 2).repeat(2, 1, 1), torch.tensor([1, 1])
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(100):
        loss = F.cross_entropy(model(x), y)
        descend(optimizer, loss)
    return loss.item()


@broken("init-symmetric")
def case_b_zero_kernel_applied_twice(seed: int, fault: bool) -> float:
    """A bare kernel of zeros is applied twice in a row; the twin applies it once."""
    kernel = torch.zeros(1, 1, 3, 3, requires_grad=True)
    optimizer = torch.optim.SGD([kernel], 0.02)
    for x, y in batches(blurred(), seed, 100):
        output = F.conv2d(x[:, None], kernel, padding=1)
        if fault:
            output = F.conv2d(output, kernel, padding=1)
        loss = F.mse_loss(output[:, 0], y)
        descend(optimizer, loss)
    return loss.item()


class PairScorer(nn.Module):
    def __init__(self, tanh: bool, softmax: bool) -> None:
        super().__init__()
        self.scorer = nn.Sequential(*mlp(12, 64, 64, 64, 1), nn.Tanh() if tanh else nn.Identity())
        self.normalise = nn.Softmax(dim=1) if softmax else nn.Identity()
        self.encoder, self.decoder, self.gate = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, left: Tensor, right: Tensor, side: Tensor) -> Tensor:
        pairs = torch.broadcast_tensors(left[:, None], right[None], side.detach()[:, None])
        return self.normalise(self.scorer(torch.cat(pairs, -1))[..., 0])


def match_pairs(model: PairScorer, lr: float) -> float:
    optimizer, losses = adam(model, lr), []
    for _ in range(300):
        left, side = torch.randn(2, 8, 4)
        loss = F.cross_entropy(model(left, left + 0.3 * torch.randn(8, 4), side), torch.arange(8))
        descend(optimizer, loss)
        losses.append(loss.item())
    return float(np.mean(losses[-20:]))


@broken("lr-too-high")
def case_d_pair_scorer(seed: int, fault: bool) -> float:
    """Adam at 0.1 pins the final tanh, behind a needless softmax; the twin has neither, and 0.001."""
    torch.manual_seed(seed)
    return match_pairs(PairScorer(tanh=fault, softmax=fault), 0.1 if fault else 1e-3)


@broken("squashed-logits")
def case_d_pair_scorer_at_a_sound_rate(seed: int, fault: bool) -> float:
    """At 0.001, what is left is the softmax before cross-entropy."""
    torch.manual_seed(seed)
    return match_pairs(PairScorer(tanh=True, softmax=fault), 1e-3)


@broken("init-too-large")
def case_e_unit_variance_conv3d(seed: int, fault: bool) -> float:
    """Every weight of a deep 3-D convolutional network is drawn at standard deviation 1."""
    torch.manual_seed(seed)
    stack = [layer for n_in in (1, 8, 8, 8, 8) for layer in (nn.Conv3d(n_in, 8, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*stack, nn.Flatten(), nn.Linear(512, 3))
    for layer in (*stack[::2], model[-1]):
        nn.init.normal_(layer.weight, std=1.0 if fault else (2 / layer.weight[0].numel()) ** 0.5)
    data = volumes().with_inputs(lambda x: np.moveaxis(x, -1, 1))
    return fit(model, adam(model, 2e-3), data, seed, 100, size=8)


@broken("weights-reset")
def case_f_initialised_after_restore(seed: int, fault: bool) -> float:
    """A checkpoint is loaded, then the initialiser runs over it."""
    torch.manual_seed(seed)
    data, first = digits(), mlp(64, 64, 32, 10)
    fit(first, adam(first), data, seed)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        torch.save(first.state_dict(), path)
        model = mlp(64, 64, 32, 10)
        model.load_state_dict(torch.load(path))
    if fault:
        for layer in linears(model):
            layer.reset_parameters()
    return fit(model, adam(model, 1e-3), data, seed + 1, 100)


@broken("stale-gradient")
def case_h_gradient_computed_once(seed: int, fault: bool) -> float:
    """The gradient, 8.0, is computed before the loop that applies it."""
    weight = torch.tensor(5.0, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.02)
    for step in range(100):
        if step == 0 or not fault:
            optimizer.zero_grad()
            ((weight - 1) ** 2).backward()
        optimizer.step()
    return (weight.item() - 1) ** 2


class Binarizer(nn.Module):
    def __init__(self, straight_through: bool) -> None:
        super().__init__()
        self.straight_through = straight_through

    def forward(self, x: Tensor) -> Tensor:
        bits = 2 * (x > 0).float() - 1
        return x + (bits - x).detach() if self.straight_through else bits


@broken("zero-gradient", "disconnected")
def case_i_hard_binarizer(seed: int, fault: bool) -> float:
    """An autoencoder's code is thresholded; the twin uses a straight-through estimator."""
    torch.manual_seed(seed)
    encoder = nn.Sequential(*mlp(64, 64, 16), nn.BatchNorm1d(16), nn.Tanh())
    model = nn.Sequential(encoder, Binarizer(straight_through=not fault), mlp(16, 64, 64))
    return fit(model, adam(model), pixels(), seed, 600)
