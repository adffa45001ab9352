"""PyTorch. All hooks are global: nothing is ever attached to the user's model, optimizer or tensors."""

from ...recording.session import Session
from . import adjustments, compiling, saving
from .forward import ForwardWatch
from .loop import Loop


def install(session: Session) -> None:
    forward = ForwardWatch(session)
    loop = Loop(session, forward)
    compiling.install(session.hooks, forward)
    adjustments.install(session.hooks, loop)
    saving.install(session, forward)
