"""Chooses the runs whose rows can go. It changes nothing, in the store or in MLflow."""

from dataclasses import dataclass, field
from typing import Any

from ..analytics.description import end_time, is_baseline, start_time
from ..errors import GradHealthError, Unreachable, redact
from ..store import Store, pruning
from ..tracking.server import Gone
from .inventory import Inventory


@dataclass(frozen=True)
class Garbage:
    run_id: str
    run_name: str | None
    old: bool  # else deleted
    rows: int


@dataclass
class Plan:
    garbage: list[Garbage] = field(default_factory=list)
    baselines: int = 0  # old runs that stay, since others are judged against them
    others: int = 0  # runs that are not known to be this server's and workspace's
    problems: list[str] = field(default_factory=list)


def plan(server: Inventory, store: Store, older_than: float | None = None) -> Plan:
    """`older_than` is a point in time."""
    own, unclaimed, everyones = store.own_ids(), set(store.ids_without_origin()), pruning.recorded_ids(store)
    stored = {run["run_id"]: run for run in store.runs_where()}
    recorded = everyones & (own | unclaimed)
    experiments = {run["experiment_id"] for run in stored.values()}.intersection(server.experiment_ids())
    live = {run.info.run_id: run for experiment_id in experiments for run in server.runs(experiment_id)}
    result, deleted = Plan(others=len(everyones - recorded)), []
    for run_id in sorted(recorded.union(stored).difference(live)):
        try:  # a run that is not listed may only be hidden from this user, so the server must say that it is gone
            if (run := server.run(run_id)).info.lifecycle_stage == "active":
                live[run_id] = run
            else:
                deleted.append(run_id)
        except Gone:
            if run_id in own:
                deleted.append(run_id)
            else:  # an older store did not keep whose it is
                result.others += run_id in recorded
        except Unreachable:
            raise
        except GradHealthError as error:
            result.problems.append(f"Run {run_id} is kept, since the server does not say if it exists. {redact(error)}")
    old: set[str] = set()
    if older_than is not None:
        old = {run_id for run_id in recorded.intersection(live) if _last_time(store, live[run_id]) < older_than}
        needed = {run_id for run_id in old if is_baseline(live[run_id])}
        for run_id in stored.keys() - old - set(deleted):
            needed.update((stored[run_id]["baselines"] or "").split(","))
        result.baselines, old = len(old & needed), old - needed
    for run_id in (*deleted, *sorted(old)):
        name = live[run_id].info.run_name if run_id in live else stored.get(run_id, {}).get("run_name")
        result.garbage.append(Garbage(run_id, name, run_id in old, pruning.row_count(store, run_id)))
    return result


def _last_time(store: Store, run: Any) -> float:
    # A run whose trainer was killed stays RUNNING for ever.
    return end_time(run) or pruning.last_step_time(store, run.info.run_id) or start_time(run)
