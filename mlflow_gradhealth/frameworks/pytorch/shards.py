"""Parameters that are split over ranks. Each rank reads its own piece, and the writing rank joins the readings."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...capture.digest import Digest
from ...capture.readings import Norms, ParameterReading, total_norm
from ...records import State

Holders = list[list[int]]  # ranks that between them hold one copy; those in one list hold parts of the same units


@dataclass
class Part:
    """What one rank measured at a step."""

    norms: Norms | None
    unclipped: Norms | None
    parameters: dict[str, ParameterReading]


@cache
def _nothing() -> Tensor:
    return torch.empty(0, device="meta")  # reads as unavailable


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def is_flattened(parameter: Tensor) -> bool:
    """The first FSDP cuts parameters at arbitrary places, and passes the pieces off as plain tensors."""
    return getattr(parameter, "_fsdp_flattened", False)


def weight(parameter: Tensor) -> Tensor:
    """This rank's piece of a parameter, or all of a plain one."""
    if not is_distributed(parameter):
        return _nothing() if is_flattened(parameter) else parameter
    summands = any(placement.is_partial() for placement in parameter.placements)
    return _nothing() if summands else parameter._local_tensor


def gradient(parameter: Tensor) -> Tensor | None:
    if is_flattened(parameter):
        return _nothing()
    grad = parameter.grad
    if not is_distributed(grad):
        return grad
    return weight(grad) if grad.placements == parameter.placements else _nothing()


class Placement:
    """Tells which ranks hold the pieces of the copy that the rank `writer` has a piece of."""

    def __init__(self, writer: int) -> None:
        self._writer = writer
        self._known: dict[tuple, Holders] = {}

    def holders(self, parameter: Tensor, unit_axis: int = 0) -> Holders:
        if not is_distributed(parameter):
            return [[self._writer]]
        key = (parameter.device_mesh, parameter.placements, unit_axis)
        if key not in self._known:
            self._known[key] = self._find(*key)
        return self._known[key]

    def _find(self, mesh: Any, placements: Sequence[Any], unit_axis: int) -> Holders:
        ranks = np.array(mesh.mesh.tolist())
        if self._writer not in ranks:
            return []
        cut = [getattr(placement, "dim", None) for placement in placements]
        own = np.argwhere(ranks == self._writer)[0]
        ranks = ranks[
            tuple(slice(at, at + 1) if dim is None else slice(None) for at, dim in zip(own, cut, strict=True))
        ]
        ranks = ranks.transpose(sorted(range(ranks.ndim), key=lambda axis: cut[axis] != unit_axis))
        return list(ranks.reshape(math.prod(ranks.shape[: cut.count(unit_axis)]), -1).tolist())


def join_norms(parts: Mapping[int, Norms | None], holders: Sequence[Holders]) -> Norms | None:
    """None unless every piece was measured."""
    whole: Norms = []
    for index, groups in enumerate(holders):
        lists = [parts.get(rank) for group in groups for rank in group]
        if not lists or None in lists:
            return None
        whole.append(total_norm(norms[index] for norms in lists if norms))
    return whole


def join_reading(own: ParameterReading, parts: Mapping[int, Part], holders: Holders) -> ParameterReading:
    found = [[parts[r].parameters.get(own.parameter) if r in parts else None for r in group] for group in holders]
    if not found or any(None in group for group in found):
        state = own.grad if own.grad in (State.FROZEN, State.NONE) else State.UNAVAILABLE
        return ParameterReading(own.parameter, own.layer, State.UNAVAILABLE, state, lr=own.lr)
    groups = [[piece for piece in group if piece] for group in found]
    pieces = [piece for group in groups for piece in group]
    after = [piece.after for piece in pieces if piece.after is not None]
    return replace(
        own,
        weight=_join_digests([[piece.weight for piece in group] for group in groups]),
        grad=_join_digests([[piece.grad for piece in group] for group in groups]),
        after=np.concatenate(after) if after else None,
        carried_grad_norm=total_norm(piece.carried_grad_norm for piece in pieces),
    )


def _join_digests(groups: list[list[Digest | State]]) -> Digest | State:
    # A rank's piece may be empty, and then it has no digest.
    filled = [found for group in groups if (found := [piece for piece in group if isinstance(piece, Digest)])]
    pieces = [piece for group in filled for piece in group]
    if not pieces:
        return groups[0][0]
    return Digest(
        sum(piece.size for piece in pieces),
        sum(piece.total for piece in pieces),
        total_norm(piece.norm for piece in pieces) or 0.0,
        sum(piece.zeros for piece in pieces),
        sum(piece.non_finite for piece in pieces),
        np.concatenate([np.minimum.reduce([piece.unit_min for piece in group]) for group in filled]),
        np.concatenate([np.maximum.reduce([piece.unit_max for piece in group]) for group in filled]),
        np.concatenate([piece.sample for piece in pieces]),
    )
