"""Chooses the runs that a run is compared with."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import GradHealthError, OptionError
from ..records import Row
from .findings import CRITICAL, WARNING
from .profile import Profile, profile_of
from .reader import Reader

HOW_MANY = 3
_MOST_TAGGED = 8
_LOOK_BACK = 30  # earlier runs that are opened in the search
_FEWEST_STEPS = 20  # a smoke test is no baseline
_ALIKE = 0.7  # share of the matrices, so that a new head or one more layer is still the same model
_GIVEN, _TAGGED = "given", "tagged as baselines"


@dataclass
class Choice:
    runs: list[Row] = field(default_factory=list)
    reason: str = "no earlier healthy run of this architecture was found in the experiment"

    @property
    def by_a_person(self) -> bool:
        return self.reason in (_GIVEN, _TAGGED)

    @property
    def joined_ids(self) -> str | None:
        """As in the column `baselines`."""
        return ",".join(run["run_id"] for run in self.runs) or None


def choose(
    reader: Reader, run: Row, profile: Profile, given: Sequence[str] = (), consensus: "Consensus | None" = None
) -> Choice:
    """Those that a person chose; else those of the `consensus`, if there is one; else the run's predecessors."""
    if not profile.steps:
        return Choice(reason="nothing was recorded")
    if choice := _named(reader, run, profile, given):
        return choice
    return consensus.choose(run, profile) if consensus else _predecessors(reader, run, profile)


def shapes_of(streams: Sequence[Row]) -> Counter[str]:
    return sum((Counter(stream["shapes"]) for stream in streams), Counter())


def likeness(ours: Counter[str], theirs: Counter[str]) -> float:
    """Share of the matrices that the models have in common, by shape, so that names and wrappers do not count."""
    matrices = [Counter({shape: n for shape, n in side.items() if "x" in shape}) for side in (ours, theirs)]
    ours, theirs = matrices if all(matrices) else (ours, theirs)
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def same_architecture(ours: Profile, theirs: Profile) -> bool:
    return likeness(shapes_of(ours.latest_streams), shapes_of(theirs.latest_streams)) >= _ALIKE


def _named(reader: Reader, run: Row, profile: Profile, given: Sequence[str]) -> Choice | None:
    """The baselines that a person chose: in the call, in `autolog()`, or by a tag."""
    if given:
        if set(given) == {run["run_id"]}:
            raise OptionError("A run cannot be its own baseline.")
        runs = [reader.run(run_id) for run_id in dict.fromkeys(given) if run_id != run["run_id"]]
        for other in runs:
            if not profile_of(reader, other).steps:
                raise OptionError(f"Baseline run {other['run_id']} has no gradient record.")
        return Choice(runs, _GIVEN)
    if profile.options["baseline"]:
        try:
            return _named(reader, run, profile, profile.options["baseline"])
        except GradHealthError as error:
            return Choice(reason=f"the baseline given to autolog() cannot be used. {error}".rstrip("."))
    tagged = reader.tagged(run["experiment_id"])
    if run["is_baseline"]:
        return Choice(reason="this run is itself tagged as a baseline")
    usable = [other for other in tagged if same_architecture(profile, profile_of(reader, reader.filled(other)))]
    return Choice(usable[-_MOST_TAGGED:], _TAGGED) if usable else None


def _predecessors(reader: Reader, run: Row, profile: Profile) -> Choice:
    earlier = [
        other
        for other in reader.runs(run["experiment_id"])
        if other["run_state"] == "FINISHED"
        and other["run_id"] != run["run_id"]
        and (other["end_time"] or 0) <= run["start_time"]
        # The tag holds that run's own comparison. Working it out here would go back through the whole experiment.
        and other["tagged_status"] not in (WARNING, CRITICAL)
    ]
    earlier.sort(key=lambda other: (other["tagged_status"] is not None, other["end_time"] or 0), reverse=True)
    chosen: list[Row] = []
    for other in earlier[:_LOOK_BACK]:
        theirs = profile_of(reader, reader.filled(other))
        if fit_to_serve(other, theirs) and same_architecture(profile, theirs):
            chosen.insert(0, other)
            if len(chosen) == HOW_MANY:
                break
    return Choice(chosen, "the latest healthy runs before it") if chosen else Choice()


def fit_to_serve(run: Row, profile: Profile) -> bool:
    return not run["missing"] and profile.clean and profile.steps >= _FEWEST_STEPS


class Consensus:
    """Baselines for the runs of a whole experiment, whatever their order: the recipe that most healthy runs share."""

    def __init__(self, runs: Sequence[tuple[Row, Profile]]) -> None:
        self._fit = [pair for pair in runs if pair[0]["run_state"] == "FINISHED" and fit_to_serve(*pair)]
        self._leaders: dict[frozenset, tuple[set[str], list[Row]]] = {}

    def choose(self, run: Row, profile: Profile) -> Choice:
        key = frozenset(shapes_of(profile.latest_streams).items())
        if key not in self._leaders:
            group = self._leading(profile)
            self._leaders[key] = ({other["run_id"] for _, other in group}, _representatives(group))
        members, chosen = self._leaders[key]
        if run["run_id"] in members:
            return Choice(reason="it follows the experiment's leading recipe")
        if not chosen:
            return Choice(reason="the experiment has no healthy run of this architecture")
        return Choice(chosen, "the experiment's leading recipe")

    def _leading(self, profile: Profile) -> list[tuple[float, Row]]:
        groups: dict[str, list[tuple[float, Row]]] = {}
        for run, theirs in self._fit:
            if same_architecture(profile, theirs):
                loss = float("inf") if theirs.final_loss is None else theirs.final_loss
                groups.setdefault(theirs.recipe, []).append((loss, run))
        ranked = [sorted(group, key=lambda entry: (entry[0], entry[1]["run_id"])) for group in groups.values()]
        return min(ranked, key=_merit, default=[])


def _representatives(group: list[tuple[float, Row]]) -> list[Row]:
    """The best, the worst, and one between, drawn by its loss. The median would change with most new runs, and then
    every comparison in the experiment would have to be worked out again."""
    between = sorted(group[1:-1], key=lambda entry: zlib.crc32(repr(entry[0]).encode()))
    return [run for _, run in (*group[:1], *between[:1], *group[1:][-1:])]


def _merit(group: list[tuple[float, Row]]) -> tuple[int, float, str]:
    """Of runs in order of loss. Least for enough runs, then for a low median loss; the id only breaks a tie."""
    return -min(len(group), HOW_MANY), group[len(group) // 2][0], group[0][1]["run_id"]
