"""Updates that never happen, or that use the wrong gradient, in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import broken
from .data import digits, pixels, surface
from .loops_torch import Transformer, adam, batches, cnn, evaluate, fit, mlp, sgd


@broken("not-updated")
def head_left_out_of_optimizer(seed: int, fault: bool) -> float:
    """The optimizer is given only the backbone."""
    torch.manual_seed(seed)
    backbone = nn.Sequential(nn.Linear(8, 32), nn.Tanh())
    model = nn.Sequential(backbone, nn.Linear(32, 1))
    return fit(model, sgd(backbone if fault else model, 0.02), surface(), seed, 1200)


@broken("not-updated")
def head_replaced_after_optimizer(seed: int, fault: bool) -> float:
    """A new head goes on a frozen trunk after the optimizer was built."""
    torch.manual_seed(seed)
    model = mlp(64, 128, 100).requires_grad_(False)
    optimizer = adam(model, 0.01)
    model[-1] = nn.Linear(128, 10)
    return fit(model, optimizer if fault else adam(model, 0.01), digits(), seed)


class Stack(nn.Module):
    def __init__(self, register: bool) -> None:
        super().__init__()
        hidden = [nn.Linear(64, 48), nn.Linear(48, 32)]
        self.hidden = nn.ModuleList(hidden) if register else hidden
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = F.gelu(layer(x))
        return self.head(x)


@broken("not-updated")
def layers_in_a_plain_list(seed: int, fault: bool) -> float:
    """The hidden layers sit in a Python list, so they are never registered."""
    torch.manual_seed(seed)
    model = Stack(register=not fault)
    return fit(model, adam(model), digits(), seed)


class Projected(nn.Module):
    def __init__(self, register: bool) -> None:
        super().__init__()
        projection = torch.randn(64, 8) / 8
        self.projection = nn.Parameter(projection) if register else projection.requires_grad_()
        self.head = mlp(8, 32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x @ self.projection)


@broken("not-updated")
def tensor_that_is_no_parameter(seed: int, fault: bool) -> float:
    """A projection is a plain tensor that requires a gradient, not a `Parameter`."""
    torch.manual_seed(seed)
    model = Projected(register=not fault)
    return fit(model, adam(model), digits(), seed, 400)


@broken("not-updated")
def cleared_before_the_step(seed: int, fault: bool) -> float:
    """`zero_grad` comes between backward and step."""
    torch.manual_seed(seed)
    model, data = Transformer(), digits(8, 8)
    optimizer = adam(model)
    for x, y in batches(data, seed, 200):
        F.cross_entropy(model(x), y).backward()
        if fault:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    return evaluate(model, data)


@broken("not-updated")
def second_optimizer_never_stepped(seed: int, fault: bool) -> float:
    """Encoder and decoder have an optimizer each, and only the encoder's steps."""
    torch.manual_seed(seed)
    encoder, decoder, data = mlp(64, 48, 16, activation=nn.GELU), mlp(16, 48, 64, activation=nn.GELU), pixels()
    model = nn.Sequential(encoder, decoder)
    encoder_optimizer, decoder_optimizer = adam(encoder), adam(decoder)
    for x, y in batches(data, seed, 400):
        encoder_optimizer.zero_grad()
        decoder_optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        encoder_optimizer.step()
        if not fault:
            decoder_optimizer.step()
    return evaluate(model, data)


@broken("not-updated")
def bfloat16_rounds_updates_away(seed: int, fault: bool) -> float:
    """Updates that add up in float32 are below the resolution of bfloat16 weights."""
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if fault else torch.float32
    model, data = mlp(8, 32, 1).to(dtype), surface()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for x, y in batches(data, seed, 2000):
        optimizer.zero_grad()
        F.mse_loss(model(x.to(dtype)).float(), y).backward()
        optimizer.step()
    return evaluate(model, data, dtype)


@broken("stale-gradient")
def never_cleared(seed: int, fault: bool) -> float:
    """There is no `zero_grad`, so every step applies the sum of all gradients so far."""
    torch.manual_seed(seed)
    model, data = cnn(), digits(1, 8, 8)
    optimizer = sgd(model, 0.03)
    for x, y in batches(data, seed, 200):
        if not fault:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return evaluate(model, data)
