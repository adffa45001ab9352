"""The models and the plain training loops that the TensorFlow cases share."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from .data import Data, score

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def mlp(n_in: int, *widths: int, activation: str = "relu", **options: Any) -> keras.Sequential:
    hidden = [layers.Dense(width, activation, **options) for width in widths[:-1]]
    return keras.Sequential([keras.Input((n_in,)), *hidden, layers.Dense(widths[-1], **options)])


def usual_loss(data: Data) -> Loss:
    if data.y.dtype.kind == "i":
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return keras.losses.MeanSquaredError()


def evaluate(model: keras.Model, data: Data) -> float:
    return score(model(data.test_x, training=False).numpy(), data.test_y)


def fit(
    model: keras.Model, optimizer: keras.Optimizer, data: Data, epochs: int = 5, loss: Loss | str | None = None
) -> float:
    """Train with `Model.fit`, 46 steps an epoch, and return the error on the test set."""
    model.compile(optimizer, loss or usual_loss(data))
    model.fit(data.x, data.y, batch_size=32, epochs=epochs, verbose=0)
    return evaluate(model, data)


def tape(
    model: keras.Model,
    optimizer: keras.Optimizer,
    data: Data,
    seed: int,
    steps: int = 300,
    size: int = 32,
    loss: Loss | None = None,
    eager: bool = False,
) -> float:
    """Train with a `GradientTape`, inside `tf.function` unless `eager`, and return the error on the test set."""
    loss_of = loss or usual_loss(data)
    optimizer.build(model.trainable_variables)

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as recording:
            value = loss_of(y, model(x, training=True))
        gradients = recording.gradient(value, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    run = step if eager else tf.function(step)
    for x, y in data.batches(seed, steps, size):
        run(tf.constant(x), tf.constant(y))
    return evaluate(model, data)


def dense_v1(x: tf.Tensor, width: int, name: str) -> tf.Tensor:
    """A linear layer in a `tf.compat.v1` graph."""
    v1 = tf.compat.v1
    with v1.variable_scope(name):
        kernel = v1.get_variable("kernel", (x.shape[-1], width))
        return x @ kernel + v1.get_variable("bias", (width,), initializer=v1.zeros_initializer())
