"""NaNs and infinities in PyTorch, each with another birthplace."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import broken
from .data import digits, score, surface
from .loops_torch import adam, batches, descend, evaluate, fit, mlp


@broken("non-finite")
def log_of_zero(seed: int, fault: bool) -> float:
    """Born in the loss: a hand-written binary cross-entropy meets a probability of exactly 1."""

    def loss(logits: Tensor, y: Tensor) -> Tensor:
        targets = F.one_hot(y, 10).float()
        if not fault:
            return F.binary_cross_entropy_with_logits(logits, targets)
        p = logits.sigmoid()
        return -(targets * p.log() + (1 - targets) * (1 - p).log()).mean()

    torch.manual_seed(seed)
    model = mlp(64, 96, 96, 10, activation=nn.GELU)
    return fit(model, adam(model, 0.01), digits(), seed, 700, loss=loss)


@broken("non-finite")
def sqrt_of_zero(seed: int, fault: bool) -> float:
    """Born in the loss's backward: a contrastive loss takes the root of each sample's distance to itself."""

    def loss(points: Tensor, y: Tensor) -> Tensor:
        squared = (points[:, None] - points[None]).square().sum(-1)
        distance = (squared if fault else squared + 1e-8).sqrt()
        return torch.where(y[:, None] == y[None], distance, F.relu(2 - distance)).square().mean()

    torch.manual_seed(seed)
    model, data = mlp(64, 64, 10), digits()
    optimizer = adam(model)
    for x, y in batches(data, seed, 300):
        descend(optimizer, loss(model(x), y))
    with torch.no_grad():
        known, unknown = model(torch.from_numpy(data.x)), model(torch.from_numpy(data.test_x))
        centres = torch.stack([known[data.y == label].mean(0) for label in range(10)])
        return score(-torch.cdist(unknown, centres).numpy(), data.test_y)


class ExpAttention(nn.Module):
    """Self-attention with a hand-written softmax, computed in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        weights = (x @ x.mT).to(self.dtype).exp()
        return (weights / weights.sum(-1, keepdim=True)).float() @ x


@broken("non-finite")
def float16_overflow(seed: int, fault: bool) -> float:
    """Born in one layer's forward: attention takes `exp` in float16, and its scores grow past 11."""
    torch.manual_seed(seed)
    attention = ExpAttention(torch.float16 if fault else torch.float32)
    model = nn.Sequential(nn.Linear(8, 16), attention, nn.Flatten(), nn.Linear(128, 10))
    return fit(model, adam(model, 0.01), digits(8, 8), seed, 400)


@broken("non-finite")
def adam_epsilon_in_float16(seed: int, fault: bool) -> float:
    """Born in the optimizer: Adam's epsilon and small squared gradients are both 0 in float16."""
    torch.manual_seed(seed)
    dtype = torch.float16 if fault else torch.float32
    model, data = mlp(8, 32, 32, 1).to(dtype), surface()
    optimizer = adam(model)
    for x, y in batches(data, seed, 300):
        descend(optimizer, F.mse_loss(model(x.to(dtype)).float(), y))
    return evaluate(model, data, dtype)
