"""Waits for the libraries that are built on PyTorch to be imported."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...errors import guarded
from ...hooks import Hooks


def when_ready(hooks: Hooks, name: str, install: Callable[[ModuleType], object]) -> None:
    """As `hooks.when_imported`, also for the very module whose `import torch` has just woken us.

    That one is still half made, and it is too late to hook its loader. Python marks its spec when it is done.
    """
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if type(spec) is not ModuleSpec or not getattr(spec, "_initializing", False):
        hooks.when_imported(name, install)
        return

    class Awaited(ModuleSpec):
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value:
                self.__class__ = ModuleSpec  # type: ignore[assignment]
                if hooks.active and name in sys.modules:  # a failed import is taken out again
                    guarded(install)(sys.modules[name])

    spec.__class__ = Awaited
