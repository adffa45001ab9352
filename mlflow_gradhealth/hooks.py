"""Patches on other libraries, kept in one list so that all of them can be removed."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .errors import guarded, warn_once


class Hooks:
    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def on_remove(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def replace(self, owner: Any, name: str, build: Callable[[Any], Any], feature: str) -> None:
        """Set `owner.name` to `build(original)`. If it is missing, `feature` turns off with a warning."""
        original = getattr(owner, name, None)
        if original is None:
            warn_once(f"{feature} is off: this version of {owner.__name__} has no {name}.")
            return
        inherited = name not in vars(owner)
        stored = inspect.getattr_static(owner, name, original)
        replacement = build(original)
        setattr(owner, name, replacement)

        def undo() -> None:
            if vars(owner).get(name) is not replacement:
                return  # someone patched over us; removing ours would remove theirs
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)

        self.on_remove(undo)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], feature: str) -> None:
        """Route calls of `owner.name` through `around(original, *args, **kwargs)`."""

        def build(original: Any) -> Any:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if self.active:
                    return around(original, *args, **kwargs)
                return original(*args, **kwargs)

            return wrapper

        self.replace(owner, name, build, feature)

    def after(self, owner: Any, name: str, notice: Callable[..., object], feature: str) -> None:
        """Call `notice(result, *args, **kwargs)`, guarded, each time that `owner.name` returns."""
        safe = guarded(notice)

        def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            safe(result, *args, **kwargs)
            return result

        self.wrap(owner, name, around, feature)

    def when_imported(self, module: str, install: Callable[[ModuleType], object]) -> None:
        """Run `install` now if `module` is loaded, else when the user imports it."""

        @guarded
        def hook(loaded: ModuleType) -> None:
            if self.active:
                install(loaded)

        import_hooks = importlib.import_module("mlflow.utils.import_hooks")
        import_hooks.register_post_import_hook(hook, module, overwrite=False)

    def remove(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()
