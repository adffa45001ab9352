"""Changes to the PyTorch recipes on which the rules may be tuned."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from . import GRADIENT, HARMLESS, INIT, LR, Change, Subject, common
from .torch_recipes import CNN, MLP, RNN, TRANSFORMER, Forecaster, Init, Transformer, matrices, pretrained


def hot_backbone(model: nn.Module) -> list[dict[str, Any]]:
    """The backbone's group has 7e-1 where 7e-4 was meant."""
    return [{"params": model.head.parameters()}, {"params": model.backbone.parameters(), "lr": 7e-1}]


class Truncated(Forecaster):
    """The state is detached just before the last time step."""

    def forward(self, x: Tensor) -> Tensor:
        _, state = self.gru(x[:, :-1])
        return self.head(self.gru(x[:, -1:], state.detach())[0][:, -1])


def normal(std: float, prefix: str = "") -> Init:
    return matrices(partial(nn.init.normal_, std=std), prefix)


SUBJECTS = [
    Subject(
        "torch-mlp",
        "torch",
        MLP,
        [
            Change("loss-summed", MLP.but(loss=partial(F.cross_entropy, reduction="sum")), LR),
            Change("init-small", MLP.but(init=normal(0.02)), INIT),
            Change("rate-low-and-init-large", MLP.but(lr=2e-4, init=normal(0.45)), LR | INIT),
            Change("new-seed", MLP, HARMLESS),
            Change("label-smoothing", MLP.but(loss=partial(F.cross_entropy, label_smoothing=0.1)), HARMLESS),
        ],
    ),
    Subject(
        "torch-cnn",
        "torch",
        CNN,
        [
            Change("pretrained-not-loaded", CNN.but(init=None), INIT),
            Change("backbone-rate-high", CNN.but(groups=hot_backbone), LR),
            Change("rate-low", CNN.but(lr=7e-5), LR),
            Change("rate-better", CNN.but(lr=1.5e-3), HARMLESS),
            Change("noisier-data", CNN.but(data=partial(common.digits, 0.3)), HARMLESS),
        ],
        pretrained,
    ),
    Subject(
        "torch-rnn",
        "torch",
        RNN,
        [
            Change("rate-high", RNN.but(lr=0.4), LR),
            Change("state-detached", RNN.but(build=Truncated), GRADIENT),
            Change("absolute-error-loss", RNN.but(loss=F.l1_loss), HARMLESS),
            Change("longer", RNN.but(steps=500), HARMLESS),
        ],
    ),
    Subject(
        "torch-transformer",
        "torch",
        TRANSFORMER,
        [
            Change("warm-up-lost", TRANSFORMER.but(schedule=common.warm_up(0, 200)), LR),
            Change("residuals-removed", TRANSFORMER.but(build=partial(Transformer, residual=False)), GRADIENT),
            Change("blocks-init-large", TRANSFORMER.but(init=normal(1.0, "blocks")), INIT),
            Change("dropout", TRANSFORMER.but(build=partial(Transformer, dropout=0.15)), HARMLESS),
            Change("shorter", TRANSFORMER.but(steps=150), HARMLESS),
        ],
    ),
]
