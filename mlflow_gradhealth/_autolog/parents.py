"""Gives a parent run its status when it ends, if this process recorded children of it."""

import contextlib

from ..analytics import parents
from ..capture.autologger import Autologger
from ..errors import GradHealthError
from ..tracking import background
from ..tracking.server import Server
from ..views import console

_WAIT_SECONDS = 10.0
_servers: dict[str, Server] = {}  # by the id of a parent that has not ended


def expect(run_id: str, server: Server) -> None:
    _servers[run_id] = server


def listen(autologger: Autologger) -> None:
    def ended(run_id: str) -> None:
        if (server := _servers.pop(run_id, None)) is None:
            return
        tagged = background.call("parent", lambda: _tag(server, run_id))
        if server.wait_for(tagged, _WAIT_SECONDS) and (result := tagged.result()) and not autologger.options.silent:
            console.parent_summary(run_id, *result)

    autologger.on_other_end.append(ended)
    autologger.on_fork.append(_servers.clear)
    autologger.hooks.on_remove(_servers.clear)


def _tag(server: Server, run_id: str) -> tuple[str, str] | None:
    with contextlib.suppress(GradHealthError):  # `gradhealth sync` does it then
        parent = server.run(run_id)
        if grandparent := parent.data.tags.get(parents.PARENT_TAG):
            expect(grandparent, server)
        return parents.tag_by_children(server, parent)
    return None
