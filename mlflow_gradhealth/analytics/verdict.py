"""A run's verdict, as every surface shows it: its status, its findings, and the checkpoints around each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ..criterion import Criterion
from ..records import Row
from . import order
from .baselines import Choice
from .checkpoints import Checkpoints
from .description import FINDING_TAG, STATUS_TAG
from .findings import CRITICAL, HEALTHY, INFO, UNKNOWN, WARNING, as_frame, gravest
from .fits import Fit
from .profile import Profile
from .reader import Reader
from .rows import FindingRow, Run


@dataclass
class Verdict:
    run: Run
    profile: Profile
    status: str
    findings: list[FindingRow]  # the likeliest root cause first
    checkpoints: list[Row] = field(default_factory=list)  # of `CHECKPOINTS`
    notes: list[str] = field(default_factory=list)
    incomplete: str | None = None  # sentences on what the record lacks, or what else keeps it from being judged
    regressions: Sequence[FindingRow] = ()  # as they were found, before they took their place in `findings`
    baselines: Choice = field(default_factory=Choice)
    fits: Sequence[Fit] = ()
    criterion: Criterion = field(default_factory=Criterion)
    children: Sequence["Verdict"] = ()  # that it sums up, having no record of its own

    @property
    def doubt(self) -> str | None:
        """Why a gate cannot pass it, whatever was found."""
        return self.incomplete or ("Too little was recorded to say." if self.status == UNKNOWN else None)

    @property
    def first(self) -> FindingRow | None:
        """The finding that the run is flagged for."""
        return next((row for row in self.findings if row["severity"] != INFO), None)

    @property
    def peak_lr(self) -> float | None:
        return self._result[0]

    @property
    def final_loss(self) -> float | None:
        return self._result[1]

    @property
    def _result(self) -> Sequence[float | None]:
        """Of the model that the run is flagged for, else of its longest training."""
        first = self.first
        return self.profile.results.get(first["stream"] if first else self.profile.main, (None, None))

    def linked(self, saves: Sequence[Row], reader: Reader | None = None) -> "Verdict":
        """With the run's checkpoints, and in each finding those on either side of it."""
        # What an abandoned attempt did to its own checkpoints stands, though it is only a remark now.
        as_found = [row for row in self.findings if not row["abandoned"]]
        as_found += [row for row in self.profile.findings if row["abandoned"]]
        checkpoints = Checkpoints.of(reader, self.run, saves, self.profile.streams, as_found)
        rows: list[Any] = [
            {**row, **checkpoints.around(found), "position": position}
            for position, (row, found) in enumerate(zip(self.findings, as_found, strict=True))
        ]
        return replace(self, findings=rows, checkpoints=checkpoints.entries)

    def frame(self) -> pd.DataFrame:
        frame = as_frame(self.run["run_id"], self.findings)
        frame.attrs = {"status": self.status, "notes": self.notes}
        return frame

    def tags(self) -> dict[str, str]:
        return {STATUS_TAG: self.status, FINDING_TAG: self.first["rule"] if self.first else ""}


def assemble(run: Any, profile: Profile, regressions: Sequence[FindingRow] = (), doubts: Sequence[str] = ()) -> Verdict:
    """The one place where a run gets its status. `doubts` are sentences on what could not be judged."""
    rows = [row for row in profile.findings if not row["abandoned"]]
    rows = order.ordered(rows, regressions) if regressions else rows
    for row in (row for row in profile.findings if row["abandoned"]):
        message = f"In attempt {row['attempt']}, before the resume: {row['message']}"
        rows.append({**row, "severity": INFO, "message": message})
    incomplete = " ".join(filter(None, [what_is_missing(run, profile), *doubts])) or None
    status = gravest(*(row["severity"] for row in rows))
    if status == INFO:
        status = HEALTHY if profile.enough and not incomplete else UNKNOWN
    notes = [*filter(None, [incomplete]), *profile.notes]
    return Verdict(run, profile, status, rows, [], notes, incomplete, regressions)


def what_is_missing(run: Any, profile: Profile) -> str | None:
    if not (gaps := [*filter(None, [run.get("missing")]), *profile.gaps]):
        return None
    text = f"The record is not whole: {'; '.join(gaps)}."
    if run.get("missing") and run["tagged_status"] in (WARNING, CRITICAL) and not profile.faults:
        text += f" The run is tagged {run['tagged_status']} ({run['tagged_finding']})."
    if run.get("missing") and "arrived" in run["missing"]:
        text += " `gradhealth sync` on its trainer's machine sends what is left there."
    return text
