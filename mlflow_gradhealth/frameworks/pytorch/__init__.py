"""PyTorch. All hooks are global: nothing is ever attached to the user's model, optimizer or tensors."""

from ...recording.session import Session
from . import adjustments, compiling, formats, huggingface, lightning, saving
from .forward import ForwardWatch
from .job import Job
from .loop import Loop


def install(session: Session) -> None:
    forward, job = ForwardWatch(session), Job(session)
    loop = Loop(session, forward, job)
    compiling.install(session.hooks, forward)
    adjustments.install(session.hooks, loop)
    saves = saving.Saving(session, forward, job)
    for adapter in (saving, formats, lightning, huggingface):
        adapter.install(saves)
