"""`explain()` in a graph. It has values only if a v1 session is the default one and nothing need be fed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops as framework

from ...records import Event
from .. import answers
from ..answers import Answer
from . import operations, tensors, v1
from .operations import Flow, Op

_PARTS = {*operations.PASSES, *operations.READS, "Slice", "GatherV2", "GatherNd", "Split", "SplitV", "Unpack"}
_BLAMED = {"zero": Event.ZERO_GRADIENT, "sparse": Event.SELECTION, "non-finite": Event.NON_FINITE_BACKWARD}
_UNRUN = "A differentiable path leads from this source to the target. The graph has not been run, so it has no values."


def explain(target: Any, named: Sequence[tuple[str, Any]]) -> list[Answer]:
    ops = operations.behind([target])
    return [_answer(name, source, target, ops) for name, source in named]


def _answer(name: str, source: Any, target: Any, ops: list[Op]) -> Answer:
    start = _in_graph(source, target.graph)
    if start is None:
        return answers.missing(name, answers.UNCONNECTED)
    origins = {id(start): 0}
    flow = Flow([op if _has_gradient(op) else op._replace(inputs=()) for op in ops], [target], origins)
    if not flow.carries(start) or not flow.carries(target):
        return _why_none(name, start, target, ops)
    if (session := tf.compat.v1.get_default_session()) and session.graph is target.graph and v1.harmless(target):
        try:
            return _evaluated(name, source, target, flow, session)
        except tf.errors.OpError:  # its variables are not initialised yet
            pass
    without = Flow([op._replace(inputs=()) if op.type == "Sign" else op for op in flow.ops], [target], origins)
    if not without.carries(target):
        reason = "The gradient arrives, and is exactly zero: the operation sign takes a gradient and passes back zero."
        return Answer(name, "zero", reason, "sign")
    return Answer(name, "fine", _UNRUN)


def _in_graph(source: Any, graph: Any) -> Any:
    """The tensor that stands for a source, if the graph knows it."""
    if isinstance(source, tf.Variable) and not graph.building_function:
        return source.op.outputs[0]
    tensor = source.handle if isinstance(source, tf.Variable) else source
    if tf.is_symbolic_tensor(tensor) and tensor.graph is graph:
        return tensor
    return next((inner for outer, inner in getattr(graph, "captures", ()) if outer is tensor), None)


def _has_gradient(op: Op) -> bool:
    try:
        return framework.get_gradient_function(op.outputs[0].op) is not None
    except LookupError:  # a call of a function
        return True


def _why_none(name: str, start: Any, target: Any, ops: list[Op]) -> Answer:
    above = operations.behind([start])
    operation = above[-1].name
    if any(tensor is target for op in above for tensor in op.inputs):
        return answers.missing(name, answers.DOWNSTREAM, operation)
    used = {id(tensor) for op in ops for tensor in op.inputs}
    reached = {id(start)}
    for op in ops if id(start) in used else ():
        if any(id(tensor) in reached for tensor in op.inputs):
            if op.type not in ("Shape", "Size", "ShapeN") and not _passes(op):
                return answers.missing(
                    name, f"The operation {op.name} on the way to the target has no gradient.", op.name
                )
            reached.update(id(tensor) for tensor in op.outputs if operations.differentiable(tensor))
    whole = start
    while whole.op.type in _PARTS and whole.op.inputs:
        whole = whole.op.inputs[0]
        if id(whole) in used:
            return answers.missing(name, answers.TAKEN_APART.format(operation=f"a {operation}"), operation)
    return answers.missing(name, answers.UNCONNECTED)


def _passes(op: Op) -> bool:
    return op.type not in operations.CUTS and _has_gradient(op) and any(map(operations.differentiable, op.outputs))


def _evaluated(name: str, source: Any, target: Any, flow: Flow, session: Any) -> Answer:
    between = flow.intermediates()
    with target.graph.as_default():
        gradients = [g if g is None else tf.convert_to_tensor(g) for g in tf.gradients(target, [source, *between])]
    if gradients[0] is None:
        return answers.missing(name, answers.UNCONNECTED)
    wanted = {id(tensor): g for tensor, g in zip(between, gradients[1:], strict=True) if g is not None}
    value, through = session.run((gradients[0], wanted))
    norm, non_zero = tensors.norm(value), int(np.count_nonzero(value))
    norms = {key: tensors.norm(gradient) for key, gradient in through.items()}
    norms |= {id(t): norm for op in flow.path for t in op.inputs if flow.carries(t) and id(t) not in norms}
    kind = answers.kind_of(norm, non_zero, np.size(value))
    blamed = (s.operation for s in (*flow.passage(norms), *flow.evident()) if s.kind == _BLAMED.get(kind))
    return answers.present(name, norm, non_zero, math.prod(np.shape(value)), next(blamed, None))
