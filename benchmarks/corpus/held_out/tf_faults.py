"""Broken TensorFlow runs: Keras `fit`, and GradientTape both eager and traced."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .. import broken
from . import data as sets
from .common_tf import cross_entropy, error, fit, tape_loop


@broken("disconnected")
def features_through_numpy(seed: int, fault: bool) -> float:
    """An eager loop normalises the encoder's output with NumPy, which takes it off the tape."""

    class Classifier(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.hidden = layers.Dense(40, "relu")
            self.code = layers.Dense(8)
            self.head = layers.Dense(10)

        def call(self, x: tf.Tensor) -> tf.Tensor:
            code = self.code(self.hidden(x))
            if fault and tf.executing_eagerly():
                return self.head(tf.constant(4 * code.numpy() / np.linalg.norm(code, axis=1, keepdims=True)))
            return self.head(4 * tf.math.l2_normalize(code, 1))

    keras.utils.set_random_seed(seed)
    optimizer = keras.optimizers.SGD(0.2)
    return tape_loop(Classifier(), optimizer, cross_entropy(), sets.digits(), seed, 120, eager=True)


@broken("non-finite")
def gaps_in_a_sensor_log(seed: int, fault: bool) -> float:
    """A few readings are missing and reach a GRU as NaN; the twin fills them."""
    keras.utils.set_random_seed(seed)
    data = sets.waves(10)
    data.x[[217, 903], [4, 7]] = np.nan
    if not fault:
        data = data._replace(x=np.nan_to_num(data.x))
    model = keras.Sequential([keras.Input((10, 1)), layers.GRU(16), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(2e-2), "mse")
    return fit(model, data, 3)


@broken("init-too-small")
def tiny_truncated_normal(seed: int, fault: bool) -> float:
    """Six ReLU layers start at a standard deviation of 0.005, under SGD."""
    keras.utils.set_random_seed(seed)

    def dense(units: int, activation: str | None) -> layers.Dense:
        initializer = keras.initializers.TruncatedNormal(stddev=0.005) if fault else "he_normal"
        return layers.Dense(units, activation, kernel_initializer=initializer)

    model = keras.Sequential([keras.Input((20,)), *(dense(40, "relu") for _ in range(6)), dense(5, None)])
    return tape_loop(model, keras.optimizers.SGD(0.01, 0.9), cross_entropy(), sets.clusters(), seed, 500)


@broken("lr-too-high")
def regression_diverges(seed: int, fault: bool) -> float:
    """Momentum SGD at 0.35 on a squared error overshoots until it overflows."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((16, 1)),
            layers.Conv1D(16, 5, activation="elu"),
            layers.Conv1D(16, 5, activation="elu"),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.35 if fault else 0.01, 0.9), "mse")
    return fit(model, sets.waves(), 4)


@broken("lr-too-low")
def decay_counted_in_epochs(seed: int, fault: bool) -> float:
    """`decay_steps=2` was meant as two epochs, so the rate halves every second batch."""
    keras.utils.set_random_seed(seed)
    tokens = keras.Input((12,), dtype="int32")
    x = layers.Embedding(200, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    model = keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))
    rate = keras.optimizers.schedules.ExponentialDecay(1e-3, 2 if fault else 2 * 63, 0.5)
    model.compile(keras.optimizers.Adam(rate), cross_entropy())
    return fit(model, sets.documents(), 2)


@broken("squashed-logits")
def softmax_on_a_binary_output(seed: int, fault: bool) -> float:
    """A multi-class model was cut down to one output, and its softmax was left in place."""
    keras.utils.set_random_seed(seed)
    output = layers.Dense(1, "softmax" if fault else "sigmoid")
    model = keras.Sequential([keras.Input((30,)), layers.Dense(24, "relu"), layers.Dropout(0.2), output])
    model.compile(keras.optimizers.RMSprop(2e-3), "binary_crossentropy")
    return fit(model, sets.tumours(), 4, 16)


@broken("input-scale")
def pixels_floor_divided(seed: int, fault: bool) -> float:
    """8-bit images are scaled with `// 256`, which leaves nothing but zeros."""
    keras.utils.set_random_seed(seed)
    data = sets.digits(8, 8, 1)
    x, x_val = (a * 255 // 256 if fault else a * 255 / 256 for a in (data.x, data.x_val))
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(12, 3, activation="relu"),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    data = data._replace(x=x, x_val=x_val)
    return tape_loop(model, keras.optimizers.Adam(5e-3), cross_entropy(), data, seed, 300)


@broken("not-updated")
def second_optimizer_never_applied(seed: int, fault: bool) -> float:
    """Body and head have an optimizer each; both gradients are computed, and only the head's is applied."""
    keras.utils.set_random_seed(seed)
    body = keras.Sequential([keras.Input((10,)), layers.Dense(32, "gelu"), layers.Dense(8, "gelu")], name="body")
    head = layers.Dense(1, name="head")
    model, data = keras.Sequential([keras.Input((10,)), body, head]), sets.friedman()
    body_optimizer, head_optimizer = keras.optimizers.Adam(5e-3), keras.optimizers.SGD(0.03)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        of_body, of_head = tape.gradient(loss, [body.trainable_variables, head.trainable_variables])
        head_optimizer.apply(of_head, head.trainable_variables)
        if not fault:
            body_optimizer.apply(of_body, body.trainable_variables)

    for x, y in sets.batches(data, seed, 600):
        step(x, y)
    return error(model, data)
