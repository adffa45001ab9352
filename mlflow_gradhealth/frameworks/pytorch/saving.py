"""Notices the checkpoints that `torch.save` writes and `torch.load` reads."""

import io
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from ...errors import guarded
from ...recording import restores
from ...recording.session import Session
from . import tensors
from .forward import ForwardWatch

_FEATURE = "Noticing checkpoints"
_STEP_KEYS = ("global_step", "step")


def install(session: Session, forward: ForwardWatch) -> None:
    saving = Saving(session, forward)
    # Private names, because `from torch import save` may have come before `autolog()`.
    serialization, hooks = torch.serialization, session.hooks
    hooks.wrap(serialization, "_open_zipfile_writer", saving.open_writer, _FEATURE)
    hooks.after(serialization, "_save", saving.pickled, _FEATURE)
    hooks.after(serialization, "_legacy_save", saving.pickled_legacy, _FEATURE)
    hooks.after(serialization, "_open_file_like", saving.opened, _FEATURE)
    hooks.after(serialization, "_load", saving.unpickled, _FEATURE)


def named_tensors(content: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, nn.Module):
        content = dict(content.named_parameters())
    if isinstance(content, Tensor):
        yield prefix, content
    elif depth and isinstance(content, (Mapping, list, tuple)):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content[:1000]):
            yield from named_tensors(value, f"{prefix}.{key}" if prefix else str(key), depth - 1)


def _source(target: Any) -> Path | BinaryIO | None:
    if isinstance(target, (str, os.PathLike)):
        return Path(target)
    if isinstance(target, io.BytesIO):
        return target
    name = getattr(target, "name", None)
    if isinstance(name, (str, os.PathLike)) and os.path.isfile(name):
        if not target.closed and target.writable():
            target.flush()
        return Path(name)
    return None


class _Closing:
    """Stands in for the archive's context manager, because the file is whole only when that has closed."""

    def __init__(self, inner: Any, saving: "Saving", target: Any) -> None:
        self._inner, self._saving, self._target = inner, saving, target

    def __enter__(self) -> Any:
        return self._inner.__enter__()

    def __exit__(self, *failure: Any) -> Any:
        result = self._inner.__exit__(*failure)
        if failure[0] is None:
            self._saving.written(self._target)
        return result


class Saving:
    def __init__(self, session: Session, forward: ForwardWatch) -> None:
        self._session, self._forward = session, forward
        self._thread = threading.local()

    def holds_weights(self, content: Any) -> bool:
        """Whether this is a model or its state, and not a batch, a prediction or an optimizer's state alone."""
        found = [(name, tensor) for name, tensor in named_tensors(content) if tensor.is_floating_point()]
        if any(isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad) for _, tensor in found):
            return True
        own = {
            (name, tuple(parameter.shape))
            for module in self._forward.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and not nn.parameter.is_lazy(parameter)
        }
        ends = [(name.rpartition(".")[2], tuple(tensor.shape)) for name, tensor in found]
        return any(end in own or (end[0] == "weight" and len(end[1]) > 1) for end in ends)

    def open_writer(self, original: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._thread.weights = False
        return _Closing(original(target, *args, **kwargs), self, target)

    def pickled(self, _: None, content: Any, *args: Any, **kwargs: Any) -> None:
        self._thread.weights = self.holds_weights(content)

    def pickled_legacy(self, _: None, content: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        self._thread.weights = self.holds_weights(content)
        self.written(file)

    @guarded
    def written(self, target: Any) -> None:
        if self._thread.weights and (source := _source(target)):
            self._session.checkpoints.saved(source)

    def opened(self, _: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        self._thread.reading = None if isinstance(target, io.BytesIO) else _source(target)

    def unpickled(self, content: Any, *args: Any, **kwargs: Any) -> None:
        if source := getattr(self._thread, "reading", None):
            self.loaded(source, content)

    def loaded(self, source: Path, content: Any, path: Path | None = None) -> None:
        if not self.holds_weights(content):
            return
        samples = tensors.samples(dict(named_tensors(content)))
        counts = [content.get(key) for key in _STEP_KEYS] if isinstance(content, Mapping) else []
        step = next((count for count in counts if type(count) is int), None)
        self._session.checkpoints.loaded(source, samples, path=path, step=step, in_use=lambda: self._runs_with(samples))

    def _runs_with(self, samples: Mapping[str, restores.Sample]) -> bool:
        """Whether some module that has run holds one of these matrices: a teacher, say."""
        for module in self._forward.modules():
            scores = restores.likeness(samples, tensors.samples(module._parameters))
            if any(score == 1 and module._parameters[name].ndim > 1 for name, score in scores.items()):
                return True
        return False
