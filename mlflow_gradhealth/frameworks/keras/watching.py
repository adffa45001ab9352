"""Notes the calls of Keras layers. It adds no operation, and returns what the layer returned."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from .loop import Loop


def install(loop: Loop) -> None:
    def call(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = loop.thread
        depth = thread.depth
        if not depth:
            loop.loads.called(layer)
        thread.depth = depth + 1
        try:
            output = original(layer, *args, **kwargs)
        finally:
            thread.depth = depth
        if thread.trails and not in_symbolic_scope():
            for trail in thread.trails:
                inputs = (args[:1] or tuple(kwargs.values())[:1]) if depth == trail.depth else None
                trail.add(layer, output, inputs)
        return output

    loop.session.hooks.wrap(keras.Layer, "__call__", call, "Recording the activations of Keras layers")
    loop.session.watchers.append(lambda model, _: isinstance(model, keras.Layer) and loop.watch(model))
