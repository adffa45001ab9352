"""Hears what a script does to gradients between the backward pass and the step: clipping and loss scaling."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import guarded
from ...hooks import Around, Hooks
from . import shards, tensors
from .compiling import uncompiled
from .loop import Loop
from .passes import Clip


def install(hooks: Hooks, loop: Loop) -> None:
    def wrap(owner: Any, name: str, hook: Callable[..., Around], feature: str) -> None:
        hooks.wrap(owner, name, partial(hook, loop), feature, uncompiled)

    utils, clipping = torch.nn.utils, "The gradient norm before clipping"
    # The private name is reached even by a `clip_grad_norm_` that was imported before `autolog()`.
    wrap(utils.clip_grad, "_clip_grads_with_norm_", _clip_by_norm, clipping)
    wrap(utils, "clip_grads_with_norm_", _clip_by_norm, clipping)
    # This one has no private name. Its decorator holds the real function in a cell, which every import shares.
    cells = [cell for cell in utils.clip_grad_value_.__closure__ or () if callable(cell.cell_contents)]
    inner: Any = getattr(utils.clip_grad_value_, "__wrapped__", None)
    if len(cells) == 1 and cells[0].cell_contents is inner:
        cells[0].cell_contents = uncompiled(inner, hooks.around(inner, partial(_clip_by_value, loop)))
        hooks.on_remove(partial(setattr, cells[0], "cell_contents", inner))
    else:
        wrap(utils, "clip_grad_value_", _clip_by_value, clipping)
    wrap(torch.amp.GradScaler, "scale", _scale, "Unscaling the loss")
    wrap(torch.amp.GradScaler, "step", _scaler_step, "Counting skipped steps")


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _clip_by_norm(
    loop: Loop, original: Any, /, parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
) -> Around:
    parameters = _as_list(parameters)  # it may be a generator, so from here on the call must be made with the list
    _note_factor(loop, parameters, max_norm, total_norm)
    yield partial(original, parameters, max_norm, total_norm, *args, **kwargs)


@guarded
def _note_factor(loop: Loop, parameters: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    # The factor, not `total_norm`: that may be another norm, of some of the parameters, still scaled.
    if not tensors.readable(total_norm):  # a sharded one would take a collective to read
        if max_norm != math.inf:
            loop.thread.passes.clips.append(_norms_before(parameters))
        return
    total = tensors.number(total_norm)
    factor = float(max_norm) / (total + 1e-6)
    if isinstance(total, float) and not math.isfinite(total):
        loop.note_gradients(parameters)  # clipping is about to spread it to every layer
        loop.thread.passes.clips.append(_norms_before(parameters))
        return
    if max_norm == math.inf:  # a way of asking for the norm
        return
    factor = min(factor, 1.0) if isinstance(factor, float) else factor.clamp(max=1.0)
    loop.thread.passes.clips.append(Clip(list(map(id, parameters)), factor))


def _norms_before(parameters: list[Tensor]) -> Clip:
    grads = {id(parameter): grad for parameter in parameters if tensors.readable(grad := shards.gradient(parameter))}
    return Clip(list(grads), norms=tensors.norms(list(grads.values())))


def _clip_by_value(loop: Loop, original: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Around:
    parameters = _as_list(parameters)
    guarded(lambda: loop.thread.passes.clips.append(_norms_before(parameters)))()
    yield partial(original, parameters, *args, **kwargs)


def _scale(loop: Loop, _: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Around:
    yield None
    if tensors.readable(scale := getattr(scaler, "_scale", None)):
        loop.thread.scale = tensors.number(scale)


def _scaler_step(loop: Loop, _: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Around:
    steps = loop.thread.steps
    yield None
    if loop.thread.steps == steps and scaler.is_enabled() and not loop.session.claimed():
        inner = optimizer
        while isinstance(wrapped := getattr(inner, "optimizer", None), torch.optim.Optimizer) and wrapped is not inner:
            inner = wrapped
        loop.before_update(inner, skipped=True)
        loop.after_update(inner)
