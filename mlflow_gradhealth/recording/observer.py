"""The seam through which live diagnosis follows a recording."""

from typing import Protocol

from ..chunks import Tables


class Observer(Protocol):
    critical: bool  # a critical finding has been made

    def see(self, rows: Tables, urgent: bool) -> bool:
        """On the writer thread, with new rows. Returns whether they should be uploaded at once."""

    def delivered(self, final: bool) -> None:
        """On the sender thread, after an upload. May use the network."""

    def between_steps(self) -> None:
        """On the training thread. May call the user back, or raise `TrainingStopped`."""

    def finish(self) -> None:
        """On the thread that ended the run, last of all."""
