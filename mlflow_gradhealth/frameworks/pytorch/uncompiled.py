"""Hides a hook from `torch.compile`, so that it adds no graph break and no recompilation."""

import functools
from typing import Any

import torch

from ...hooks import Function
from . import internals


def uncompiled(original: Function, hooked: Function, needless: Function = lambda *_: False) -> Function:
    """`hooked` in eager code, unless that is `needless` for the arguments. The compiler sees `original` alone."""
    eager = hidden(hooked)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or needless(*args):
            return original(*args, **kwargs)
        return eager(*args, **kwargs)

    # A compiled function that breaks here runs this frame next; it must not be compiled as one of its own.
    return skipped(wrapper, callees=False)


def hidden(hook: Function) -> Function:
    return internals.never_compiled(lambda *args, **kwargs: hook(*args, **kwargs))


def skipped(function: Function, callees: bool = True) -> Function:
    frames, code = internals.frames, function.__code__
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        frames.set_code_exec_strategy(code, strategy)
    else:
        frames.skip_code(code)
    return function
