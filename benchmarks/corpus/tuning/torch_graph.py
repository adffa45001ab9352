"""Cut graphs and constant layers in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .. import broken
from .data import digits, surface
from .loops_torch import adam, cnn, fit, mlp, sgd


class RowReader(nn.Module):
    def __init__(self, detach: bool) -> None:
        super().__init__()
        self.detach = detach
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.gru(x)[0][:, -1]
        return self.head(features.detach() if self.detach else features)


@broken("disconnected")
def detached_features(seed: int, fault: bool) -> float:
    """A GRU's last state is detached before the head."""
    torch.manual_seed(seed)
    model = RowReader(detach=fault)
    return fit(model, adam(model, 0.01), digits(8, 8), seed, 200)


@broken("disconnected")
def loss_in_a_new_tensor(seed: int, fault: bool) -> float:
    """The loss's value is wrapped in a new tensor that requires a gradient."""

    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        value = F.cross_entropy(outputs, y)
        return torch.tensor(value.item(), requires_grad=True) if fault else value

    torch.manual_seed(seed)
    model = cnn()
    return fit(model, sgd(model, 0.03), digits(1, 8, 8), seed, 200, loss=loss)


@broken("disconnected", "zero-gradient")
def argmax_before_loss(seed: int, fault: bool) -> float:
    """The loss compares the predicted class with the label, and `requires_grad_` silences the error."""

    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        if fault:
            return F.mse_loss(outputs.argmax(1).float().requires_grad_(), y.float())
        return F.cross_entropy(outputs, y)

    torch.manual_seed(seed)
    model = mlp(64, 48, 10)
    return fit(model, adam(model), digits(), seed, loss=loss)


@broken("zero-gradient")
def round_before_loss(seed: int, fault: bool) -> float:
    """Predictions of a whole-number rating are rounded before the loss."""
    torch.manual_seed(seed)
    model = mlp(8, 32, 32, 1)
    data = surface().with_targets(lambda y: (2 * y).round())
    return fit(model, adam(model), data, seed, 500, loss=lambda out, y: F.mse_loss(out.round() if fault else out, y))


class Checkpointed(nn.Module):
    def __init__(self, reentrant: bool) -> None:
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Linear(64, 64).requires_grad_(False)
        self.body, self.head = mlp(64, 64, 16, activation=nn.GELU), nn.Linear(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(checkpoint(self.body, self.stem(x), use_reentrant=self.reentrant))


@broken("disconnected")
def reentrant_checkpoint_after_frozen_stem(seed: int, fault: bool) -> float:
    """Re-entrant checkpointing gets an input that needs no gradient, so its block gets none."""
    torch.manual_seed(seed)
    model = Checkpointed(reentrant=fault)
    return fit(model, adam(model), digits(), seed)


@broken("zero-gradient")
def norm_over_one_feature(seed: int, fault: bool) -> float:
    """A LayerNorm follows a regression's single output."""
    torch.manual_seed(seed)
    model = nn.Sequential(*mlp(8, 32, 32, 1), nn.LayerNorm(1) if fault else nn.Identity())
    return fit(model, adam(model), surface(), seed, 400)
