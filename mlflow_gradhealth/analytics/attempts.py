"""Sorts a run's streams into attempts, and joins the steps that led to the final weights."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import pandas as pd

from ..records import Event, Row
from .architecture import architecture_of, difference
from .history import History
from .rows import Stream


def numbered(streams: Sequence[Any]) -> list[Stream]:
    """Rows of `STREAMS`, each with its `last_time`, in order of time and with their `attempt`.

    Each process records an attempt of its own. Processes that train at once are one attempt, with several models.
    """
    result: list[Any] = []
    current: list[Any] = []
    ordered = sorted(streams, key=lambda row: (row["attempt_started"], row["time"], row["stream"]))
    for _, group in groupby(ordered, key=lambda row: row["attempt_started"]):
        rows = list(group)
        if current and _at_once(current, rows):
            attempt, rows = current[0]["attempt"], _renamed(rows, {row["model"] for row in current})
        else:
            attempt, current = current[0]["attempt"] + 1 if current else 0, []
        current += [row | {"attempt": attempt} for row in rows]
        result += current[-len(rows) :]
    return result


def _at_once(earlier: Sequence[Row], later: Sequence[Row]) -> bool:
    process = (later[0]["host"], later[0]["process"])
    if process[1] is not None and any((row["host"], row["process"]) == process for row in earlier):
        return False
    # The clocks of two machines may differ by more than a resume takes.
    resumes = min(row["first_step"] for row in later) > min(row["first_step"] for row in earlier)
    return not resumes and later[0]["time"] < max(row["last_time"] for row in earlier)


def _renamed(rows: Sequence[Row], taken: set[str]) -> list[Row]:
    names: dict[str, str] = {}
    for model in dict.fromkeys(row["model"] for row in rows):
        name, number = model, 1
        while name in taken:
            number += 1
            name = f"{model.partition('#')[0]}#{number}"
        taken.add(names.setdefault(model, name))
    return [row | {"model": names[row["model"]]} for row in rows]


def link(histories: Sequence[History], saves: Sequence[Row]) -> None:
    """Set `parent` and `final` in the streams of these, which are in order of time."""
    for history in histories:
        history.stream["parent"], history.stream["final"] = None, True
    if histories[0].stream["attempt"] == histories[-1].stream["attempt"]:
        return
    architectures = {history: architecture_of([history]) for history in histories}
    for history in histories:
        earlier = [
            other
            for other in histories
            if other.stream["attempt"] < history.stream["attempt"]
            and not difference(architectures[history], architectures[other])
        ]
        history.stream["parent"] = _parent(history, earlier, saves)
        ancestors = line_of(history, histories)[:-1]
        # A resume leaves alone the folds or the ensemble that its model was first trained among.
        beside = {other.stream["attempt"] for other in ancestors}
        for other in earlier:
            if other in ancestors or other.stream["attempt"] not in beside:
                other.stream["final"] = False


def _parent(history: History, earlier: Sequence[History], saves: Sequence[Row]) -> str | None:
    stream, holders = history.stream, set()
    for row in saves:
        if stream["resumed_from"] and row["fingerprint"] == stream["resumed_from"] and row["stream"]:
            holders |= {row["stream"], *json.loads(row.get("holds") or "{}")}
    trained = Counter(history.weights.loc[history.trained, "shape"])

    def likelihood(other: History) -> tuple:
        same_weights = Counter(other.weights.loc[other.trained, "shape"]) == trained
        return other.stream["attempt"], same_weights, other.stream["model"] == stream["model"], other.stream["time"]

    candidates = [other for other in earlier if other.first_step < history.first_step]
    if holders:
        candidates = [other for other in candidates if other.stream["stream"] in holders]
    else:
        candidates = [other for other in candidates if history.first_step <= other.last_step + 1]
    return max(candidates, key=likelihood).stream["stream"] if candidates else None


def line_of(history: History, histories: Sequence[History]) -> list[History]:
    """The attempts that led to it, the first one first, and itself."""
    line = [history]
    while key := line[0].stream["parent"]:
        line.insert(0, next(other for other in histories if other.stream["stream"] == key))
    return line


def joined(line: Sequence[History]) -> History:
    """One history, without the steps that each attempt took after the checkpoint that the next one went on from."""
    if len(line) == 1:
        return line[0]
    parts = [earlier.until(later.first_step - 1) for earlier, later in pairwise(line)]
    by_kind = zip(*(part.frames for part in (*parts, line[-1])), strict=True)
    steps, parameters, activations, layers, weights, events, signals = (
        pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True) for frames in by_kind
    )
    first, stream = line[0].stream, line[-1].stream.copy()
    stream["first_step"], stream["resumed_from"] = first["first_step"], first["resumed_from"]
    events = events[events["kind"] != Event.ENDED]
    history = History(stream, steps, parameters, activations, layers, weights, events, signals, line[-1].finished)
    history.attempts = [part.stream for part in line]
    return history
