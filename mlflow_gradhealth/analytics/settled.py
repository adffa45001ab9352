"""Keeps what each run's comparison came to, so that a scan need not follow the champion through all runs again.

A comparison depends on the run, on those that ended before it and on the tagged baselines. It holds while they are as
they were, whatever runs are added later.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from .findings import UNKNOWN
from .profile import rules_version
from .reader import Reader
from .rows import FindingRow, Run
from .verdict import Verdict

_FACTS = (
    "run_id",
    "run_name",
    "run_state",
    "end_time",
    "parent_id",
    "source_commit",
    "datasets",
    "metrics",
    "experiment_options",
    "expected_chunks",
    "whole",
    "missing",
    "summary",
    "tagged_summary",
)


def keys(runs: Sequence[Run]) -> dict[str, str]:
    """For each whole run of an experiment, a digest of all that its comparison depends on."""
    digest = hashlib.sha256(rules_version().encode())
    found: dict[str, str] = {}
    for run in (run for run in runs if run["is_baseline"]):
        digest.update(_facts(run))
    ended = sorted((run for run in runs if run["end_time"]), key=lambda run: run["end_time"] or 0)
    for _, group in groupby(ended, key=lambda run: run["end_time"]):
        together = list(group)
        digest.update(b"".join(map(_facts, together)))
        found |= {run["run_id"]: digest.hexdigest()[:24] for run in together if run["whole"]}
    return found


def _facts(run: Any) -> bytes:
    return "\0".join([str(run[name]) for name in _FACTS]).encode(errors="replace")


def recall(run: Run, key: str | None) -> tuple[list[str], list[FindingRow]] | None:
    """The ids of its baselines and its regressions, if they still hold."""
    kept = run["settled"]
    return tuple(json.loads(kept[len(key) :])) if kept and key and kept.startswith(key) else None


def keep(reader: Reader, verdicts: Sequence[Verdict]) -> None:
    """Of those that were worked out just now. A baseline given to `autolog()` may lie in another experiment."""
    fresh = [one for one in verdicts if one.fits and one.status != UNKNOWN and not one.incomplete]
    fresh = [one for one in fresh if not one.profile.options["baseline"]]
    experiments = {one.run["experiment_id"] for one in fresh}
    current = {run_id: key for one in experiments for run_id, key in keys(reader.runs(one)).items()}
    changed = []
    for verdict in (one for one in fresh if one.run["run_id"] in current):
        run, baselines = verdict.run, [other["run_id"] for other in verdict.baselines.runs]
        if (text := current[run["run_id"]] + json.dumps([baselines, verdict.regressions])) != run["settled"]:
            run["settled"] = text
            changed.append({"run_id": run["run_id"], "settled": text})
    reader.store.update_runs(changed)
