"""Changes to the Keras recipes on which the rules may be tuned."""

from functools import partial

import keras

from . import CONFIG, GRADIENT, HARMLESS, INIT, LR, Change, Subject, common
from .tf_recipes import CNN, MLP, RNN, TRANSFORMER, cnn, mlp, normal, pretrained, rnn, transformer

dropout = partial(keras.layers.Dropout, 0.3, name="dropout")

SUBJECTS = [
    Subject(
        "tf-mlp",
        "tf",
        MLP,
        [
            Change("rate-low", MLP.but(lr=1e-3), LR),
            Change("init-large", MLP.but(build=partial(mlp, normal(1.5))), INIT),
            Change("absolute-error-loss", MLP.but(loss=keras.losses.MeanAbsoluteError), HARMLESS),
            Change("layers-renamed", MLP.but(build=partial(mlp, prefix="fc")), HARMLESS),
        ],
    ),
    Subject(
        "tf-cnn",
        "tf",
        CNN,
        [
            Change("rate-high", CNN.but(lr=0.15), LR),
            Change("rate-collapses", CNN.but(schedule=common.jump(40, 0.005)), LR, onset=40),
            Change("rate-low-and-not-loaded", CNN.but(lr=1e-4, build=partial(cnn, load=False)), LR | INIT),
            Change("head-init-smaller", CNN.but(build=partial(cnn, head_init=normal(0.05))), HARMLESS),
            Change("dropout", CNN.but(build=partial(cnn, neck=dropout)), CONFIG),
        ],
        pretrained,
    ),
    Subject(
        "tf-rnn",
        "tf",
        RNN,
        [
            Change("rate-jumps", RNN.but(schedule=common.jump(150, 100)), LR, onset=150),
            Change("recurrent-init-large", RNN.but(build=partial(rnn, normal(2.0))), INIT),
            Change("new-seed", RNN, HARMLESS),
            Change("rate-better", RNN.but(lr=1.3e-2), HARMLESS),
        ],
    ),
    Subject(
        "tf-transformer",
        "tf",
        TRANSFORMER,
        [
            Change("norms-removed", TRANSFORMER.but(build=partial(transformer, norm=False)), HARMLESS),
            Change("rate-high", TRANSFORMER.but(lr=0.6), LR),
            Change("blocks-init-large", TRANSFORMER.but(build=partial(transformer, init=normal(1.0))), INIT),
            Change(
                "weight-decay", TRANSFORMER.but(optimizer=partial(keras.optimizers.AdamW, weight_decay=0.1)), HARMLESS
            ),
            Change("residuals-removed", TRANSFORMER.but(build=partial(transformer, residual=False)), GRADIENT),
        ],
    ),
]
