"""The only code that imports a framework. Each adapter is installed when the user imports its framework."""

import importlib
from functools import partial
from types import ModuleType

from ..recording.session import Session

# The module whose import we wait for, and our module with an `install(session)`.
ADAPTERS = {
    "torch": ".pytorch",
    "tensorflow": ".tensorflow",
    "keras": ".keras",
}


def install(session: Session) -> None:
    for trigger, adapter in ADAPTERS.items():
        session.hooks.when_imported(trigger, partial(_install, session, adapter))


def _install(session: Session, adapter: str, _: ModuleType) -> None:
    importlib.import_module(adapter, __name__).install(session)
