"""Reads the autograd graph before and during a backward pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...hooks import register
from ...records import Event
from . import tensors
from .kinds import operation

_MAX_TRACED = 4000
_MAX_SIGHTINGS = 8
_FEWEST_REPEATS = 8
_RESHAPES = {"view", "unsafe_view", "reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "clone"}
_RESHAPES |= {"to_copy", "alias", "expand"}
_PASSES = _RESHAPES | {"slice", "select"}
_SELECTIONS = {"max", "min", "amax", "amin", "topk", "kthvalue", "median"}
_APPLIED_AGAIN = {
    "log_softmax": ("softmax", "sigmoid"),
    "binary_cross_entropy_with_logits": ("sigmoid", "softmax"),
}


@dataclass
class Sighting:
    """An event, placed by node numbers: it lies after `start` and no later than `end`."""

    kind: Event
    operation: str | None
    start: int
    end: int
    value: float | None = None
    text: str | None = None


def name(node: Any) -> str:
    return operation(node.name())


def walk(roots: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """The operations behind `roots`, in forward order, and the leaves that they reach."""
    stack = [root.grad_fn for root in roots if root.grad_fn is not None]
    found = set(stack)
    nodes, leaves = [], []
    while stack:
        node = stack.pop()
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)
            continue
        nodes.append(node)
        for source, _ in node.next_functions:
            if source is not None and source not in found:
                found.add(source)
                stack.append(source)
    return sorted(nodes, key=lambda node: node._sequence_nr()), leaves


@lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [attribute.removeprefix("_raw_saved_") for attribute in dir(kind) if attribute.startswith("_raw_saved_")]


def saved(node: Any, attribute: str) -> Tensor | None:
    """A tensor that the node keeps for the backward pass, if reading it has no effect."""
    try:
        # Under checkpointing or offloading, unpacking would run the user's code again.
        if getattr(getattr(node, f"_raw_saved_{attribute}"), "unpack_hook", True) is not None:
            return None
        return next(tensors.floating(getattr(node, f"_saved_{attribute}"), 0), None)
    except (RuntimeError, AttributeError):  # freed or overwritten: the user's own backward pass will say so
        return None


def _at(kind: Event, node: Any, value: float | None = None, text: str | None = None) -> Sighting:
    return Sighting(kind, name(node), node._sequence_nr() - 1, node._sequence_nr(), value, text)


def squashings(nodes: Sequence[Any]) -> Iterator[Sighting]:
    """A softmax or sigmoid that feeds a loss which applies one itself, and a softmax over one unit."""
    for node in nodes:
        kind = name(node)
        if kind in ("softmax", "log_softmax") and (result := saved(node, "result")) is not None and result.ndim:
            dim = node._saved_dim - 2**64 if node._saved_dim >= 2**63 else node._saved_dim
            if result.shape[dim] == 1:
                yield _at(Event.ONE_UNIT_SOFTMAX, node)
        if kind in _APPLIED_AGAIN:
            source = node.next_functions[0][0]
            while source is not None and name(source) in _PASSES:
                source = source.next_functions[0][0]
            if source is not None and name(source) in _APPLIED_AGAIN[kind]:
                yield _at(Event.SQUASHED, source, text="cross_entropy" if kind == "log_softmax" else kind)


def first_non_finite(nodes: Sequence[Any]) -> Sighting | None:
    """Brackets the birth of a non-finite loss between the saved tensors on either side of it."""
    totals: dict[int, tuple[float, Any]] = {}
    for node in nodes:
        for attribute in _saved_names(node.__class__):
            tensor = saved(node, attribute)
            if tensor is not None and tensor.grad_fn is not None:
                totals[tensor.grad_fn._sequence_nr()] = (float(tensors.norms([tensor])[0]), tensor.grad_fn)
    if not nodes:
        return None
    # An infinity that later values survive is a mask, so count back from the end.
    end = nodes[-1]._sequence_nr()
    first_nan = min((number for number, (total, _) in totals.items() if math.isnan(total)), default=end + 1)
    start = max((n for n, (total, _) in totals.items() if n < first_nan and math.isfinite(total)), default=-1)
    end = min((number for number in totals if number > start), default=end)
    between = [n for n in nodes if start < n._sequence_nr() <= end and name(n) not in _PASSES]
    return Sighting(Event.NON_FINITE_FORWARD, name(between[0]) if len(between) == 1 else None, start, end)


class Tracer:
    """Watches what each operation does to the gradient. Read `sightings` after the backward pass."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self._passed: list[tuple[Any, list[Any], list[Any], Any]] = []
        traced = [node for node in nodes if name(node) not in _RESHAPES][-_MAX_TRACED:]
        self._handles = [register(node.register_hook, self._hook_for(node)) for node in traced]

    def _hook_for(self, node: Any) -> Any:
        def hook(given: Sequence[Tensor | None], taken: Sequence[Tensor | None]) -> None:
            share = None
            if name(node) in _SELECTIONS and tensors.readable(given[0]) and given[0].numel():  # type: ignore[union-attr]
                with tensors.quiet():
                    share = torch.count_nonzero(given[0]) / given[0].numel()  # type: ignore[union-attr]
            self._passed.append((node, _sizes(taken), _sizes(given), share))

        return hook

    def sightings(self, limit: int = _MAX_SIGHTINGS) -> list[tuple[Any, Sighting]]:
        """Nearest the loss first, each with its node."""
        for handle in self._handles:
            handle.remove()
        passed, self._passed, self._handles = self._passed, [], []
        found: dict[Event, list[tuple[Any, Sighting]]] = {}
        uses: dict[int, list[tuple[Any, float]]] = {}
        for node, taken, given, share in passed:
            incoming = sum(float(size) for size in taken if size is not None)
            if (matrix := _matrix_of(node)) is not None:
                uses.setdefault(id(matrix), []).append((node, incoming))
            if math.isfinite(incoming) and (sighting := _judge(node, incoming, given, share)):
                found.setdefault(sighting.kind, []).append((node, sighting))
        for chain in uses.values():
            last = next((size for _, size in chain if size), 0.0)  # padding at the end has no gradient
            if len(chain) >= _FEWEST_REPEATS and 0 < last < math.inf:
                sighting = _at(Event.RECURRENCE, chain[0][0], chain[-1][1] / last, str(len(chain)))
                found.setdefault(sighting.kind, []).append((chain[0][0], sighting))
        return [sighting for same in found.values() for sighting in same[:limit]]


def _matrix_of(node: Any) -> Tensor | None:
    """The weights that a matrix product applies."""
    if name(node) not in ("mm", "addmm") or (source := node.next_functions[-1][0]) is None:
        return None
    return getattr(source.next_functions[0][0] if name(source) == "t" else source, "variable", None)


def _sizes(grads: Sequence[Tensor | None]) -> list[Any]:
    return [tensors.norms([grad])[0] if tensors.readable(grad) else None for grad in grads]


def _judge(node: Any, incoming: float, given: list[Any], share: Any) -> Sighting | None:
    outgoing = [
        (float(size), source)
        for size, (source, _) in zip(given, node.next_functions, strict=False)
        if size is not None and source is not None
    ]
    if any(not math.isfinite(size) for size, _ in outgoing):
        return _at(Event.NON_FINITE_BACKWARD, node)
    onward = [size for size, source in outgoing if name(source) not in ("accumulate_grad", "t")]
    if incoming and outgoing and not any(onward or [size for size, _ in outgoing]):
        return _at(Event.ZERO_GRADIENT, node)
    return _at(Event.SELECTION, node, float(share)) if share is not None and incoming else None
