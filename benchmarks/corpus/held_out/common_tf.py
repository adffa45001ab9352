"""The plain Keras and GradientTape loops that the cases share."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from . import data as sets

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def cross_entropy() -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def error(model: keras.Model, data: sets.Data) -> float:
    return sets.score(np.asarray(model(data.x_val, training=False)), data.y_val)


def fit(model: keras.Model, data: sets.Data, epochs: int, size: int = 32) -> float:
    """Fit a compiled model, and return the validation error."""
    model.fit(data.x, data.y, batch_size=size, epochs=epochs, verbose=0)
    return error(model, data)


def tape_loop(
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer,
    loss: Loss,
    data: sets.Data,
    seed: int,
    steps: int,
    *,
    eager: bool = False,
) -> float:
    """Train with a GradientTape, and return the validation error."""

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply_gradients(
            zip(tape.gradient(value, model.trainable_variables), model.trainable_variables, strict=True)
        )

    run = step if eager else tf.function(step)
    for x, y in sets.batches(data, seed, steps):
        run(tf.constant(x), tf.constant(y))
    return error(model, data)
