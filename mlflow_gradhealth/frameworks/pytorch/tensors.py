"""Reads tensors without leaving a trace: no autograd, no dispatch mode, no random number."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...recording import restores
from ...recording.digest import ACTIVATION_SAMPLE, Digest, count_zeros, other_axes, sample_stride
from ...records import State
from . import internals, shards

Number: TypeAlias = float | Tensor  # a tensor has no dimensions, and may still be on its device

_PLAIN = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_SAFE_LOW, _SAFE_HIGH = 1e-15, 1e18  # outside this range float32 squares vanish or overflow
_DOT_FROM = 16_384
# Selective checkpointing replays the operations that it saw, so ours must stay out of its sight.
hidden = internals.no_dispatch
with torch.inference_mode(False), hidden():
    _ORDINARY_KEYS = internals.dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


class quiet:
    """No autograd, no dispatch mode, no function mode. A class, since a generator costs more than what it guards."""

    __slots__ = ("_grad", "_guards")

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        internals.set_grad_enabled(False)
        self._guards = (hidden(), internals.no_function_modes())
        self._guards[0].__enter__()
        self._guards[1].__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._guards[1].__exit__(*failure)
        self._guards[0].__exit__(*failure)
        internals.set_grad_enabled(self._grad)


def _ordinary(*tensors: Any) -> bool:
    """The usual case, which is read in the fewest calls: plain float32 on a CPU, with no mode or transform about."""
    if internals.dispatch_modes() or internals.function_modes():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.dtype is not torch.float32:
            return False
        if internals.dispatch_keys(tensor).raw_repr() != _ORDINARY_KEYS or not tensor.is_contiguous():
            return False
    return not tensors or on_host(tensors[0])


def readable(tensor: Any) -> bool:
    """Whether this is a tensor with values of its own, and not a stand-in used for tracing or sharding."""
    if type(tensor) not in _PLAIN and not (
        isinstance(tensor, Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not internals.dispatch_keys(tensor).has(internals.PYTHON_KEY)
    ):
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    if internals.is_wrapped(tensor) or internals.is_batched(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def floating(value: Any, depth: int = 2) -> Iterator[Tensor]:
    """The dense floating-point tensors in a layer's arguments or result."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and readable(value) and value.layout is torch.strided and _filled(value):
            yield value
    elif depth and isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value[:16]:
            yield from floating(item, depth - 1)


def _filled(tensor: Tensor) -> bool:
    # FSDP frees the memory of a gathered weight and leaves its shape: reading that would crash the process.
    return tensor.numel() > 0 and (tensor.layout is not torch.strided or tensor.untyped_storage().size() > 0)


