"""Sound gradients that the loop or the optimizer puts to bad use."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import broken
from . import data as sets
from .common_torch import TextEncoder, batches, cnn, error, fit, mlp, predict


@broken("lr-too-high")
def transformer_at_an_sgd_rate(seed: int, fault: bool) -> float:
    """The optimizer was switched to Adam and the rate of 0.2 was kept."""
    torch.manual_seed(seed)
    model = TextEncoder()
    return fit(model, torch.optim.Adam(model.parameters(), 0.2 if fault else 5e-3), sets.documents(), seed, 180)


@broken("not-updated")
def blocks_in_a_plain_dict(seed: int, fault: bool) -> float:
    """The hidden layers live in a dict, not a ModuleDict, so the optimizer never sees them."""

    class Regressor(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            stages = {"expand": nn.Linear(10, 40), "mix": nn.Linear(40, 40), "reduce": nn.Linear(40, 12)}
            self.stages = stages if fault else nn.ModuleDict(stages)
            self.head = nn.Linear(12, 1)

        def forward(self, x: Tensor) -> Tensor:
            for stage in self.stages.values():
                x = F.leaky_relu(stage(x))
            return self.head(x)

    torch.manual_seed(seed)
    model = Regressor()
    return fit(model, torch.optim.Adam(model.parameters(), 3e-3), sets.friedman(), seed, 700, loss=F.mse_loss)


@broken("not-updated")
def pure_bfloat16_sgd(seed: int, fault: bool) -> float:
    """The whole model is cast to bfloat16, where small SGD updates round away; the twin keeps float32."""
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if fault else torch.float32
    model, data = mlp(20, 32, 5, activation=nn.Tanh).to(dtype), sets.clusters()
    optimizer = torch.optim.SGD(model.parameters(), 2e-3)
    for x, y in batches(data, seed, 3000, 64):
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(dtype)).float(), y).backward()
        optimizer.step()
    return float(F.cross_entropy(predict(model.float(), data), torch.from_numpy(data.y_val)))


@broken("stale-gradient")
def cleared_once_an_epoch(seed: int, fault: bool) -> float:
    """`zero_grad` sits in the epoch loop, one indent too far out."""
    torch.manual_seed(seed)
    model, data = cnn(), sets.digits(1, 8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    for epoch in range(3):
        optimizer.zero_grad()
        for x, y in batches(data, 10 * seed + epoch, 90, 16):
            if not fault:
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return error(model, data)


@broken("over-clipped")
def clipped_before_unscaling(seed: int, fault: bool) -> float:
    """Gradients are clipped to 1 while they still carry the loss scale."""
    torch.manual_seed(seed)
    model, data = mlp(20, 64, 64, 5), sets.clusters()
    optimizer = torch.optim.SGD(model.parameters(), 0.04, momentum=0.9, nesterov=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**13)
    for x, y in batches(data, seed, 450):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if not fault:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return error(model, data)


@broken("weight-collapse")
def adamw_decay_given_to_adam(seed: int, fault: bool) -> float:
    """A decay of 0.1, chosen for AdamW, is passed to Adam, which adds it to the gradient."""
    torch.manual_seed(seed)
    model = cnn()
    optimizer = (torch.optim.Adam if fault else torch.optim.AdamW)(model.parameters(), 2e-3, weight_decay=0.1)
    return fit(model, optimizer, sets.digits(1, 8, 8), seed, 350)


@broken("weights-reset")
def initialised_after_resuming(seed: int, fault: bool) -> float:
    """A second phase loads the first one's checkpoint and then runs the initialiser over it."""

    def initialise(module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)

    torch.manual_seed(seed)
    model, data = mlp(20, 56, 28, 5).apply(initialise), sets.clusters()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    fit(model, optimizer, data, seed, 400)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "phase1.pt"
        torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path))
    if fault:
        model.apply(initialise)
    optimizer.param_groups[0]["lr"] = 5e-4
    return fit(model, optimizer, data, seed + 1, 150)
