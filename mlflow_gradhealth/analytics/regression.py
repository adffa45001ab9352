"""Sets each of a run's fits against its baselines, and gives what the comparing rules find."""

import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from ..criterion import Criterion
from . import loading, outcome, rules, scores
from .architecture import architecture_of, likeness
from .champion import Entry
from .comparison import BaselineComparison
from .fits import Fit
from .history import History
from .profile import Profile, profile_of
from .reader import Reader
from .rows import FindingRow, Run
from .summary import fits_of

_COMMIT = "(source commit)"
_KEPT_BASELINES = 8
_recent: WeakKeyDictionary[Reader, dict[tuple[str, str], History]] = WeakKeyDictionary()


def nothing_to_tell(fit: Fit, baselines: Sequence[Entry], criterion: Criterion) -> bool:
    """Whether the summaries alone show the same recipe and no worse a run. Then no record need be read."""
    theirs = [entry.fit for entry in baselines]
    if not all(fit.same_recipe(other) for other in theirs[-1:]):
        return False
    result = outcome.of(fit, theirs, criterion) if theirs else None
    return not (result and result.worse)


def comparisons(
    reader: Reader, run: Run, profile: Profile, fit: Fit, baselines: Sequence[Entry], criterion: Criterion
) -> list[BaselineComparison]:
    """One for each of the fit's models, against the most similar model of each baseline."""
    theirs = [opened for entry in baselines if (opened := _opened(reader, entry, criterion))]
    if not theirs:
        return []
    fit = next(one for one in fits_of(reader, run, profile, criterion.metric) if one.streams[0] == fit.streams[0])
    ours = _together([loading.load_joined(reader.store, run["run_id"], profile.streams, key) for key in fit.streams])
    found = []
    for place, history in enumerate(ours):
        twins = [_twin(history, place, histories) for _, histories in theirs]
        keys = {stream["stream"] for stream in history.attempts}
        comparison = BaselineComparison(history, twins, [row for row in profile.faults if row["stream"] in keys])
        comparison.fit, comparison.their_fits = fit, [other for other, _ in theirs]
        if len(ours) > 1 and outcome.measure_of([fit, *comparison.their_fits], criterion) == outcome.TRAINING_LOSS:
            comparison.fit = _alone(fit, history)
            comparison.their_fits = list(map(_alone, comparison.their_fits, twins))
        comparison.criterion, comparison.in_search = criterion, run["parent_id"] is not None
        found.append(comparison)
    for comparison in found:
        comparison.changed_elsewhere = any(other.changed for other in found if other is not comparison)
    return found


def _opened(reader: Reader, entry: Entry, criterion: Criterion) -> tuple[Fit, list[History]] | None:
    """A baseline's fit with the whole course of its metrics, and its histories."""
    run = reader.filled(entry.run, by_id=entry.run["aged_out"])
    profile = profile_of(reader, run)
    for fit in fits_of(reader, run, profile, criterion.metric):
        if entry.fit.streams[0] in fit.streams:
            return fit, _together([_baseline(reader, run, profile, key) for key in fit.streams])
    return None


def _together(histories: list[History]) -> list[History]:
    for history in histories:
        history.others = [other for other in histories if other is not history]
    return sorted(histories, key=lambda history: history.attempts[0]["time"])


def _baseline(reader: Reader, run: Run, profile: Profile, stream: str) -> History:
    """In a pass over an experiment, one run after another has the same baselines."""
    recent, key = _recent.setdefault(reader, {}), (run["run_id"], stream)
    if key not in recent:
        recent[key] = loading.load_joined(reader.store, run["run_id"], profile.streams, stream)
    recent[key] = recent.pop(key)
    if len(recent) > _KEPT_BASELINES:
        del recent[next(iter(recent))]
    return recent[key]


def _twin(history: History, place: int, candidates: Sequence[History]) -> History:
    if len(candidates) == 1:
        return candidates[0]
    ours, trained = architecture_of([history]), _trained(history)
    fit = [
        (likeness(ours, architecture_of([other])), _trained(other) == trained, -abs(at - place))
        for at, other in enumerate(candidates)
    ]
    return candidates[fit.index(max(fit))]


def _trained(history: History) -> list[str]:
    return sorted(history.weights.loc[history.trained, "shape"])


def _alone(fit: Fit, history: History) -> Fit:
    """Models that train together each have a loss of their own."""
    return fit._replace(loss=scores.of_loss(history), steps=history.last_step + 1)


def findings(compared: Sequence[BaselineComparison], ignore: Sequence[str], failed: list[str]) -> list[FindingRow]:
    comparing = [rule for rule in rules.RULES.values() if rule.compares]
    rows: list[FindingRow] = []
    for comparison in compared:
        found = (finding for rule in comparing for finding in rules.apply(rule, comparison, failed))
        for row in (finding.row(comparison.history) for finding in rules.not_silenced(found, ignore)):
            if all(row["message"] != other["message"] for other in rows):  # as the models of an ensemble would say
                rows.append(row)
    return rows


def first_commit(run: Run, fit: Fit, baselines: Sequence[Entry], setbacks: Sequence[Entry]) -> str:
    """A sentence with a space before it, if the regression came with other code than the baselines ran."""
    first = next((entry.run for entry in setbacks if fit.same_recipe(entry.fit)), run)
    good, bad = baselines[-1].run["source_commit"], first["source_commit"]
    if not bad or bad == good:
        return ""
    where = "" if first is run else f", in run {first['run_name']}"
    return f" It first shows at commit {bad[:10]}{where}" + (
        f"; the last baseline ran at {good[:10]}." if good else "."
    )


def differing_params(run: Run, baselines: Sequence[Run]) -> pd.DataFrame:
    """The MLflow parameters, and the source commit, whose value no baseline has."""
    ours, *theirs = (json.loads(row["params"]) | {_COMMIT: row["source_commit"]} for row in (run, *baselines))
    rows: list[Any] = []
    for name in sorted({name for params in (ours, *theirs) for name in params}) if theirs else ():
        values = list(dict.fromkeys(params.get(name) for params in theirs))
        if ours.get(name) not in values:
            rows.append([name, ours.get(name), ", ".join(value for value in values if value is not None) or None])
    return pd.DataFrame(rows, columns=["param", "value", "baseline_value"], dtype=object)
