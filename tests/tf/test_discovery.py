"""Models that are never called as a whole are found, also as copies, and also if they are older than `autolog()`."""

import copy

import keras
import pytest
import tensorflow as tf

from mlflow_gradhealth import history
from tests.support import record


class Affine(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones([4, 2]))


class Outer(tf.Module):
    def __init__(self):
        self.hidden = Affine()


def descend(loss_of, variables):
    optimizer = keras.optimizers.SGD(0.01)
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(tf.ones([3, 4])) ** 2)
        optimizer.apply(tape.gradient(loss, variables), variables)


@pytest.mark.parametrize("make", [lambda older: older, lambda _: Outer(), copy.deepcopy])
def test_a_module(make):
    older = Outer()

    def training():
        model = make(older)
        descend(lambda x: x @ model.hidden.w, list(model.trainable_variables))

    assert set(history(record(training), "parameters")["parameter"]) == {"hidden.w"}


def test_an_older_keras_model_whose_weights_are_used_directly():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, use_bias=False, name="hidden")])
    run_id = record(lambda: descend(lambda x: x @ model.layers[0].kernel, model.trainable_weights))
    assert history(run_id, "parameters")[["model", "layer"]].drop_duplicates().to_numpy().tolist() == [
        ["Sequential", "hidden"]
    ]
