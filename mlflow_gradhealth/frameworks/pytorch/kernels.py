"""The reductions whose quickest form differs by device. Call them under `tensors.quiet`. None waits for a device."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...capture.digest import SAFE_HIGH, SAFE_LOW
from . import internals

TRACED = ("lazy", "xla")  # devices that compile what they are asked
_WIDE = (torch.float32, torch.float64)
_CPU_PIECE, _PIECE = 2**20, 2**24  # entries that get a temporary at one time; float32 counts exactly up to the second
_CPU_SUM = 2**22  # entries beyond which a CPU's float32 sum of squares is off by more than 1e-4


def on_host(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu)


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def piece_size(tensor: Tensor) -> int:
    return _CPU_PIECE if on_host(tensor) else _PIECE


def pieces(values: Tensor) -> Iterator[Tensor]:
    """Flat and bounded. One that is not contiguous is copied a piece at a time."""
    most = piece_size(values)
    if values.numel() <= most:
        yield values.reshape(-1)
    elif values.is_contiguous() or values.ndim == 1:
        yield from values.reshape(-1).split(most)
    else:
        rows = most * len(values) // values.numel()
        for part in values.split(rows) if rows else values.unbind():
            yield from pieces(part)


def by_piece(reduce: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """One number for each piece, in float32 or wider."""
    if not on_host(values):
        return torch.stack([*map(reduce, pieces(values))])
    # A result that is kept can pin the heap where its temporary was, and then each piece takes new memory.
    numbers = [reduce(piece).tolist() for piece in pieces(values)]
    return torch.tensor(numbers, dtype=torch.promote_types(values.dtype, torch.float32), device="cpu")


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Of dense tensors with one device and type. Squares in float64 neither vanish nor overflow."""
    first = tensors[0]
    if not on_host(first):
        return torch.stack(internals.foreach_norm(tensors, 2, widest(first.device)))
    # A CPU would copy each tensor to float64. But looking costs it nothing, so only doubtful norms are taken again.
    dtype, most = (None, _CPU_SUM) if first.dtype in _WIDE else (torch.float32, _CPU_PIECE)
    whole = tensors
    if max(map(Tensor.numel, tensors)) > most:
        norm = partial(torch.linalg.vector_norm, dtype=dtype)
        whole = [tensor if tensor.numel() <= most else by_piece(norm, tensor) for tensor in tensors]
    if len(whole) == 1 and dtype is None and first.is_contiguous():  # twice as fast
        vector = (flat := whole[0].view(-1)).dot(flat).sqrt().view(1)
    else:
        vector = torch.stack(internals.foreach_norm(whole, 2, dtype))
    values = vector.tolist()
    if min(values) > SAFE_LOW and sum(values) < SAFE_HIGH:
        return vector
    values = [_checked(tensor, value) for tensor, value in zip(tensors, values, strict=True)]
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def sums(values: Tensor) -> list[Tensor | float]:
    """For each piece in turn: its sum, its norm, its entries that are not zero, and those that are not finite."""
    found: list[Tensor | float] = []
    for piece in pieces(values):
        if on_host(piece):
            piece = piece if piece.dtype in _WIDE else piece.float()
            # `count_nonzero` takes 15 times as long.
            non_zero = torch.ne(piece, 0, out=torch.empty_like(piece)).sum().tolist()
            norm = _checked(piece, math.sqrt(piece.dot(piece).tolist()))
            found += [piece.sum().tolist(), norm, non_zero, 0 if norm < math.inf else count(piece - piece).tolist()]
        else:
            total = piece.sum(dtype=torch.promote_types(piece.dtype, torch.float32))
            found += [
                total,
                *internals.foreach_norm([piece], 2, widest(piece.device)),
                count(piece),
                count(piece - piece),
            ]
    return found


def count(piece: Tensor) -> Tensor:
    """The entries that are not zero. `count_nonzero` would allocate 9 bytes for each entry."""
    return torch.linalg.vector_norm(piece, 0, dtype=torch.promote_types(piece.dtype, torch.float32))


def _checked(tensor: Tensor, value: float) -> float:
    """`value`, or the norm taken again with scaling if it may have overflowed or vanished."""
    if SAFE_LOW < value < SAFE_HIGH or math.isnan(value) or not tensor.numel():
        return value
    peak = max(abs(extreme.tolist()) for extreme in torch.aminmax(tensor))
    if not 0 < peak < math.inf:
        return float(peak)
    return float(peak * math.hypot(*((piece.double() / peak).norm().tolist() for piece in pieces(tensor))))
