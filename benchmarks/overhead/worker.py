"""Trains one model under one tool, for as many steps as each line of its input asks."""

import os
import sys
import time

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"

import numpy as np

from .tools import KERAS_TOOLS, TORCH_TOOLS

CHANNELS = (32, 32, 64, 64, 96, 96)


def batches(kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """A task that can be learnt, so that the run is a healthy one."""
    rng = np.random.default_rng(0)
    if kind == "transformer":
        return [(x, (x + 1) % 1000) for x in rng.integers(1000, size=(64, 8, 64))]
    shape = (16, 3, 32, 32) if kind == "cnn" else (64, 64)
    means, labels = rng.normal(size=(10, *shape[1:])), rng.integers(10, size=(64, shape[0]))
    return [((0.2 * means[y] + rng.normal(size=shape)).astype("float32"), y) for y in labels]


def torch_model(kind: str):
    from torch import nn

    if kind == "transformer":
        blocks = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True, norm_first=True) for _ in range(4)]
        return nn.Sequential(nn.Embedding(1000, 256), *blocks, nn.LayerNorm(256), nn.Linear(256, 1000))
    if kind == "mlp":
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    blocks = [
        nn.Sequential(nn.Conv2d(given, made, 3, 1 + (i in (2, 4)), 1), nn.BatchNorm2d(made), nn.ReLU())
        for i, (given, made) in enumerate(zip((3, *CHANNELS), CHANNELS, strict=False))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], 10))


def torch_training(kind: str, tool: str):
    import torch

    torch.manual_seed(0)
    model = torch_model(kind)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    note = TORCH_TOOLS[tool](model, optimizer)
    data, done = [[torch.from_numpy(part) for part in batch] for batch in batches(kind)], 0

    def train(steps: int) -> None:
        nonlocal done
        for done in range(done + 1, done + steps + 1):  # noqa: B020
            x, y = data[done % len(data)]
            loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
            optimizer.zero_grad()
            loss.backward()
            if note:
                note(loss)
            optimizer.step()

    return train


def keras_model(kind: str):
    import keras
    from keras import layers

    if kind == "mlp":
        return keras.Sequential([layers.Dense(128, "relu"), layers.Dense(128, "relu"), layers.Dense(10)])
    if kind == "cnn":
        stack = [layers.Permute((2, 3, 1))]
        for i, channels in enumerate(CHANNELS):
            stack += [layers.Conv2D(channels, 3, 1 + (i in (2, 4)), "same"), layers.BatchNormalization(), layers.ReLU()]
        return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])
    tokens = keras.Input((64,), dtype="int64")
    x = layers.Embedding(1000, 256)(tokens)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 64)(normed, normed)
        x += layers.Dense(256)(layers.Dense(1024, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(1000)(layers.LayerNormalization()(x)))


def serve_keras(kind: str, tool: str) -> None:
    """One `fit`, which a callback pauses between blocks."""
    import keras
    import tensorflow as tf

    KERAS_TOOLS[tool](None, None)
    keras.utils.set_random_seed(0)
    model = keras_model(kind)
    model.compile(keras.optimizers.AdamW(3e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches(kind), strict=True)))).cache().repeat()

    class Turns(keras.callbacks.Callback):
        left, began = int(input()), time.perf_counter()

        def on_train_batch_end(self, batch, logs=None):
            self.left -= 1
            if not self.left:
                print("seconds", time.perf_counter() - self.began, flush=True)
                self.left, self.began = int(input()), time.perf_counter()

    model.fit(data, steps_per_epoch=10**7, verbose=0, callbacks=[Turns()])


def main(model: str, tool: str) -> None:
    if model.startswith("keras-"):
        serve_keras(model.removeprefix("keras-"), tool)
    train = torch_training(model, tool)
    for line in sys.stdin:
        began = time.perf_counter()
        train(int(line))
        print("seconds", time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
