"""Follows an experiment's runs in the order in which they ended, to tell which recipe was the champion when.

It is a pure function of the runs' summaries, so a trainer that has only their tags reaches the same answer as a
reader that has their whole records.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ..criterion import Criterion
from . import outcome
from .fits import Fit
from .rows import Run

HOW_MANY = 3
_FEWEST_STEPS = 20  # a smoke test is no baseline
_FULL_LENGTH = 0.7  # share of the samples that the recipe's other runs saw
_OTHER_FLOW = math.log(2.5)
_MOST_SETBACKS = 50  # recipes that lost, among which the first run of one is looked up


@dataclass(frozen=True, eq=False)
class Entry:
    run: Run
    fit: Fit
    sound: bool  # it ran its course, and its own record has no warning
    beside: Sequence[Fit] = ()  # the fits of its run

    @property
    def ended(self) -> float:
        return self.run["end_time"] or 0.0

    @property
    def samples(self) -> float:
        return self.fit.steps * (self.fit.batch_size or 1)


@dataclass(frozen=True)
class Standing:
    champion: tuple[Entry, ...] = ()  # the latest runs of the recipe that last beat or matched its baselines
    # Those of an earlier champion that was better and was only matched, so that small steps back do not add up.
    best: tuple[Entry, ...] = ()
    drift: float = 0.0  # by how much runs have got worse since then with no change of recipe
    setbacks: tuple[Entry, ...] = ()  # the first run of each recipe that has lost since the champion's last run

    def baselines(self, fit: Fit, criterion: Criterion) -> tuple[Entry, ...]:
        if not self.champion or fit.same_recipe(self.champion[-1].fit):
            return self.champion
        # A script that trains several recipes in one run has changed nothing when it is run again.
        last = self.champion[-1]
        if twin := next((other for other in last.beside if fit.same_recipe(other)), None):
            return (replace(last, fit=twin),)
        if self.best and not is_worse(fit, self.champion, criterion) and is_worse(fit, self.best, criterion):
            return self.best
        return self.champion


def is_worse(fit: Fit, baselines: Sequence[Entry], criterion: Criterion) -> bool:
    result = outcome.of(fit, [entry.fit for entry in baselines], criterion)
    return bool(result and result.worse)


class Timeline:
    def __init__(self, entries: Iterable[Entry], criterion: Criterion) -> None:
        """`entries` are comparable with each other."""
        self._criterion = criterion
        self._times: list[float] = []
        self._standings = [Standing()]
        self.held: set[str] = set()  # the runs that were among the champion's
        self._in_line: dict[tuple[str, str], tuple[Entry, ...]] = {}
        ordered = sorted(entries, key=lambda entry: (entry.ended, entry.run["run_id"]))
        for time, together in groupby(ordered, key=lambda entry: entry.ended):
            standing = self._standings[-1]
            for entry in together:
                standing = self.after(standing, entry)
                if entry in standing.champion:
                    self.held.add(entry.run["run_id"])
            self._times.append(time)
            self._standings.append(standing)

    def before(self, time: float) -> Standing:
        return self._standings[bisect_left(self._times, time)]

    def kept_up(self, run: Run, fit: Fit, baselines: Sequence[Entry]) -> bool:
        """Whether it was already seen to have the recipe of these very baselines, and to be no worse."""
        return self._in_line.get((run["run_id"], fit.streams[0])) is baselines

    def after(self, standing: Standing, entry: Entry) -> Standing:
        fit, champion, metric = entry.fit, standing.champion, self._criterion.metric
        fit_to_serve = entry.sound and fit.steps >= _FEWEST_STEPS and (not metric or metric in fit.metrics)
        if not champion:
            return Standing((entry,)) if fit_to_serve else standing
        result = outcome.of(fit, [other.fit for other in champion], self._criterion)
        worse = bool(result and result.worse)
        if fit.same_recipe(champion[-1].fit) and not (worse and _flow_departs(fit, champion[-1].fit)):
            if not worse:
                self._in_line[entry.run["run_id"], fit.streams[0]] = champion
            return self._joined(standing, entry, result) if fit_to_serve else standing
        if worse or (standing.best and is_worse(fit, standing.best, self._criterion)):
            known = len(standing.setbacks) >= _MOST_SETBACKS or any(fit.same_recipe(o.fit) for o in standing.setbacks)
            return standing if known else replace(standing, setbacks=(*standing.setbacks, entry))
        # One that was cut short has not shown that it matches them.
        if not fit_to_serve or (result and result.at_equal_steps and _is_short(entry, champion)):
            return standing
        best = standing.best or champion
        against_best = outcome.of(fit, [other.fit for other in best], self._criterion)
        if not (against_best and against_best.gap > 0) or entry.run["datasets"] != best[-1].run["datasets"]:
            return Standing((entry,))
        return Standing((entry,), best, standing.drift)

    def _joined(self, standing: Standing, entry: Entry, result: outcome.Outcome | None) -> Standing:
        """Another run of the champion's recipe. If it is worse, the data has changed, and the next is held to that."""
        champion = standing.champion
        if _is_short(entry, champion) and (result is None or result.at_equal_steps):
            return standing
        runs = (*(other for other in champion if not self._was_cut_short(other, entry)), entry)[-HOW_MANY:]
        since_last = standing.best and outcome.of(entry.fit, [champion[-1].fit], self._criterion)
        if not since_last or entry.run["datasets"] != champion[-1].run["datasets"]:
            return Standing(runs)
        drift = standing.drift + since_last.gap
        return Standing(runs, standing.best, drift) if abs(drift) < since_last.margin / 2 else Standing(runs)

    def _was_cut_short(self, earlier: Entry, later: Entry) -> bool:
        result = _is_short(earlier, [later]) and outcome.of(earlier.fit, [later.fit], self._criterion)
        return bool(result and result.at_equal_steps)


def _is_short(entry: Entry, others: Sequence[Entry]) -> bool:
    return all(entry.samples < _FULL_LENGTH * other.samples and entry.fit.steps < other.fit.steps for other in others)


def _flow_departs(ours: Fit, theirs: Fit) -> bool:
    return any(abs(a - b) > _OTHER_FLOW for a, b in zip(ours.flow, theirs.flow, strict=False))
