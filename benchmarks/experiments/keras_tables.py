"""Keras regression on a table: a sweep that logs no validation loss, and folds under a parent run."""

from dataclasses import replace

import keras
import numpy as np
from sklearn.datasets import make_friedman1

from .common import Experiment, Record, Task, log
from .sweeps import rates_and_scales

SITE_NOISE = (1.0, 2.0, 0.7, 2.6, 1.2)  # each fold holds out one site


def table(rows: int, noise: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and a target of about unit variance."""
    x, y = make_friedman1(rows, noise=noise, random_state=seed)
    return ((x - 0.5) * 12**0.5).astype("float32"), ((y[:, None] - 14.4) / 5).astype("float32")


def compiled(lr: float, init_scale: float, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)

    def dense(units: int, activation: str | None, name: str) -> keras.Layer:
        glorot = keras.initializers.VarianceScaling(init_scale**2, "fan_avg", "uniform")
        return keras.layers.Dense(units, activation, kernel_initializer=glorot, name=name)

    hidden = [dense(48, "relu", f"hidden_{i}") for i in range(3)]
    model = keras.Sequential([keras.Input((10,)), *hidden, dense(1, None, "out")], name="mlp")
    model.compile(keras.optimizers.Adam(lr), "mse")
    return model


def train(lr: float, init_scale: float, seed: int) -> float:
    """On so many rows that the training loss, which is all there is to judge by, says what a validation loss would."""
    model = compiled(lr, init_scale, seed)
    model.fit(*table(12_800, 1.0, 0), batch_size=64, epochs=2, verbose=0)
    x_val, y_val = table(2000, 1.0, 1)
    return float(np.mean((np.asarray(model(x_val), "float64") - y_val) ** 2))


def sweep(record: Record) -> Experiment:
    rates, scales = (1e-6, 3e-5, 3e-4, 3e-3, 1e-2, 1e-1, 1.0), (0.001, 0.3, 4, 30)
    return replace(
        rates_and_scales(record, "keras", train, Task(1.0, 0.07), rates, 3e-3, scales), only_training_loss=True
    )


def train_fold(lr: float, fold: int) -> float:
    sites = [table(250, noise, site) for site, noise in enumerate(SITE_NOISE)]
    held = sites.pop(fold)
    x, y = map(np.concatenate, zip(*sites, strict=True))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.3, patience=2),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: log("val_loss", logs["val_loss"], epoch)),
    ]
    history = compiled(lr, 1, fold).fit(
        x, y, batch_size=64, epochs=15, validation_data=held, validation_batch_size=250, callbacks=callbacks, verbose=0
    )
    return history.history["val_loss"][-1]


def nested_folds(record: Record) -> Experiment:
    runs = [record(f"sites/fold-{fold}", train_fold, {"lr": 1e-2}, fold=fold) for fold in range(len(SITE_NOISE))]
    orders = {"in turn": runs, "easiest first": sorted(runs, key=lambda run: run.error)}
    return Experiment(orders, Task(1.0, 0.1), nested=True, same_data=False)
