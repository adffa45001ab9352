"""The seam through which live diagnosis follows a recording."""

from typing import Protocol

from ..chunks import Tables


class Observer(Protocol):
    critical: bool  # a critical finding has been made
    stop: str | None  # why training should end, once `stop_on` is reached

    def see(self, rows: Tables, urgent: bool) -> bool:
        """On the writer thread, with new rows. Returns whether they should be uploaded at once."""

    def delivered(self, final: bool) -> None:
        """On a thread of its own, after an upload. May use the network and the side store."""

    def between_steps(self) -> None:
        """On the training thread. Tells the user of new findings."""

    def finish(self) -> None:
        """On the thread that ended the run, last of all."""
