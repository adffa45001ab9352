"""Notes the calls of Keras layers. It adds no operation, and returns what the layer returned."""

from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from ...hooks import Around
from .loop import Loop


def install(loop: Loop) -> None:
    def call(_: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Around:
        thread = loop.thread
        depth = thread.depth
        if not depth:
            loop.models.add(layer)
            loop.loads.called(layer)
        thread.depth = depth + 1
        try:
            output = yield None
        finally:
            thread.depth = depth
        if thread.trails and not in_symbolic_scope():
            for trail in thread.trails:
                inputs = (args[:1] or tuple(kwargs.values())[:1]) if depth == trail.depth else None
                trail.add(layer, output, inputs)

    # A model whose layers are called one by one is known by its being built, or asked for its weights.
    # Not `__init__`, whose signature Keras reads.
    for name in ("_initialize_tracker", "weights", "variables"):
        loop.autologger.hooks.after(keras.Layer, name, loop.met, "Finding Keras models")

    loop.autologger.hooks.wrap(keras.Layer, "__call__", call, "Recording the activations of Keras layers")
    loop.autologger.watchers.append(lambda model: isinstance(model, keras.Layer) and loop.models.watch(model))
