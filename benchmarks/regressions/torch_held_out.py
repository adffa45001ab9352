"""Changes to the PyTorch recipes that are set aside. Never tune on them."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn

from . import HARMLESS, INIT, LR, Change, common
from .torch_recipes import CNN, MLP, RNN, TRANSFORMER, load_backbone, matrices, mlp


def wrapped_mlp() -> nn.Module:
    """The same layers, nested under new names."""
    *body, last = mlp()
    return nn.Sequential(OrderedDict(net=nn.Sequential(OrderedDict(features=nn.Sequential(*body), classifier=last))))


def unit_normal_head(model: nn.Module) -> None:
    """The backbone is loaded, and the new head is drawn at a standard deviation of 1."""
    load_backbone(model)
    nn.init.normal_(model.head.weight)


CHANGES = {
    "torch-mlp": [
        Change("rate-jumps", MLP.but(schedule=common.jump(220, 25)), LR, onset=220),
        Change("layers-wrapped", MLP.but(build=wrapped_mlp), HARMLESS),
    ],
    "torch-cnn": [
        Change("head-init-large", CNN.but(init=unit_normal_head), INIT),
        Change("rate-collapses", CNN.but(schedule=common.jump(25, 0.01)), LR, onset=25),
    ],
    "torch-rnn": [
        Change("init-positive-uniform", RNN.but(init=matrices(nn.init.uniform_, "gru")), INIT),
        Change(
            "rate-low-and-init-large", RNN.but(lr=5e-4, init=matrices(partial(nn.init.normal_, std=1.5))), LR | INIT
        ),
        Change("init-orthogonal", RNN.but(init=matrices(nn.init.orthogonal_, "gru.weight_hh")), HARMLESS),
    ],
    "torch-transformer": [
        Change("rate-low", TRANSFORMER.but(lr=2.5e-4), LR),
        Change("weight-decay", TRANSFORMER.but(optimizer=partial(torch.optim.AdamW, weight_decay=0.1)), HARMLESS),
    ],
}
