"""`explain()` for PyTorch: one backward pass that leaves the graph and every `.grad` as they were."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import GradHealthError
from ...records import Event
from .. import answers
from ..answers import Answer
from . import graph, non_finite, tensors
from .transfer import Batch

_BLAMED = {"zero": Event.ZERO_GRADIENT, "sparse": Event.SELECTION, "non-finite": Event.NON_FINITE_BACKWARD}
_PARTS = {"select", "slice", "index", "view", "alias", "t", "transpose", "permute", "unbind", "split", "narrow"}
_PARTS |= {"squeeze", "unsqueeze", "clone", "to_copy", "unsafe_view", "split_with_sizes"}


def explain(target: Tensor, sources: Any) -> list[Answer]:
    named = list(_named(sources, ""))
    nodes, leaves = graph.walk([target])
    asked = [tensor for _, tensor in named if tensor.requires_grad] if target.requires_grad else []
    broken = None if tensors.readable(target) and torch.isfinite(target).all() else non_finite.birth(nodes)
    tracer = graph.Tracer(nodes)
    try:
        grads = dict(zip(map(id, asked), _gradients(target, asked), strict=True))
    finally:
        tracer.stop()
    Batch().add(tracer.on_device).fetch()
    numbered = {node._sequence_nr(): node for node in nodes}
    sightings = [(sighting, _behind(numbered[sighting.end])) for sighting in tracer.sightings(limit=64)]
    reached = {*nodes, *map(id, leaves)}
    result = []
    for name, tensor in named:
        if (grad := grads.get(id(tensor))) is None:
            result.append(_why_none(name, tensor, target, reached))
            continue
        norm, size = tensors.norm(grad), grad.numel()
        non_zero = int(torch.count_nonzero(grad.coalesce().values() if grad.is_sparse else grad))
        kind, place = answers.kind_of(norm, non_zero, size), tensor.grad_fn or id(tensor)
        blamed = (s.operation for s, behind in sightings if s.kind == _BLAMED.get(kind) and place in behind)
        operation, remark = next(blamed, None), ""
        if broken and not math.isfinite(norm):
            operation, remark = (
                broken.sighting.operation,
                "The target itself is not finite, so that was in the forward pass.",
            )
        elif kind == "zero" and not tensor.count_nonzero():
            remark = "This source is all zeros itself: where it is applied twice, each factor cancels the other's."
        result.append(answers.present(name, norm, non_zero, size, operation, remark=remark))
    return result


def _named(sources: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(sources, Tensor):
        yield name or "source", sources
    elif isinstance(sources, nn.Module):
        yield from sources.named_parameters(prefix="" if name.startswith("sources[") else name)
    elif isinstance(sources, Mapping):
        for key, item in sources.items():
            yield from _named(item, f"{name}.{key}" if name else str(key))
    elif isinstance(sources, str) or not hasattr(sources, "__iter__"):
        raise GradHealthError(f"sources must hold PyTorch modules or tensors, not {type(sources).__name__}.")
    else:
        for index, item in enumerate(sources):
            pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)  # `named_parameters()`
            yield from _named(item[1], item[0]) if pair else _named(item, f"{name or 'sources'}[{index}]")


def _gradients(target: Tensor, asked: list[Tensor]) -> tuple[Tensor | None, ...]:
    if not asked:
        return ()
    retained = [(t, None if t.grad is None else t.grad.clone()) for t in (target, *asked) if t.retains_grad]
    try:
        return tuple(torch.autograd.grad(target, asked, torch.ones_like(target), retain_graph=True, allow_unused=True))
    except RuntimeError as error:
        if "second time" in str(error):
            raise GradHealthError("The target's graph has been freed. Call explain() before backward().") from error
        if "use_reentrant" in str(error):
            raise GradHealthError("explain() cannot pass re-entrant checkpointing. Set use_reentrant=False.") from error
        raise
    finally:
        for tensor, grad in retained:
            tensor.grad = grad


def _behind(node: Any) -> set[Any]:
    """The operations that feed a node, and the ids of the leaves."""
    found: set[Any] = set()
    stack = [node]
    while stack:
        for source, _ in stack.pop().next_functions:
            if source is not None and source not in found:
                found |= {source, id(source.variable)} if hasattr(source, "variable") else {source}
                stack.append(source)
    return found


def _why_none(name: str, source: Tensor, target: Tensor, reached: set[Any]) -> Answer:
    if not (source.is_floating_point() or source.is_complex()):
        return answers.missing(name, answers.NOT_FLOAT.format(dtype=str(source.dtype).removeprefix("torch.")))
    if not source.requires_grad:
        return answers.missing(name, f"{answers.NEEDS_NO_GRADIENT} Its requires_grad is False.")
    if (node := source.grad_fn) is not None:
        operation = graph.name(node)
        if (target.grad_fn or id(target)) in _behind(node):
            return answers.missing(name, answers.DOWNSTREAM, operation)
        while node is not None and graph.name(node) in _PARTS:
            node = node.next_functions[0][0]
            if (id(node.variable) if hasattr(node, "variable") else node) in reached:
                return answers.missing(name, answers.TAKEN_APART.format(operation=f"a {operation}"), operation)
    return answers.missing(name, answers.NO_GRAPH if target.grad_fn is None else answers.UNCONNECTED)
