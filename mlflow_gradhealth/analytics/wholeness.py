"""Tells whether a store has all of a run's record."""

import json
import re
from collections.abc import Collection

from ..records import EVENTS, Event
from ..store import Store
from .loading import streams_of
from .rows import Run
from .wording import count

NO_END = "it has no end yet, so the run is still training, or its trainer was killed"
_NUMBERED = re.compile(r"(\w+)-(\d{8})-(\d{8})\.parquet")  # the writer, and its first and last segment


def missing(store: Store, run: Run, unreadable: Collection[str] = (), training_here: bool = False) -> str | None:
    """What the record lacks, if anything. One that this very process is writing needs no end."""
    if unreadable:
        return f"{count(len(unreadable), 'chunk')} of it cannot be read"
    run_id, expected = run["run_id"], json.loads(run["expected_chunks"] or "null")
    names, streams = store.chunk_names(run_id), streams_of(store, run_id)
    if not (streams or names):
        return None if expected is None else "none of its chunks has arrived"
    if not names.issuperset(expected or ()) or _has_gap(names):
        return "some of its chunks have not arrived, or were removed"
    if training_here:
        return None
    # A trainer that was killed and started again leaves an attempt without an end, which the status does not go by.
    latest = {row["model"]: row["attempt"] for row in streams}
    events = store.frame(EVENTS, run_id, columns=["stream", "kind"])
    ended = set(events["stream"][events["kind"] == Event.ENDED])
    if all(row["stream"] in ended for row in streams if row["attempt"] == latest[row["model"]]):
        return None
    return NO_END if run["end_time"] is None else "its last rows have not arrived"


def _has_gap(names: Collection[str]) -> bool:
    reached: dict[str, int] = {}
    for writer, first, last in sorted(match.groups() for name in names if (match := _NUMBERED.fullmatch(name))):
        if int(first) > reached.get(writer, 0) + 1:
            return True
        reached[writer] = max(int(last), reached.get(writer, 0))
    return False
