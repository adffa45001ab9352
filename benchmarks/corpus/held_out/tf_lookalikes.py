"""Healthy TensorFlow runs that look sick."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .. import healthy
from . import data as sets
from .common_tf import cross_entropy, fit, tape_loop


@healthy
def logistic_regression_from_zero(seed: int) -> float:
    """A linear classifier starts at exactly zero, and its weights on blank pixels stay there."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(10, kernel_initializer="zeros")])
    return tape_loop(model, keras.optimizers.SGD(0.8), cross_entropy(), sets.digits(), seed, 150, eager=True)


@healthy
def confident_pooled_cnn(seed: int) -> float:
    """Biases before batch norm, global max-pooling, and a softmax output that grows very sure."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((8, 8, 1))])
    for filters in (8, 32):
        model.add(layers.Conv2D(filters, 3))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.GlobalMaxPooling2D())
    model.add(layers.Dense(10, "softmax"))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-2, 270)), "sparse_categorical_crossentropy"
    )
    return fit(model, sets.digits(8, 8, 1), 6)


@healthy
def long_noisy_plateau(seed: int) -> float:
    """A regression on very noisy targets converges early, then wanders for hundreds of steps."""
    keras.utils.set_random_seed(seed)
    data = sets.friedman()
    data = data._replace(y=data.y + np.random.default_rng(seed).normal(0, 1, data.y.shape).astype("float32"))
    model = keras.Sequential([keras.Input((10,)), layers.Dense(12, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
    return fit(model, data, 12)


@healthy
def adversarial_pair(seed: int) -> float:
    """A GAN learns a shifted Gaussian while neither of its losses falls."""
    keras.utils.set_random_seed(seed)
    rng, centre = np.random.default_rng(seed), np.array([2.0, -1.5], "float32")
    generator = keras.Sequential([keras.Input((4,)), layers.Dense(24, "leaky_relu"), layers.Dense(2)])
    critic = keras.Sequential([keras.Input((2,)), layers.Dense(48, "leaky_relu"), layers.Dense(1)])
    for_generator, for_critic = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(4e-3, 0.5)

    @tf.function
    def step(real: tf.Tensor, noise: tf.Tensor) -> None:
        with tf.GradientTape() as generator_tape, tf.GradientTape() as critic_tape:
            on_fake = critic(generator(noise, training=True), training=True)
            generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
            critic_loss = tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-critic(real, training=True)))
        for tape, loss, model, optimizer in (
            (generator_tape, generator_loss, generator, for_generator),
            (critic_tape, critic_loss, critic, for_critic),
        ):
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for _ in range(900):
        step(centre + 0.6 * rng.standard_normal((64, 2), "float32"), rng.standard_normal((64, 4), "float32"))
    samples = np.asarray(generator(rng.standard_normal((2000, 4), "float32")))
    return float(np.abs(samples.mean(0) - centre).mean() + np.abs(samples.std(0) - 0.6).mean())
