"""The only code that imports a framework. Each adapter is installed when the user imports its framework."""

import importlib
from functools import partial
from types import ModuleType

from ..capture.autologger import Autologger

# The module whose import we wait for, and our module with an `install(autologger)`.
ADAPTERS = {
    "torch": ".pytorch",
    "tensorflow": ".tensorflow",
    "keras": ".keras",
}


def install(autologger: Autologger) -> None:
    for trigger, adapter in ADAPTERS.items():
        autologger.hooks.when_imported(trigger, partial(_install, autologger, adapter))


def _install(autologger: Autologger, adapter: str, _: ModuleType) -> None:
    importlib.import_module(adapter, __name__).install(autologger)
