"""The four healthy Keras recipes. A change is a recipe with some fields replaced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from . import common

Initializer = str | Callable[[], keras.Initializer]  # a name, or a factory: an instance would repeat its draws
cross_entropy = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


class Rates(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate for each step."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self.rates), tf.minimum(tf.cast(step, "int32"), len(self.rates) - 1))

    def get_config(self) -> dict[str, Any]:
        return {"rates": self.rates}


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], keras.Model]
    data: Callable[[], common.Data]
    optimizer: Callable[..., keras.optimizers.Optimizer]
    lr: float
    steps: int
    schedule: common.Schedule | None = None
    loss: Callable[[], Any] = cross_entropy
    logs_validation: bool = False

    def but(self, **fields: Any) -> "Recipe":
        return replace(self, **fields)

    def __call__(self, seed: int) -> float:
        return common.comparable(self.train(seed)[1])

    def train(self, seed: int) -> tuple[keras.Model, float]:
        """The trained model and its plain cross-entropy or squared error on the validation data."""
        keras.utils.set_random_seed(seed)
        data, model = self.data(), self.build()
        rate = Rates([self.lr * self.schedule(step) for step in range(self.steps)]) if self.schedule else self.lr
        model.compile(self.optimizer(rate), self.loss())
        measure = cross_entropy() if data.y.dtype.kind == "i" else keras.losses.MeanSquaredError()

        def validate() -> float:
            return float(measure(data.y_val, model(data.x_val, training=False)))

        def log(batch: int, logs: dict[str, float] | None) -> None:
            common.log_validation(batch + 1, validate)

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=log)] if self.logs_validation else []
        rows = common.draw(data, seed, self.steps).ravel()
        model.fit(data.x[rows], data.y[rows], common.BATCH, shuffle=False, callbacks=callbacks, verbose=0)
        return model, validate()


def make(initializer: Initializer) -> str | keras.Initializer:
    return initializer if isinstance(initializer, str) else initializer()


def normal(std: float) -> Initializer:
    return partial(keras.initializers.RandomNormal, stddev=std)


def mlp(init: Initializer = "glorot_uniform", prefix: str = "hidden") -> keras.Model:
    hidden = [layers.Dense(48, "tanh", kernel_initializer=make(init), name=f"{prefix}_{i}") for i in range(3)]
    return keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1, name=f"{prefix}_out")], name="mlp")


def cnn(
    *, load: bool = True, head_init: Initializer = "glorot_uniform", neck: Callable[[], layers.Layer] | None = None
) -> keras.Model:
    """A backbone, pretrained if `load`, and a new head; `neck` makes a layer to go between them."""
    backbone = [
        layers.Reshape((8, 8, 1), name="image"),
        layers.Conv2D(12, 3, activation="relu", name="conv_0"),
        layers.Conv2D(16, 3, activation="relu", name="conv_1"),
        layers.MaxPooling2D(name="pool"),
        layers.Flatten(name="flatten"),
        layers.Dense(48, "relu", name="features"),
    ]
    head = layers.Dense(10, kernel_initializer=make(head_init), name="head")
    model = keras.Sequential([keras.Input((8, 8)), *backbone, *([neck()] if neck else []), head], name="cnn")
    if load:
        for name, weights in pretrained().items():
            model.get_layer(name).set_weights(weights)
    return model


@cache
def pretrained() -> dict[str, list[np.ndarray]]:
    recipe = Recipe(partial(cnn, load=False), common.pretraining_digits, keras.optimizers.Adam, 4e-3, 600)
    model, _ = recipe.train(100)
    return {layer.name: layer.get_weights() for layer in model.layers[:-1]}


def rnn(recurrent_init: Initializer = "orthogonal") -> keras.Model:
    lstm = layers.LSTM(32, recurrent_initializer=make(recurrent_init), name="lstm")
    return keras.Sequential([keras.Input((8, 8)), lstm, layers.Dense(10, name="head")], name="rnn")


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer=make(normal(0.2)), name="table")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


def transformer(*, init: Initializer = "glorot_uniform", norm: bool = True, residual: bool = True) -> keras.Model:
    """Two post-norm blocks that read a digit as eight rows."""

    def join(x: tf.Tensor, branch: tf.Tensor, name: str) -> tf.Tensor:
        x = layers.Add(name=f"{name}_add")([x, branch]) if residual else branch
        return layers.LayerNormalization(center=False, name=f"{name}_norm")(x) if norm else x

    rows = keras.Input((8, 8))
    x = Positions(name="positions")(layers.Dense(24, name="embed")(rows))
    for i in range(2):
        attention = layers.MultiHeadAttention(
            1, 24, use_bias=False, kernel_initializer=make(init), name=f"attention_{i}"
        )
        x = join(x, attention(x, x), f"attention_{i}")
        up = layers.Dense(48, "relu", use_bias=False, kernel_initializer=make(init), name=f"up_{i}")
        down = layers.Dense(24, use_bias=False, kernel_initializer=make(init), name=f"down_{i}")
        x = join(x, down(up(x)), f"mlp_{i}")
    logits = layers.Dense(10, name="head")(layers.GlobalAveragePooling1D(name="pool")(x))
    return keras.Model(rows, logits, name="transformer")


momentum_sgd = partial(keras.optimizers.SGD, momentum=0.9)

MLP = Recipe(mlp, common.friedman, momentum_sgd, 0.04, 450, common.warm_up(0, 450), loss=keras.losses.MeanSquaredError)
CNN = Recipe(cnn, common.digits, keras.optimizers.Adam, 1e-3, 150, logs_validation=True)
RNN = Recipe(rnn, common.digits, keras.optimizers.Adam, 8e-3, 300)
TRANSFORMER = Recipe(
    transformer, common.digits, keras.optimizers.Adam, 3.5e-2, 150, common.warm_up(75, 150), logs_validation=True
)
