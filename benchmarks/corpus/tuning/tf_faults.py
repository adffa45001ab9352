"""Commonly reported faults in TensorFlow."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .. import broken
from .data import digits, score, surface
from .loops_tf import dense_v1, evaluate, fit, mlp, tape

v1 = tf.compat.v1


class TwoHalves(layers.Layer):
    def __init__(self, join_in_build: bool) -> None:
        super().__init__()
        self.join_in_build = join_in_build

    def build(self, shape: tuple[int, ...]) -> None:
        self.left = self.add_weight(shape=(shape[-1], 6), name="left")
        self.right = self.add_weight(shape=(shape[-1], 6), name="right")
        if self.join_in_build:
            self.joined = tf.concat([self.left, self.right], 1)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x @ (self.joined if self.join_in_build else tf.concat([self.left, self.right], 1))


@broken("disconnected")
def weights_joined_in_build(seed: int, fault: bool) -> float:
    """Two weights are concatenated once in `build`, so `call` uses a constant."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((64,)), TwoHalves(join_in_build=fault), layers.Dense(10)])
    return fit(model, keras.optimizers.Adam(5e-3), digits())


@broken("zero-gradient")
def step_function(seed: int, fault: bool) -> float:
    """The hidden activation is a step, written with `sign`; the twin's is tanh."""
    keras.utils.set_random_seed(seed)
    hidden = layers.Dense(24, (lambda x: (tf.sign(x) + 1) / 2) if fault else "tanh")
    model = keras.Sequential([keras.Input((64,)), hidden, layers.Dense(10)])
    return tape(model, keras.optimizers.SGD(0.3), digits(), seed, 100, eager=True)


@broken("not-updated")
def unfrozen_without_compiling_again(seed: int, fault: bool) -> float:
    """A layer is made trainable between two calls of `fit`, and the compiled step still leaves it out."""
    keras.utils.set_random_seed(seed)
    model, data = mlp(64, 16, 10, activation="tanh"), digits()
    model.layers[0].trainable = False
    fit(model, keras.optimizers.Adam(5e-3), data, epochs=2)
    model.layers[0].trainable = True
    if not fault:
        model.compile(keras.optimizers.Adam(5e-3), model.loss)
    model.fit(data.x, data.y, batch_size=32, epochs=5, verbose=0)
    return evaluate(model, data)


@broken("init-symmetric")
def one_constant(seed: int, fault: bool) -> float:
    """Every kernel starts at 0.05, so the units of a layer stay copies of each other."""
    keras.utils.set_random_seed(seed)
    model = mlp(8, 32, 32, 1, kernel_initializer=keras.initializers.Constant(0.05) if fault else "glorot_uniform")
    return fit(model, keras.optimizers.SGD(0.03), surface(), epochs=10)


@broken("squashed-logits")
def softmax_before_cross_entropy(seed: int, fault: bool) -> float:
    """In a `compat.v1` graph, probabilities go to a loss that expects logits."""
    data = digits()
    with tf.Graph().as_default():
        v1.set_random_seed(seed)
        x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
        logits = dense_v1(tf.nn.relu(dense_v1(x, 48, "hidden")), 10, "head")
        outputs = tf.nn.softmax(logits) if fault else logits
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs))
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            for images, labels in data.batches(seed, 400):
                session.run(train, {x: images, y: labels})
            return score(session.run(outputs, {x: data.test_x}), data.test_y)


@broken("squashed-logits")
def softmax_on_one_unit(seed: int, fault: bool) -> float:
    """An odd-or-even classifier ends in a softmax over its single unit, which is always 1."""
    keras.utils.set_random_seed(seed)
    head = layers.Dense(1, "softmax" if fault else "sigmoid")
    model = keras.Sequential([keras.Input((64,)), layers.Dense(32, "relu"), head])
    data = digits().with_targets(lambda y: (y % 2).astype(np.float32)[:, None])
    return fit(model, keras.optimizers.Adam(3e-3), data, loss="binary_crossentropy")


class SoftCap(layers.Layer):
    """The identity below 1, and a square root above."""

    def __init__(self, guarded: bool) -> None:
        super().__init__()
        self.guarded = guarded

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(x > 1, (tf.maximum(x, 1.0) if self.guarded else x) ** 0.5, x)


@broken("non-finite")
def unused_branch_of_where(seed: int, fault: bool) -> float:
    """Born in one layer's backward: the branch that `where` discards takes the root of negative numbers."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(32), SoftCap(guarded=not fault), layers.Dense(10)])
    return tape(model, keras.optimizers.Adam(3e-3), digits(), seed)


@broken("non-finite")
def nan_in_the_inputs(seed: int, fault: bool) -> float:
    """Born in the input: two rows of a table have a missing value, which the twin fills in."""
    keras.utils.set_random_seed(seed)
    data = surface()
    data.x[[100, 900], 5] = np.nan
    model = mlp(8, 32, 32, 1, activation="gelu")
    return fit(model, keras.optimizers.Adam(3e-3), data if fault else data.with_inputs(np.nan_to_num), epochs=4)


@broken("input-scale")
def raw_pixels(seed: int, fault: bool) -> float:
    """A convolutional network is fed pixels from 0 to 255."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(10)]
    )
    data = digits(8, 8, 1).with_inputs(lambda x: 255 * x if fault else x)
    return fit(model, keras.optimizers.SGD(0.05, momentum=0.9), data)


@broken("lr-too-high")
def sgd_diverges_to_nan(seed: int, fault: bool) -> float:
    """SGD at 0.8 makes a regression's loss grow until it is NaN."""
    keras.utils.set_random_seed(seed)
    model = mlp(8, 32, 32, 1, activation="elu")
    return tape(model, keras.optimizers.SGD(0.8 if fault else 0.03), surface(), seed, 600)
