"""Learns of modules and optimizers as they are built, copied, unpickled or used."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer

from ...hooks import Around, Hooks, register
from ..instances import Instances, frames
from .compiling import uncompiled

_FEATURE = "Finding models and optimizers"


class Registry:
    def __init__(self, hooks: Hooks) -> None:
        self._instances = Instances()
        for add in (
            module_hooks.register_module_module_registration_hook,
            module_hooks.register_module_parameter_registration_hook,
        ):
            hooks.on_remove(register(add, lambda module, *_: self.add(module)).remove)
        for owner in (nn.Module, Optimizer):
            hooks.after(owner, "__setstate__", lambda _, copy, *a: self.add(copy), _FEATURE)
        hooks.wrap(Optimizer, "__init__", self._optimizer_built, _FEATURE)
        hooks.wrap(Optimizer, "zero_grad", self._optimizer_used, _FEATURE, uncompiled)

    def add(self, instance: Any) -> None:
        if not torch.compiler.is_compiling():
            self._instances.add(instance)

    def called(self, module: nn.Module) -> None:
        """For one that is older than `autolog()`, look for the model around it: `model.forward(x)` fires no hook."""
        if module not in self._instances:
            self.add(module)
            for frame in frames():
                if frame.f_code.co_name == "forward":  # it returns soon, and with it the copy of its locals
                    self._add_if_module(frame.f_locals.get("self"))

    def modules(self) -> list[nn.Module]:
        return [module for module in self._instances.of(nn.Module) if "_modules" in vars(module)]

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._instances.of(Optimizer) if "param_groups" in vars(optimizer)]

    def _optimizer_built(self, _: Any, optimizer: Optimizer, /, params: Any = None, *a: Any, **k: Any) -> Around:
        if inspect.isgenerator(params):  # as `model.parameters()` is
            self._add_if_module(inspect.getgeneratorlocals(params).get("self"))
        yield None
        self.add(optimizer)

    def _optimizer_used(self, _: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Around:
        self.add(optimizer)
        yield None

    def _add_if_module(self, value: Any) -> None:
        if issubclass(type(value), nn.Module):
            self.add(value)
