"""Shows a finding under the cell that caused it."""

import sys
from typing import Any

from ..capture.autologger import Autologger
from ..hooks import register


def listen(autologger: Autologger) -> None:
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", bool)()
    if not shell:
        return

    def cell_ended(*_: object) -> None:
        for run in autologger.open_runs():
            run.receive()
            run.writer.review(wait=True)

    def add(callback: object) -> None:
        shell.events.register("post_run_cell", callback)
        autologger.hooks.on_remove(lambda: shell.events.unregister("post_run_cell", callback))

    register(add, cell_ended)
