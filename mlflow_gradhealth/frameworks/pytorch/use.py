"""Tells loaded weights that were lost from those that were meant for another model: a teacher, or one to evaluate."""

import weakref
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from ...capture.restores import Sample
from . import tensors
from .forward import ForwardWatch

_PATIENCE = 20_000  # module calls; an optimizer step ends the listening too
_MOST_LOADS = 8


class Use:
    def __init__(self, samples: Mapping[str, Sample], forward: ForwardWatch) -> None:
        self._loaded = {_mark(sample) for sample in samples.values() if len(sample.shape) > 1 and sample.values.any()}
        self._user: weakref.ref[nn.Module] | None = None
        self._tried: set[int] = set()
        self._calls = 0
        if self._loaded:
            forward.listeners = [*forward.listeners[-_MOST_LOADS:], self._hear]

    def elsewhere(self) -> bool:
        """Whether a model has run with these weights since the load, and has them still or is gone."""
        return self._user is not None and ((module := self._user()) is None or self._holds(module))

    def _hear(self, module: nn.Module) -> bool:
        self._calls += 1
        if id(module) not in self._tried and not torch.jit.is_tracing():
            self._tried.add(id(module))
            # The layers of a compiled or scripted module run unheard.
            opaque = "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
            if user := [part for part in (module.modules() if opaque else [module]) if self._holds(part)]:
                self._user = weakref.ref(user[0])
        return self._user is None and self._calls < _PATIENCE

    def _holds(self, module: nn.Module) -> bool:
        return any(_mark(sample) in self._loaded for sample in tensors.samples(module._parameters).values())


def _mark(sample: Sample) -> tuple[tuple[int, ...], bytes]:
    # Signs and which entries are zero: a cast to half precision keeps them, and new weights do not.
    return sample.shape, np.sign(sample.values).astype(np.float16).tobytes()