def _real(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()  # sums duplicate indices, in a copy
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _WIDE else tensor.float()


def _to_host(tensor: Tensor) -> np.ndarray:
    # A copy, because `numpy()` forbids for good the resizing of the memory that it shares. FSDP resizes its own.
    return tensor.to("cpu", tensor.dtype if tensor.dtype in _WIDE else torch.float32, copy=True).numpy()


def norm(tensor: Tensor) -> Tensor:
    values = _real(tensor.detach())
    if values.is_cpu and values.numel() >= _DOT_FROM and values.is_contiguous():
        flat = _wide(values).view(-1)
        return torch.dot(flat, flat).sqrt()  # faster on a CPU than `vector_norm`, and rounds less
    if values.dtype in (torch.float16, torch.bfloat16):
        return torch.linalg.vector_norm(values, dtype=torch.float32)
    return torch.linalg.vector_norm(_wide(values))


def ordinary_norms(tensors: Sequence[Any]) -> list[Number] | None:
    """As `norms`, or None unless all are of the usual kind."""
    if not _ordinary(*tensors):
        return None
    return [_ordinary_norm(tensor.detach() if tensor.requires_grad else tensor) for tensor in tensors]


def _ordinary_norm(values: Tensor) -> float:
    flat = values if values.ndim == 1 else values.ravel()
    value = math.sqrt(flat.dot(flat).item())
    return value if _SAFE_LOW < value < _SAFE_HIGH else _checked(flat, value)


def norms(tensors: Sequence[Tensor]) -> list[Number]:
    """L2 norms. They stay on an accelerator; on a CPU, where looking costs nothing, they are checked numbers."""
    if (quick := ordinary_norms(tensors)) is not None:
        return quick
    result: list[Any] = [None] * len(tensors)
    batches: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    with quiet():
        for index, tensor in enumerate(tensors):
            alone = tensor.layout is not torch.strided or not tensor.is_floating_point()
            if alone or (tensor.is_cpu and tensor.numel() >= _DOT_FROM):
                result[index] = norm(tensor)
            else:
                batches.setdefault((tensor.device, tensor.dtype), []).append(index)
        for (_, dtype), indices in batches.items():
            found = internals.foreach_norm([tensors[i] for i in indices], 2, None if dtype in _WIDE else torch.float32)
            for index, value in zip(indices, found, strict=True):
                result[index] = value
        return [_checked(tensor, value.item()) if on_host(value) else value for tensor, value in zip(tensors, result)]  # noqa: B905


def on_host(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu)


def _checked(tensor: Tensor, value: float) -> float:
    """`value`, or the norm taken again with scaling if it may have overflowed or vanished."""
    if _SAFE_LOW < value < _SAFE_HIGH or math.isnan(value) or not (values := _real(tensor)).numel():
        return value
    low, high = torch.aminmax(values)
    peak = max(-low.item(), high.item())
    if not 0 < peak < math.inf:
        return abs(peak)
    exact = values.double() if values.is_cpu else _wide(values)
    return peak * norm(exact / peak).item()


def number(tensor: Tensor) -> Number:
    """A one-element tensor's present value, without waiting for an accelerator."""
    if _ordinary(tensor):
        return tensor.item()
    with hidden():
        return float(tensor.item()) if on_host(tensor) else tensor.detach().reshape(()).to(torch.float32, copy=True)


def totals(value: Any) -> list[Number]:
    """The `total` of the first few tensors in a model's arguments or result."""
    if _ordinary(value) and _filled(value):
        return [(value.detach() if value.requires_grad else value).sum().item()]
    return list(map(total, itertools.islice(floating(value), 4)))


def total(tensor: Tensor) -> Number:
    """A number that is finite if all of the tensor is."""
    with hidden():
        result = tensor.detach().sum(dtype=None if tensor.dtype in _WIDE else torch.float32)
        return result.item() if on_host(result) else result


def sample(tensor: Tensor, limit: int) -> np.ndarray:
    if _ordinary(tensor) and _filled(tensor):
        return _every_nth(_shared(tensor.detach()), limit)
    with quiet():
        values = _real(tensor.detach())
        stride = sample_stride(values.numel(), limit)
        if values.is_contiguous():
            picked = values.view(-1)[::stride]
        else:  # `reshape` would copy all of it
            picked = values.take(torch.arange(0, values.numel(), stride, device=values.device))
        return _to_host(picked)


def _shared(values: Tensor) -> np.ndarray:
    """No copy, and unlike `numpy()` it leaves the memory resizable. Do not keep it."""
    return np.from_dlpack(values)


def _every_nth(array: np.ndarray, limit: int) -> np.ndarray:
    return array.ravel()[:: sample_stride(array.size, limit)].copy()


def samples(named: Mapping[str, Any]) -> dict[str, restores.Sample]:
    """Of a sharded tensor, this rank's piece is sampled."""
    pieces = {name: shards.weight(tensor) for name, tensor in named.items() if isinstance(tensor, Tensor)}
    return {
        name: restores.Sample(tuple(piece.shape), sample(piece, restores.SAMPLE_LIMIT))
        for name, piece in pieces.items()
        if any(True for _ in floating(piece))
    }


def digest(tensor: Tensor, unit_axis: int, limit: int) -> Digest | State:
    """Waits for the device, so it is for detail steps only."""
    if _ordinary(tensor) and _filled(tensor):
        return _ordinary_digest(tensor.detach(), unit_axis, limit)
    if not readable(tensor) or not _filled(tensor):
        return State.UNAVAILABLE
    with quiet():
        if tensor.layout is not torch.strided:
            return _sparse_digest(tensor, limit)
        values = _real(tensor.detach())
        if values.numel() <= limit:
            return Digest.of(_to_host(values), unit_axis, limit)
        return _reduced(values if values.is_floating_point() else values.float(), unit_axis, limit)


def activation_digest(tensor: Tensor, unit_axis: int) -> Digest | None:
    """Its sample is compared with no other, so a transposed or channels-last tensor is read as it lies in memory."""
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        with quiet():
            tensor, unit_axis = tensor.detach().permute(order), order.index(unit_axis % tensor.ndim)
    found = digest(tensor, unit_axis, ACTIVATION_SAMPLE)
    return found if isinstance(found, Digest) else None


def _ordinary_digest(values: Tensor, unit_axis: int, limit: int) -> Digest:
    array = _shared(values)
    if array.size <= limit:
        return Digest.of(array, unit_axis, limit)
    low, high = (extreme.numpy().astype(float) for extreme in _extremes(values, unit_axis))
    length, zeros = _ordinary_norm(values), count_zeros(array.ravel())
    broken = _non_finite(values, length)
    return Digest(array.size, values.sum().item(), length, zeros, broken, low, high, _every_nth(array, limit))


def _reduced(values: Tensor, unit_axis: int, limit: int) -> Digest:
    low, high = (_to_host(extreme).astype(float) for extreme in _extremes(values, unit_axis))
    size, length = values.numel(), _checked(values, norm(values).item())
    zeros, broken = size - int(torch.count_nonzero(values)), _non_finite(values, length)
    return Digest(size, float(total(values)), length, zeros, broken, low, high, sample(values, limit))


def _extremes(values: Tensor, unit_axis: int) -> tuple[Tensor, Tensor]:
    """Of each unit. A long vector counts as one."""
    if values.ndim == 1:
        values, unit_axis = values[None], 0
    others = other_axes(values.ndim, unit_axis)
    return values.amin(others), values.amax(others)


def _non_finite(values: Tensor, length: float) -> int:
    return 0 if math.isfinite(length) else values.numel() - int(torch.isfinite(values).sum())


def _sparse_digest(tensor: Tensor, limit: int) -> Digest:
    """As if it were dense, but for the sample, which is of the stored entries."""
    tensor = tensor.detach().to_sparse_coo().coalesce()
    low, high = np.zeros(tensor.shape[0]), np.zeros(tensor.shape[0])
    stored = digest(tensor.values().reshape(tensor._nnz(), -1), 0, limit) if tensor._nnz() else None
    if not isinstance(stored, Digest):
        return Digest(tensor.numel(), 0.0, 0.0, tensor.numel(), 0, low, high, np.zeros(1))
    rows = tensor.indices()[0].to("cpu", copy=True).numpy()
    np.minimum.at(low, rows, stored.unit_min)
    np.maximum.at(high, rows, stored.unit_max)
    zeros = tensor.numel() - stored.size + stored.zeros
    return Digest(tensor.numel(), stored.total, stored.norm, zeros, stored.non_finite, low, high, stored.sample)
