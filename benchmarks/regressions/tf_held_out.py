"""Changes to the Keras recipes that are set aside. Never tune on them."""

from functools import partial

import keras
import tensorflow as tf

from . import GRADIENT, HARMLESS, INIT, LR, Change, common
from .tf_recipes import CNN, MLP, RNN, TRANSFORMER, cnn, mlp, normal


def smoothed_cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Cross-entropy on class ids with a label smoothing of 0.15."""
    targets = tf.one_hot(tf.cast(tf.reshape(labels, [-1]), "int32"), 10)
    return keras.losses.categorical_crossentropy(targets, logits, from_logits=True, label_smoothing=0.15)


def stopped_rnn() -> keras.Model:
    """The LSTM's gradient is stopped in front of the head."""
    lstm, head = RNN.build().layers
    stop = keras.layers.Lambda(tf.stop_gradient, name="stop")
    return keras.Sequential([keras.Input((8, 8)), lstm, stop, head], name="rnn")


CHANGES = {
    "tf-mlp": [
        Change("loss-summed", MLP.but(loss=partial(keras.losses.MeanSquaredError, reduction="sum")), LR),
        Change("init-small", MLP.but(build=partial(mlp, normal(0.002))), INIT),
        Change("noisier-data", MLP.but(data=partial(common.friedman, 2.5)), HARMLESS),
    ],
    "tf-cnn": [
        Change("pretrained-not-loaded", CNN.but(build=partial(cnn, load=False)), INIT),
        Change("rate-slightly-higher", CNN.but(lr=1.25e-3), HARMLESS),
    ],
    "tf-rnn": [
        Change("rate-low", RNN.but(lr=8e-4), LR),
        Change("gradient-stopped", RNN.but(build=stopped_rnn), GRADIENT),
        Change("label-smoothing", RNN.but(loss=lambda: smoothed_cross_entropy), HARMLESS),
    ],
    "tf-transformer": [
        Change("warm-up-lost", TRANSFORMER.but(schedule=common.warm_up(0, 150)), LR),
        Change("rate-slightly-lower", TRANSFORMER.but(lr=3.3e-2), HARMLESS),
    ],
}
