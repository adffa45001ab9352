"""The founding cases in TensorFlow."""

from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from .. import broken
from .data import blurred, digits, pixels, score, volumes
from .loops_tf import dense_v1, fit, mlp, tape

v1 = tf.compat.v1


@broken("gradient-bottleneck")
def case_a_max_over_channels(seed: int, fault: bool) -> float:
    """A max over 1,000 channels follows each convolution; the twin keeps the channels."""
    keras.utils.set_random_seed(seed)
    features = inputs = keras.Input((4, 2))
    for _ in range(2):
        features = layers.Conv1D(1000, 1, activation="elu")(features)
        if fault:
            features = keras.ops.max(features, axis=-1, keepdims=True)
    model = keras.Model(inputs, layers.Dense(4)(layers.LSTM(16)(features)))
    x, y = np.tile(np.arange(1, 9, dtype=np.float32).reshape(4, 2), (2, 1, 1)), np.array([1, 1])
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return float([model.train_on_batch(x, y) for _ in range(100)][-1])


@broken("init-symmetric")
def case_b_zero_kernel_applied_twice(seed: int, fault: bool) -> float:
    """A bare kernel of zeros is applied twice in a row; the twin applies it once."""
    kernel = tf.Variable(tf.zeros((3, 3, 1, 1)), name="kernel")
    optimizer = keras.optimizers.SGD(0.02)
    for x, y in blurred().batches(seed, 100):
        with tf.GradientTape() as recording:
            output = tf.nn.conv2d(x[..., None], kernel, 1, "SAME")
            if fault:
                output = tf.nn.conv2d(output, kernel, 1, "SAME")
            loss = tf.reduce_mean(tf.square(output[..., 0] - y))
        optimizer.apply_gradients([(recording.gradient(loss, kernel), kernel)])
    return float(loss)


@broken("init-too-large")
def case_e_unit_variance_conv3d(seed: int, fault: bool) -> float:
    """Every weight of a deep 3-D convolutional network is drawn at standard deviation 1."""
    keras.utils.set_random_seed(seed)

    def draw() -> keras.Initializer:
        return keras.initializers.RandomNormal(stddev=1.0) if fault else keras.initializers.HeNormal()

    stack = [layers.Conv3D(8, 3, padding="same", activation="relu", kernel_initializer=draw()) for _ in range(5)]
    head = layers.Dense(3, kernel_initializer=draw())
    model = keras.Sequential([keras.Input((4, 4, 4, 1)), *stack, layers.Flatten(), head])
    return tape(model, keras.optimizers.Adam(2e-3), volumes(), seed, 100, size=8)


def classify(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Operation]:
    logits = dense_v1(tf.nn.relu(dense_v1(x, 48, "hidden")), 10, "head")
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    return logits, v1.train.GradientDescentOptimizer(0.1).minimize(loss)


@broken("weights-reset")
def case_f_initialised_after_restore(seed: int, fault: bool) -> float:
    """`Saver.restore` runs first and the variables' initialiser second."""
    data = digits()
    with tf.Graph().as_default(), TemporaryDirectory() as folder:
        v1.set_random_seed(seed)
        x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
        logits, train = classify(x, y)
        initialise, saver = v1.global_variables_initializer(), v1.train.Saver()
        with v1.Session() as session:
            session.run(initialise)
            for images, labels in data.batches(seed, 800):
                session.run(train, {x: images, y: labels})
            path = saver.save(session, str(Path(folder, "model")), write_meta_graph=False)
        with v1.Session() as session:
            saver.restore(session, path)
            if fault:
                session.run(initialise)
            for images, labels in data.batches(seed + 1, 100):
                session.run(train, {x: images, y: labels})
            return score(session.run(logits, {x: data.test_x}), data.test_y)


@broken("weights-reset")
def case_f_restored_into_another_model(seed: int, fault: bool) -> float:
    """The checkpoint is loaded into one model, and a freshly built one is trained."""
    keras.utils.set_random_seed(seed)
    data, first = digits(), mlp(64, 48, 10)
    fit(first, keras.optimizers.Adam(5e-3), data, epochs=6)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.weights.h5")
        first.save_weights(path)
        model = mlp(64, 48, 10)
        model.load_weights(path)
    if fault:
        model = mlp(64, 48, 10)
    return fit(model, keras.optimizers.Adam(1e-3), data, epochs=2)


@broken("step-slowdown")
def case_g_new_slice_on_every_run(seed: int, fault: bool) -> float:
    """Each step fetches a sample through newly built slices, so the graph grows; only the time suffers."""
    data = digits()
    with tf.Graph().as_default():
        v1.set_random_seed(seed)
        x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
        logits, train = classify(x, y)
        rows = [x[0], y[0]]
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            for images, labels in data.batches(seed, 150):
                session.run(train, {x: images, y: labels})
                session.run([x[0], y[0]] if fault else rows, {x: images, y: labels})
            return score(session.run(logits, {x: data.test_x}), data.test_y)


@broken("stale-gradient")
def case_h_gradient_computed_once(seed: int, fault: bool) -> float:
    """The gradient, 8.0, is computed before the loop that applies it."""
    weight = tf.Variable(5.0, name="weight")
    optimizer = keras.optimizers.SGD(0.02)
    for step in range(100):
        if step == 0 or not fault:
            with tf.GradientTape() as recording:
                loss = (weight - 1) ** 2
            gradient = recording.gradient(loss, weight)
        optimizer.apply_gradients([(gradient, weight)])
    return float((weight - 1) ** 2)


class Binarizer(layers.Layer):
    def __init__(self, straight_through: bool) -> None:
        super().__init__()
        self.straight_through = straight_through

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + tf.stop_gradient(tf.sign(x) - x) if self.straight_through else tf.sign(x)


@broken("zero-gradient", "disconnected")
def case_i_hard_binarizer(seed: int, fault: bool) -> float:
    """An autoencoder's code goes through `sign`; the twin uses a straight-through estimator."""
    keras.utils.set_random_seed(seed)
    encoder = [layers.Dense(12), layers.BatchNormalization(momentum=0.9), layers.Activation("tanh")]
    decoder = [layers.Dense(64, "relu"), layers.Dense(64)]
    model = keras.Sequential([keras.Input((64,)), *encoder, Binarizer(straight_through=not fault), *decoder])
    return tape(model, keras.optimizers.Adam(3e-3), pixels(), seed, 800)
