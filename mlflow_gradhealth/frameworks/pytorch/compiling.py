"""Keeps our hooks out of compiled and exported graphs, so that they add no break and no recompilation."""

import functools
import gc
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import module as hook_registry

from ...hooks import Hooks
from . import internals
from .forward import ForwardWatch

_FEATURE = "Staying out of compiled code"


def uncompiled(hooks: Hooks, original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    """`around(original, ...)` in eager code. The compiler sees `original` alone."""
    eager = internals.never_compiled(lambda *args, **kwargs: around(original, *args, **kwargs))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not hooks.active:
            return original(*args, **kwargs)
        return eager(*args, **kwargs)

    # A compiled function that breaks here runs this frame next; it must not be compiled as one of its own.
    frames, code = internals.frames, wrapper.__code__  # type: ignore[attr-defined]
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(code, skip)
    else:
        frames.skip_code(code)
    return wrapper


def install(hooks: Hooks, forward: ForwardWatch) -> None:
    def entering() -> Callable[[], None]:
        forward.compiled = True
        return forward.suspend()

    def equip(context: Any) -> None:
        if type(context).__name__ != "DisableContext":
            context.enter_exit_hooks.append(entering)

    def patch_dynamo(frames: ModuleType) -> None:
        hooks.after(frames._TorchDynamoContext, "__init__", lambda _, context, *a, **k: equip(context), _FEATURE)
        if loaded_before:
            kinds = [frames._TorchDynamoContext]
            for kind in kinds:
                kinds += kind.__subclasses__()
            for item in gc.get_referrers(*kinds):  # an instance refers to its class
                if type(item) in kinds:
                    equip(item)

    def without_hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with forward.suspended():
            return original(*args, **kwargs)

    loaded_before = "_dynamo" in vars(torch)
    hooks.when_imported("torch._dynamo.eval_frame", patch_dynamo)
    hooks.when_imported("torch.export._trace", lambda trace: hooks.wrap(trace, "_export", without_hook, _FEATURE))
    # It decides whether a compiled module warns about global hooks.
    hooks.wrap(hook_registry, "_has_any_global_hook", lambda ask: without_hook(lambda: bool(ask())), _FEATURE)
