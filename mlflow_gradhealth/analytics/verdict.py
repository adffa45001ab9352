"""A run's whole verdict: its own findings, those against its baselines, and the checkpoints around each."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from ..errors import GradHealthError
from ..records import FILES, SAVES, Row
from ..store.tables import CHECKPOINTS, COMPARISONS, FINDINGS
from . import baselines, regression
from .baselines import Choice
from .checkpoints import Checkpoints, as_last_seen
from .description import FINDING_TAG, STATUS_TAG
from .findings import CRITICAL, INFO, UNKNOWN, WARNING, as_frame, status_of
from .profile import Profile, profile_of, rules_version
from .reader import Reader

_KEPT_COMPARISONS = 4


@dataclass
class Verdict:
    run: Row  # of `RUNS`
    profile: Profile
    status: str
    findings: list[Row]  # of `FINDINGS`, the likeliest root cause first
    checkpoints: list[Row]  # of `CHECKPOINTS`
    baselines: Choice = field(default_factory=Choice)
    notes: list[str] = field(default_factory=list)
    incomplete: str | None = None  # a sentence on what the record lacks

    @property
    def doubt(self) -> str | None:
        """Why a gate cannot pass it, whatever was found."""
        return self.incomplete or ("Too little was recorded to say." if self.status == UNKNOWN else None)

    @property
    def first(self) -> Row | None:
        """The finding that the run is flagged for."""
        return next((row for row in self.findings if row["severity"] != INFO), None)

    def frame(self) -> pd.DataFrame:
        frame = as_frame(self.run["run_id"], self.findings)
        frame.attrs = {"status": self.status, "notes": self.notes}
        return frame

    def tags(self) -> dict[str, str]:
        return {STATUS_TAG: self.status, FINDING_TAG: self.first["rule"] if self.first else ""}


def recorded(reader: Reader, run_id: str, rows_needed: bool = False) -> Row:
    """The run, which must have been recorded. Unless there are `rows_needed`, its record may be yet to arrive."""
    run = reader.run(run_id)
    if not reader.store.stream_keys(run_id) and (rows_needed or not run["missing"]):
        causes = " ".join(filter(None, [_incomplete(run, Profile()), *reader.notes]))
        causes = causes or "Call mlflow_gradhealth.autolog() before training."
        raise GradHealthError(f"Run {run_id} has no gradient record, so its health is unknown. {causes}")
    return run


def verdict_of(reader: Reader, run: Row, given: Sequence[str] = ()) -> Verdict:
    """`run` has been `filled`. Unless baselines are `given`, the verdict is also stored, for the SQL views."""
    profile = profile_of(reader, run)
    choice = baselines.choose(reader, run, profile, given)
    compared = against(reader, run, profile, choice, reader.store.rows(COMPARISONS, [run["run_id"]]))
    saves = as_last_seen(*(reader.store.rows(record, [run["run_id"]]) for record in (SAVES, FILES)))
    verdict = assemble(run, profile, compared, saves, reader)
    verdict.baselines = choice
    if not given:
        _keep(reader, verdict)
    return verdict


def against(reader: Reader, run: Row, profile: Profile, choice: Choice, known: Sequence[Row]) -> list[Row]:
    """The run's findings once it is compared with baselines. `known` are its rows of `COMPARISONS`."""
    if not choice.runs:
        return profile.findings
    key = _digest([rules_version(), *([r["run_id"], r["profile"], r["curves"]] for r in (run, *choice.runs))])
    for row in known:
        if row["key"] == key:
            return list(json.loads(row["findings"]))
    findings = regression.judge(reader, run, profile, choice.runs)
    kept = [*known[-_KEPT_COMPARISONS:], {"key": key, "findings": json.dumps(findings)}]
    reader.store.replace(run["run_id"], {COMPARISONS: kept})
    return findings


def assemble(
    run: Row, profile: Profile, findings: Sequence[Row], saves: Sequence[Row], reader: Reader | None = None
) -> Verdict:
    checkpoints = Checkpoints(
        saves,
        profile.streams,
        findings,
        server=reader.server if reader and not reader.offline else None,
        ui_base=reader.ui_base if reader else "",
        experiment_id=run.get("experiment_id"),
    )
    rows = []
    for position, finding in enumerate(findings):
        row = finding | checkpoints.around(finding) | {"position": position}
        if row["attempt"] != profile.attempt:  # the run has since gone back to a checkpoint
            row |= {"severity": INFO, "message": f"In attempt {row['attempt']}, before the resume: {row['message']}"}
        rows.append(row)
    incomplete = _incomplete(run, profile)
    status, notes = status_of(rows, profile.enough and not incomplete), [*filter(None, [incomplete]), *profile.notes]
    return Verdict(run, profile, status, rows, checkpoints.entries, notes=notes, incomplete=incomplete)


def _incomplete(run: Row, profile: Profile) -> str | None:
    if not (gaps := [*filter(None, [run.get("missing")]), *profile.gaps]):
        return None
    text = f"The record is not whole: {'; '.join(gaps)}."
    if run.get("missing") and run["tagged_status"] in (WARNING, CRITICAL) and not profile.latest_findings:
        text += f" The run is tagged {run['tagged_status']} ({run['tagged_finding']})."
    if run.get("missing") and "arrived" in run["missing"]:
        text += " `gradhealth sync` on its trainer's machine sends what is left there."
    return text


def _keep(reader: Reader, verdict: Verdict) -> None:
    run, profile, first = verdict.run, verdict.profile, verdict.first
    columns: Row = {
        "status": verdict.status,
        "finding": first["rule"] if first else None,
        "baselines": verdict.baselines.joined_ids,
        "incomplete": verdict.incomplete,
        "steps": profile.steps,
        "peak_lr": profile.peak_lr,
        "final_loss": profile.final_loss,
    }
    key = _digest([columns, verdict.findings, verdict.checkpoints])
    if key != run["verdict_key"]:
        if any(run[name] != columns[name] for name in ("status", "finding")):
            columns["changed_time"] = reader.now
        rows = {FINDINGS: verdict.findings, CHECKPOINTS: verdict.checkpoints}
        reader.store.replace(run["run_id"], rows, verdict_key=key, **columns)
        run.update(columns, verdict_key=key)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
