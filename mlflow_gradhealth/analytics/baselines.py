"""Chooses the runs that a run is compared with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..criterion import Criterion
from ..errors import GradHealthError, OptionError
from .architecture import Architecture, difference
from .champion import Entry, Standing, Timeline
from .fits import Fit
from .profile import Profile, profile_of
from .reader import Reader
from .rows import Run
from .summary import Summary, fits_of, judged_at, known_summary, summary_of, with_metric

_MOST_TAGGED = 8
# Runs without a summary tag, whose records are fetched for one verdict. `sync` gives all of them their tags.
_TRAINER_FETCHES, _READER_FETCHES = 6, 100
_GIVEN, _TAGGED, _CHAMPION = "given", "tagged as baselines", "the latest runs of the champion recipe"
_NONE_FOUND = "no sound run of this architecture ended before it in the experiment"


@dataclass
class Choice:
    by_fit: list[Sequence[Entry]] = field(default_factory=list)  # for each of the run's fits
    reason: str = _NONE_FOUND
    recalled: Sequence[str] = ()  # their ids, where the choice was not made again

    @property
    def runs(self) -> list[Run]:
        return list({entry.run["run_id"]: entry.run for entries in self.by_fit for entry in entries}.values())

    @property
    def automatic(self) -> bool:
        return self.reason == _CHAMPION

    @property
    def joined_ids(self) -> str | None:
        """As in the column `baselines`."""
        return ",".join(self.recalled or (run["run_id"] for run in self.runs)) or None


class Baselines:
    """For any number of runs, as the server was when the reader first asked."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._fetches = reader, _TRAINER_FETCHES if reader.nearby else _READER_FETCHES
        self._summaries: dict[str, Summary | None] = {}
        self._timelines: dict[tuple, Timeline] = {}
        self._by_architecture: dict[str, dict[Architecture, list[Run]]] = {}
        self._tagged: dict[str, list[Run]] = {}
        self._streams: dict[str, dict[str, Architecture]] = {}

    @property
    def left_some_out(self) -> bool:
        """Whether more runs lacked their tags than could be fetched."""
        return self._fetches < 0

    def summary(self, run: Run, profile: Profile | None = None) -> Summary:
        """Of a run that has been `filled`."""
        if profile is None or (found := self._summaries.get(run["run_id"])) is None:
            found = self._summaries[run["run_id"]] = summary_of(self._reader, run, profile)
        return found

    def choose(
        self, run: Run, profile: Profile, fits: Sequence[Fit], criterion: Criterion, given: Sequence[str] = ()
    ) -> Choice:
        """Those given; else those tagged; else the latest runs of the champion."""
        if not fits:
            return Choice(reason="nothing was recorded")
        if given:
            return self._given(run, fits, criterion, given)
        if named := profile.options["baseline"]:
            try:
                return self._given(run, fits, criterion, named)
            except GradHealthError as error:
                return Choice(reason=f"the baseline given to autolog() cannot be used. {error}".rstrip("."))
        if run["is_baseline"]:
            return Choice(reason="this run is itself tagged as a baseline")
        tagged = [_alike(fit, self._tagged_entries(run, fit, criterion))[-_MOST_TAGGED:] for fit in fits]
        if any(tagged):
            return Choice(list(tagged), _TAGGED)
        chosen = [self.standing(run, fit, criterion).baselines(fit, criterion) for fit in fits]
        return Choice(list(chosen), _CHAMPION) if any(chosen) else Choice()

    def standing(self, run: Run, fit: Fit, criterion: Criterion, at_the_end: bool = False) -> Standing:
        """Among the runs that ended before this one, or else among all."""
        ended = self._reader.judged_at.get(run["run_id"]) or judged_at(run) or run["end_time"] or math.inf
        return self.timeline(run, fit, criterion).before(math.inf if at_the_end else ended)

    def timeline(self, run: Run, fit: Fit, criterion: Criterion) -> Timeline:
        """Of the runs that this one can be compared with."""
        groups = self._grouped(run, fit)
        resumed = self._resumes(run, fit)
        key = (run["experiment_id"], fit.architecture, criterion, resumed)
        if key not in self._timelines:
            alike = (runs for architecture, runs in groups.items() if not difference(fit.architecture, architecture))
            ended = {other["run_id"]: other for runs in alike for other in runs}
            entries = _alike(fit, [entry for other in ended.values() for entry in self._entries(other, criterion)])
            # A run that went on from another's weights had a head start, so it is a baseline only for its like.
            usable = [entry for entry in entries if resumed or not self._resumes(entry.run, entry.fit)]
            self._timelines[key] = Timeline(usable, criterion)
        return self._timelines[key]

    def holds(self, run: Run, summary: Summary, criterion: Criterion) -> bool:
        """Whether it became one of the champion's runs. One that is about to end is taken to end well."""
        fit = summary.fits[-1]
        timeline = self.timeline(run, fit, criterion)
        if run["run_id"] not in self._reader.judged_at:
            return run["run_id"] in timeline.held
        standing = self.standing(run, fit, criterion)
        entries = [Entry(run, one, summary.clean, summary.fits) for one in summary.fits]
        return any(entry in timeline.after(standing, entry).champion for entry in entries)

    def exclude(self, run: Run) -> None:
        """Its tag called it sound, and its record turns out not to be whole."""
        self._summaries[run["run_id"]] = summary_of(self._reader, run)
        self._timelines.clear()

    def _resumes(self, run: Run, fit: Fit) -> bool:
        source = self._streams[run["experiment_id"]].get(fit.source or "")
        return fit.first_step > 0 or (source is not None and not difference(fit.architecture, source))

    def _grouped(self, run: Run, fit: Fit) -> dict[Architecture, list[Run]]:
        """The experiment's runs that have ended."""
        if (experiment_id := run["experiment_id"]) not in self._by_architecture:
            groups: dict[Architecture, list[Run]] = {}
            streams = self._streams[experiment_id] = {}
            ended = [one for one in self._reader.candidates(experiment_id, fit.architecture.key) if one["end_time"]]
            until = run["end_time"] or math.inf
            for other in sorted(ended, key=lambda one: ((one["end_time"] or 0) > until, -(one["end_time"] or 0))):
                for one in summary.fits if (summary := self._summary(other)) else ():
                    groups.setdefault(one.architecture, []).append(other)
                    streams[one.streams[0]] = one.architecture
            self._by_architecture[experiment_id] = groups
        return self._by_architecture[experiment_id]

    def _summary(self, run: Run, needed: bool = False) -> Summary | None:
        if run["run_id"] not in self._summaries or (needed and not self._summaries[run["run_id"]]):
            found = known_summary(run)
            if not found and not run["aged_out"] and self._may_fetch(run, needed):
                found = summary_of(self._reader, self._reader.filled(run))
            self._summaries[run["run_id"]] = found or Summary.parse(run["tagged_summary"])
        return self._summaries[run["run_id"]]

    def _may_fetch(self, run: Run, needed: bool) -> bool:
        if needed or run["whole"] or self._reader.has_filled(run):
            return True
        if run["run_state"] != "FINISHED" or not (run["expected_chunks"] or run["profile"] or self._reader.offline):
            return False
        self._fetches -= 1
        return self._fetches >= 0

    def _entries(self, run: Run, criterion: Criterion) -> list[Entry]:
        if (summary := self._summary(run)) is None:
            return []
        sound, fits = summary.clean and run["run_state"] == "FINISHED", with_metric(run, summary.fits, criterion.metric)
        return [Entry(run, fit, sound, fits) for fit in fits]

    def _tagged_entries(self, run: Run, fit: Fit, criterion: Criterion) -> list[Entry]:
        if (experiment_id := run["experiment_id"]) not in self._tagged:
            listed = self._reader.candidates(experiment_id, fit.architecture.key)
            self._tagged[experiment_id] = [one for one in listed if one["is_baseline"] and self._summary(one, True)]
        return [entry for other in self._tagged[experiment_id] for entry in self._entries(other, criterion)]

    def _given(self, run: Run, fits: Sequence[Fit], criterion: Criterion, given: Sequence[str]) -> Choice:
        if set(given) == {run["run_id"]}:
            raise OptionError("A run cannot be its own baseline.")
        entries = []
        for run_id in (run_id for run_id in dict.fromkeys(given) if run_id != run["run_id"]):
            other = self._reader.run(run_id)
            if not (theirs := fits_of(self._reader, other, profile_of(self._reader, other), criterion.metric)):
                raise OptionError(f"Baseline run {run_id} has no gradient record.")
            if all(reasons := [difference(fit.architecture, one.architecture) for fit in fits for one in theirs]):
                raise OptionError(f"Baseline run {run_id} is of another architecture: {reasons[-1]}.")
            if problem := criterion.missing_from(run_id, other["metrics"]):
                raise OptionError(problem)
            entries += [Entry(other, one, True, theirs) for one in theirs]
        return Choice([_alike(fit, entries) for fit in fits], _GIVEN)


def _alike(fit: Fit, entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not difference(fit.architecture, entry.fit.architecture)]
