"""Healthy TensorFlow runs that look sick."""

import keras
import tensorflow as tf
from keras import layers

from .. import healthy
from .data import digits, score, topics
from .loops_tf import fit, mlp, tape, usual_loss

v1 = tf.compat.v1


@healthy
def linear_model_starts_at_zero(seed: int) -> float:
    """Softmax regression from zeros, its variables made outside the name scope of their operations."""
    data = digits()
    with tf.Graph().as_default():
        x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
        kernel, bias = v1.Variable(tf.zeros((64, 10)), name="kernel"), v1.Variable(tf.zeros(10), name="bias")
        with tf.name_scope("linear"):
            logits = x @ kernel + bias
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        train = v1.train.GradientDescentOptimizer(0.5).minimize(loss)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            for images, labels in data.batches(seed, 500):
                session.run(train, {x: images, y: labels})
            return score(session.run(logits, {x: data.test_x}), data.test_y)


@healthy
def bias_before_batch_norm(seed: int) -> float:
    """BatchNorm cancels the bias before it, whose gradient is only rounding error."""
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(48), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])
    return fit(model, keras.optimizers.SGD(0.1), digits())


@healthy
def max_pooling(seed: int) -> float:
    """Local and global max-pooling over positions pass the gradient to few of their inputs."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(12, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", activation="elu"),
            layers.GlobalMaxPooling2D(),
            layers.Dense(10),
        ]
    )
    return fit(model, keras.optimizers.Adam(5e-3), digits(8, 8, 1), epochs=4)


@healthy
def sparse_embedding_gradients(seed: int) -> float:
    """An embedding's gradient is a few indexed rows of a large table."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((10,), dtype="int64"), layers.Embedding(5000, 8), layers.GlobalAveragePooling1D(), layers.Dense(4)]
    )
    return tape(model, keras.optimizers.Adam(0.01), topics(1000), seed, 200)


@healthy
def warm_up_and_decay_to_zero(seed: int) -> float:
    """An attention model's rate starts at 0, and is back at 0 for the last steps."""
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((8, 8))
    rows = layers.Dense(16)(inputs)
    rows = layers.LayerNormalization()(rows + layers.MultiHeadAttention(2, 8)(rows, rows))
    model = keras.Model(inputs, layers.Dense(10)(layers.Flatten()(rows)))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 180, warmup_target=5e-3, warmup_steps=40)
    return fit(model, keras.optimizers.Adam(rate), digits(8, 8))


@healthy
def keras_lstm_gates(seed: int) -> float:
    """An LSTM's gates open and close fully as it learns."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((8, 8)), layers.LSTM(24), layers.Dense(10)])
    return fit(model, keras.optimizers.Adam(0.02), digits(8, 8))


@healthy
def keras_gradient_accumulation(seed: int) -> float:
    """The optimizer moves the weights on only every fourth call."""
    keras.utils.set_random_seed(seed)
    optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps=4)
    return fit(mlp(64, 32, 10), optimizer, digits(), epochs=6)


@healthy
def slicing_on_the_way_to_the_loss(seed: int) -> float:
    """Two variables are joined and sliced again inside the forward pass, which cuts nothing."""
    keras.utils.set_random_seed(seed)
    data = digits()
    kernel = tf.Variable(tf.random.normal((64, 10), stddev=0.1), name="kernel")
    bias = tf.Variable(tf.zeros((1, 10)), name="bias")
    optimizer, loss_of = keras.optimizers.SGD(0.5), usual_loss(data)
    for x, y in data.batches(seed, 100):
        with tf.GradientTape() as recording:
            joined = tf.concat([bias, kernel], 0)
            loss = loss_of(y, x @ joined[1:] + joined[0])
        optimizer.apply_gradients(zip(recording.gradient(loss, [kernel, bias]), [kernel, bias], strict=True))
    return score(data.test_x @ kernel.numpy() + bias.numpy(), data.test_y)
