"""What a practitioner would say of each run, from its final metric and those of the runs that ended before it.

The policy was fixed before any verdict was seen. Never change it to suit one.
"""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from statistics import fmean
from typing import NamedTuple

from .common import Experiment, Recipe, Run

FLAGGED, HEALTHY, EITHER = "flagged", "healthy", "either"

FAILED, LEARNT = 0.1, 0.5  # shares of the way from the task's trivial error to its good one
AS_GOOD, CLEARLY_WORSE = 0.03, 0.08  # shares of the best earlier recipe's progress that a run gives up

RULES = {"lr": {"lr-regression", "lr-too-high", "lr-too-low"}, "init_scale": {"init-*"}}


class Label(NamedTuple):
    wanted: str
    best_before: float | None = None
    blames: frozenset[str] = frozenset()  # patterns for the first finding; none if any will do

    def allows(self, finding: str) -> bool:
        return not self.blames or any(fnmatchcase(finding, pattern) for pattern in self.blames)


def mean_errors(runs: list[Run]) -> dict[Recipe, float]:
    return {run.recipe: fmean(other.error for other in runs if other.recipe == run.recipe) for run in runs}


def label(experiment: Experiment, runs: list[Run]) -> Iterator[Label]:
    """A label for each of `runs`, which end in this order."""
    accepted = None  # the latest run that had to be healthy
    for index, run in enumerate(runs):
        # On other data an error says little, so only the latest accepted run counts.
        earlier = runs[:index] if experiment.same_data else [accepted] if accepted else []
        result = _label(experiment, run, earlier, accepted) if experiment.task else Label(HEALTHY)
        if result.wanted == HEALTHY:
            accepted = run
        yield result


def _label(experiment: Experiment, run: Run, earlier: list[Run], accepted: Run | None) -> Label:
    trivial, good = experiment.task

    def progress(error: float) -> float:
        return (trivial - error) / (trivial - good)

    def given_up(error: float) -> float:
        return (error - best) / (trivial - best)

    learners = {recipe: error for recipe, error in mean_errors(earlier).items() if progress(error) >= LEARNT}
    best = min(learners.values(), default=None)
    leaders = [recipe for recipe, error in learners.items() if given_up(error) <= AS_GOOD]
    blames = _blames(run.recipe, leaders or filter(None, [experiment.usual]))
    flagged, either = Label(FLAGGED, best, blames), Label(EITHER, best, blames)

    if progress(run.error) < FAILED:
        return flagged
    unharmed = Label(HEALTHY, best) if progress(run.error) >= LEARNT else either
    if best is None or experiment.nested or learners.get(run.recipe) == best or given_up(run.error) <= AS_GOOD:
        return unharmed
    repeats = accepted is not None and run.recipe == accepted.recipe
    if given_up(run.error) >= CLEARLY_WORSE:
        return either if repeats else flagged  # a repeat may be a poor seed or a poor recipe
    return unharmed if repeats else either


def _blames(recipe: Recipe, references: Iterable[Recipe]) -> frozenset[str]:
    """The rules that concern what changed since any one of `references`."""
    blames = set()
    for reference in references:
        changed = {name for name, _ in set(recipe) - set(reference)}
        blames.update(*(RULES.get(name, {"config-regression"}) for name in changed))
        if len(changed) > 1:
            blames.add("config-regression")
    return frozenset(blames)
