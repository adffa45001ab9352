"""Sets a run's trainings against those of its baselines, and merges what that shows with the run's own findings."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from weakref import WeakKeyDictionary

import pandas as pd

from ..records import Row
from . import loading, rules
from .baselines import likeness
from .contrast import Contrast
from .findings import INFO, Finding
from .profile import Profile, finding_row, profile_of
from .reader import Reader
from .training import Training

_COMMIT = "(source commit)"
_KEPT_BASELINES = 6
_recent: WeakKeyDictionary[Reader, dict[tuple[str, str], Training]] = WeakKeyDictionary()


def contrasts(reader: Reader, run: Row, profile: Profile, baselines: Sequence[Row]) -> list[Contrast]:
    """One for each stream of the latest attempt, against the most similar stream of each baseline."""
    found = []
    trainings = [loading.load(reader.store, run["run_id"], stream, True) for stream in profile.latest_streams]
    for place, (stream, training) in enumerate(zip(profile.latest_streams, trainings, strict=True)):
        training.others = [other for other in trainings if other is not training]
        theirs = []
        for other in baselines:
            streams = list(enumerate(profile_of(reader, other).latest_streams))
            shapes: Counter[str] = Counter(stream["shapes"])
            fit = [(likeness(shapes, Counter(twin["shapes"])), -abs(at - place)) for at, twin in streams]
            _, twin = streams[fit.index(max(fit))]
            theirs.append((other, _baseline(reader, other["run_id"], twin)))
        own = [row for row in profile.findings if row["stream"] == stream["stream"]]
        found.append(Contrast(run, training, theirs, own))
    return found


def _baseline(reader: Reader, run_id: str, stream: Row) -> Training:
    """In a pass over an experiment, one run after another has the same baselines."""
    recent, key = _recent.setdefault(reader, {}), (run_id, stream["stream"])
    recent[key] = recent.pop(key) if key in recent else loading.load(reader.store, run_id, stream, True)
    if len(recent) > _KEPT_BASELINES:
        del recent[next(iter(recent))]
    return recent[key]


def judge(reader: Reader, run: Row, profile: Profile, baselines: Sequence[Row]) -> list[Row]:
    """All of the run's findings, in order."""
    rows = []
    for contrast in contrasts(reader, run, profile, baselines):
        stream = contrast.training.stream["stream"]
        own = [row for row in profile.findings if row["stream"] == stream]
        findings = [Finding(**{field.name: row[field.name] for field in fields(Finding)}) for row in own]
        new = [found for rule in rules.RULES.values() if rule.compares for found in rules.apply(rule, contrast)]
        merged = rules.ordered([*findings, *rules.ordered(new, profile.options["ignore"])], ())
        rows += [finding_row(finding, contrast.training) for finding in merged]
    rows.sort(key=lambda row: row["severity"] == INFO)
    return rows + [row for row in profile.findings if row["attempt"] != profile.attempt]


def differing_params(run: Row, baselines: Sequence[Row]) -> pd.DataFrame:
    """The MLflow parameters, and the source commit, whose value no baseline has."""
    ours, *theirs = (json.loads(row["params"]) | {_COMMIT: row["source_commit"]} for row in (run, *baselines))
    rows = []
    for name in sorted({name for params in (ours, *theirs) for name in params}) if theirs else ():
        values = list(dict.fromkeys(params.get(name) for params in theirs))
        if ours.get(name) not in values:
            rows.append([name, ours.get(name), ", ".join(value for value in values if value is not None) or None])
    return pd.DataFrame(rows, columns=["param", "value", "baseline_value"], dtype=object)
