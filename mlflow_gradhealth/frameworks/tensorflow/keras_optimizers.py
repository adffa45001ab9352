"""Keras's optimizers on TensorFlow, in `fit` and in loops of the user's own."""

import inspect
import weakref
from functools import partial
from typing import Any

from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.optimizers.loss_scale_optimizer import LossScaleOptimizer

from ...hooks import Around
from ..keras import kinds
from ..keras.loop import Loop
from . import programs, tapes, updates
from .tensors import ARRAYS

_FEATURE = "Recording Keras optimizers"
_examined: weakref.WeakSet[Any] = weakref.WeakSet()  # train functions


def install(loop: Loop) -> None:
    hooks, listener = loop.autologger.hooks, updates.Updates(loop)
    loop.arrays = ARRAYS

    def apply(original: Any, optimizer: Any, /, grads: Any, trainable_variables: Any = None) -> Around:
        variables = None if trainable_variables is None else list(trainable_variables)
        run = partial(original, optimizer, grads, variables)
        yield from listener.apply(optimizer, grads, variables or optimizer._trainable_variables, run)

    def rate(value: Any, _: Any) -> None:
        updates.thread.rate = value

    def make_train_function(original: Any, model: Any, /, force: bool = False) -> Around:
        yield partial(original, model, force or _worth_tracing_again(model))

    hooks.wrap(Trainer, "make_train_function", make_train_function, "Recording a model that was trained before")
    for owner in (BaseOptimizer, LossScaleOptimizer):
        hooks.wrap(owner, "apply", apply, _FEATURE)
        hooks.after(owner, "scale_loss", tapes.scaled, _FEATURE)
    hooks.after(BaseOptimizer, "_get_current_learning_rate", rate, "Recording the learning rate of eager steps")


def _worth_tracing_again(model: Any) -> bool:
    """Whether the step was traced before `autolog()`, and a new trace will do the same."""
    function = model.train_function
    if not inspect.isfunction(function) or model.run_eagerly or function in _examined:
        return False
    step = getattr(inspect.getclosurevars(function).nonlocals.get("one_step_on_data"), "__wrapped__", None)
    traces: list[Any] = getattr(step, "_list_all_concrete_functions", list)()
    if traces:
        _examined.add(function)
    if all(programs.noted_graphs(trace.inference_fn) for trace in traces):
        return False
    trained = list(map(kinds.key, getattr(model.optimizer, "_trainable_variables", ())))
    # A new trace would start the sequence of a raw `tf.random` operation over.
    nodes = [node for trace in traces for node in _nodes(trace.graph.as_graph_def())]
    draws = any("seed2" in node.attr for node in nodes)
    return not draws and trained == list(map(kinds.key, model.trainable_weights))


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
