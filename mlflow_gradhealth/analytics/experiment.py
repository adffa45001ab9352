"""Judges all the runs of an experiment, whatever order they finished in."""

from typing import Any

import pandas as pd

from ..records import FILES, SAVES, Row
from ..store.tables import COMPARISONS
from . import baselines
from .checkpoints import as_last_seen
from .findings import INFO
from .profile import profile_of
from .reader import Progress, Reader
from .verdict import Verdict, against, assemble

COLUMNS = [
    "run_id",
    "run_name",
    "status",
    "finding",
    "layer",
    "step",
    "message",
    "last_good_checkpoint",
    "first_bad_checkpoint",
    "last_good_url",
    "first_bad_url",
    "peak_lr",
    "final_loss",
    "steps",
    "baselines",
    "model_versions",
    "start_time",
    "url",
]


def verdicts(reader: Reader, experiment_id: str, progress: Progress = iter) -> list[Verdict]:
    """Oldest first. Only flagged runs have their checkpoints looked up."""
    runs = [run for run in reader.runs(experiment_id) if not run["aged_out"]]
    profiles = [(run, profile_of(reader, reader.filled(run))) for run in progress(runs)]
    consensus = baselines.Consensus(profiles)
    known = _by_run(reader.store.rows(COMPARISONS, [run["run_id"] for run in runs]))
    judged = []
    for run, profile in profiles:
        choice = baselines.choose(reader, run, profile, consensus=consensus)
        judged.append((run, profile, choice, against(reader, run, profile, choice, known.get(run["run_id"], []))))
    flagged = [run["run_id"] for run, _, _, findings in judged if any(row["severity"] != INFO for row in findings)]
    saves, files = (_by_run(reader.store.rows(record, flagged)) for record in (SAVES, FILES))
    result = []
    for run, profile, choice, findings in judged:
        own = as_last_seen(saves.get(run["run_id"], []), files.get(run["run_id"], []))
        result.append(assemble(run, profile, findings, own, reader))
        result[-1].baselines = choice
    return result


def table(reader: Reader, judged: list[Verdict]) -> pd.DataFrame:
    versions: dict[str, list[Any]] = {}
    if not reader.offline and any(verdict.first for verdict in judged):
        for version in reader.server.model_versions():
            versions.setdefault(version.run_id, []).append(version)
    rows = []
    for verdict in judged:
        first, profile = verdict.first or {}, verdict.profile
        row = {name: first.get(name) for name in COLUMNS}
        row |= {name: verdict.run[name] for name in ("run_id", "run_name", "start_time", "url")}
        row |= {name: getattr(profile, name) for name in ("peak_lr", "final_loss", "steps")}
        row |= {"status": verdict.status, "finding": first.get("rule")}
        row["baselines"] = verdict.baselines.joined_ids
        row["message"] = row["message"] or verdict.incomplete
        registered = _offending(verdict, versions.get(verdict.run["run_id"], [])) if first else []
        row["model_versions"] = ",".join(sorted(registered)) or None
        rows.append(row)
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object)
    frame["start_time"] = pd.to_datetime(frame["start_time"].astype(float), unit="s", utc=True).dt.round("ms")
    return frame.astype({"step": "Int64", "steps": "int64", "peak_lr": float, "final_loss": float})


def _offending(verdict: Verdict, versions: list[Any]) -> list[str]:
    """The registered versions of a flagged run, but for those whose weights are known to be sound."""
    sound = {uri for entry in verdict.checkpoints if entry["sound"] for uri in entry["uris"]}
    sound -= {uri for entry in verdict.checkpoints if not entry["sound"] for uri in entry["uris"]}
    return [
        f"models:/{version.name}/{version.version}"
        for version in versions
        if sound.isdisjoint((version.source, f"models:/{getattr(version, 'model_id', None)}"))
    ]


def _by_run(rows: list[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["run_id"], []).append(row)
    return groups
