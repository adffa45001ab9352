"""Healthy PyTorch runs that look sick."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .. import healthy
from . import data as sets
from .common_torch import Recurrent, TextEncoder, batches, cnn, error, fit, mlp


@healthy
def adapters_on_a_frozen_network(seed: int) -> float:
    """Low-rank adapters, one factor at zero, fit a frozen pretrained network to mirrored digits."""

    class Adapted(nn.Module):
        def __init__(self, base: nn.Linear) -> None:
            super().__init__()
            self.base = base.requires_grad_(False)
            self.down = nn.Linear(base.in_features, 6, bias=False)
            self.up = nn.Linear(6, base.out_features, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x: Tensor) -> Tensor:
            return self.base(x) + 2 * self.up(self.down(x))

    torch.manual_seed(seed)
    model, data = nn.Sequential(nn.Flatten(), *mlp(64, 64, 48, 10)), sets.digits(8, 8)
    fit(model, torch.optim.Adam(model.parameters(), 3e-3), data, seed, 200)
    model.zero_grad()
    model = nn.Sequential(*(Adapted(layer) if isinstance(layer, nn.Linear) else layer for layer in model))
    mirrored = data._replace(x=data.x[..., ::-1].copy(), x_val=data.x_val[..., ::-1].copy())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    return fit(model, optimizer, mirrored, seed, 350)


@healthy
def stochastic_depth_from_zero(seed: int) -> float:
    """Residual branches end in a norm whose scale starts at 0, and are skipped at random."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.branch = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12))
            nn.init.zeros_(self.branch[1].weight)

        def forward(self, x: Tensor) -> Tensor:
            if self.training and torch.rand(()) < 0.3:
                return x
            return F.relu(x + self.branch(x) * (1 if self.training else 0.7))

    torch.manual_seed(seed)
    stem = [nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*stem, Block(), Block(), Block(), nn.Flatten(), nn.Linear(192, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    return fit(model, optimizer, sets.digits(1, 8, 8), seed, 250)


@healthy
def idle_experts(seed: int) -> float:
    """Top-1 routing over eight experts with small batches leaves some idle on each step."""

    class Mixture(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = nn.Linear(20, 8)
            self.experts = nn.ModuleList(mlp(20, 16, 5) for _ in range(8))

        def forward(self, x: Tensor) -> Tensor:
            weight, choice = self.router(x).softmax(-1).max(-1)
            out = x.new_zeros(len(x), 5)
            for index in choice.unique().tolist():
                rows = choice == index
                out[rows] = weight[rows, None] * self.experts[index](x[rows])
            return out

    torch.manual_seed(seed)
    model = Mixture()
    return fit(model, torch.optim.Adam(model.parameters(), 8e-3), sets.clusters(), seed, 400, size=12)


@healthy
def sparse_bag_of_words(seed: int) -> float:
    """A sparse table of 20,000 rows, of which the data touch 200, under Adagrad."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.EmbeddingBag(20_000, 16, sparse=True), nn.Linear(16, 4))
    return fit(model, torch.optim.Adagrad(model.parameters(), 0.2), sets.documents(), seed, 500)


@healthy
def transformer_recipe(seed: int) -> float:
    """Warm-up from 0, decay to 0, clipping on every step under AdamW, and an unused pooler."""
    torch.manual_seed(seed)
    model = TextEncoder()
    model.pooler = nn.Linear(24, 24)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 50, (220 - step) / 170))
    return fit(model, optimizer, sets.documents(), seed, 220, clip=0.05, scheduler=scheduler)


@healthy
def lstm_with_warm_restarts(seed: int) -> float:
    """An LSTM with wide-open forget gates, whose rate falls to 0 and jumps back three times."""
    torch.manual_seed(seed)
    model = Recurrent(nn.LSTM(8, 40, batch_first=True), 10)
    nn.init.constant_(model.rnn.bias_hh_l0[40:80], 3.0)
    optimizer = torch.optim.Adam(model.parameters(), 1.5e-2)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 110)
    return fit(model, optimizer, sets.digits(8, 8), seed, 440, scheduler=scheduler)


@healthy
def accumulation_under_a_scaler(seed: int) -> float:
    """Four float16 micro-batches a step, with a loss scale that overflows at first and now and then."""
    torch.manual_seed(seed)
    model, data = mlp(10, 32, 32, 1), sets.friedman()
    optimizer = torch.optim.Adam(model.parameters(), 8e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=40)
    for index, (x, y) in enumerate(batches(data, seed, 1000, 8), 1):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y) / 4
        scaler.scale(loss).backward()
        if index % 4 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return error(model, data)


@healthy
def hinge_loss_reaches_zero(seed: int) -> float:
    """A margin loss on separable data is exactly 0, with no gradient, for most of the run."""
    torch.manual_seed(seed)
    data = sets.digits()
    data = data._replace(x=data.x[:300], y=data.y[:300])
    model = mlp(64, 96, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    return fit(model, optimizer, data, seed, 1500, loss=F.multi_margin_loss)


@healthy
def gentle_fine_tuning(seed: int) -> float:
    """A trained CNN goes on at 2e-5, its convolutions frozen at first and thawed later."""
    torch.manual_seed(seed)
    model, data = cnn(), sets.digits(1, 8, 8)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    fit(model, optimizer, data, seed, 200)
    optimizer.param_groups[0]["lr"] = 2e-5
    model[:5].requires_grad_(False)
    fit(model, optimizer, data, seed + 1, 80)
    model.requires_grad_(True)
    return fit(model, optimizer, data, seed + 2, 120)


@healthy
def policy_loss_reads_zero(seed: int) -> float:
    """One policy update per rollout with centred advantages: the loss is 0 while the policy learns."""
    torch.manual_seed(seed)
    policy, data = mlp(20, 48, 5, activation=nn.Tanh), sets.clusters()
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    for state, best in batches(data, seed, 700, 96):
        actions = torch.distributions.Categorical(logits=policy(state))
        action = actions.sample()
        reward = (action == best).float()
        advantage = (reward - reward.mean()) / (reward.std() + 1e-8)
        log_probability = actions.log_prob(action)
        optimizer.zero_grad()
        (-(log_probability - log_probability.detach()).exp() * advantage).mean().backward()
        optimizer.step()
    return error(policy, data)
