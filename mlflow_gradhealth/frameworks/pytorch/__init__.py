"""PyTorch. All hooks are global: nothing is ever attached to the user's model, optimizer or tensors."""

import torch

from ...errors import warn_once
from ...recording.session import Session
from . import internals


def install(session: Session) -> None:
    if internals.missing:
        warn_once(f"PyTorch training is not recorded: version {torch.__version__} has no {internals.missing[0]}.")
        return
    from . import adjustments, compiling, formats, huggingface, lightning, saving
    from .forward import ForwardWatch
    from .job import Job
    from .loop import Loop

    forward, job = ForwardWatch(session), Job(session)
    loop = Loop(session, forward, job)
    compiling.install(session.hooks, forward)
    adjustments.install(session.hooks, loop)
    saves = saving.Saving(session, forward, job)
    for adapter in (saving, formats, lightning, huggingface):
        adapter.install(saves)
