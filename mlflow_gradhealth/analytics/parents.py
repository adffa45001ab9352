"""A parent run with no record of its own sums up its children: the trials of a search, or folds."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..chunks import LATEST_TAG
from ..tracking.server import Server
from .baselines import Choice
from .description import FINDING_TAG, NO_SUMMARY, PARENT_TAG, STATUS_TAG, SUMMARY_TAG
from .findings import CRITICAL, HEALTHY, UNKNOWN, WARNING
from .profile import Profile
from .rows import FindingRow, Run
from .verdict import Verdict
from .wording import count

_GRAVEST_FIRST = (CRITICAL, WARNING, UNKNOWN, HEALTHY)


def summed_up(run: Run, children: Sequence[Verdict]) -> Verdict:
    """`children` are those that were recorded, oldest first. It has the first finding of each flagged one."""
    ranked = sorted(children, key=lambda child: _GRAVEST_FIRST.index(child.status))
    findings: list[FindingRow] = []
    for child in ranked:
        if first := child.first:
            name, run_id = child.run["run_name"], first.get("run_id", child.run["run_id"])
            message = f"In the child run {name}: {first['message']}"
            findings.append({**first, "run_id": run_id, "severity": child.status, "message": message})
    doubtful = sum(child.doubt is not None for child in children)
    doubt = f"The health of {doubtful:,} of its child runs is unknown." if doubtful else None
    notes = [*filter(None, [doubt]), f"{tally([child.status for child in children])} `gradhealth sweep` ranks them."]
    choice = Choice(reason="each of its child runs has its own")
    return Verdict(run, Profile(), ranked[0].status, findings, [], notes, doubt, baselines=choice, children=children)


def tally(statuses: Sequence[str]) -> str:
    counts = Counter(statuses)
    parts = ", ".join(f"{counts[status]:,} {status}" for status in _GRAVEST_FIRST if counts[status])
    return f"It sums up {count(len(statuses), 'child run')}: {parts}."


def tag_by_children(server: Server, parent: Any) -> tuple[str, str] | None:
    """For a trainer, which goes by the children's tags and so reads no record. Gives the status, and the tally."""
    run_id = parent.info.run_id
    if any(key.startswith(LATEST_TAG) for key in parent.data.tags):  # another process recorded into it
        return None
    children = server.runs(parent.info.experiment_id, f"tags.`{PARENT_TAG}` = '{run_id}'")
    tags = [run.data.tags for run in sorted(children, key=lambda run: (run.info.start_time, run.info.run_id))]
    if not (tags := [one for one in tags if one.get(STATUS_TAG) in _GRAVEST_FIRST]):
        return None
    worst = min(tags, key=lambda one: _GRAVEST_FIRST.index(one[STATUS_TAG]))
    status = worst[STATUS_TAG]
    server.set_tags(run_id, {STATUS_TAG: status, FINDING_TAG: worst.get(FINDING_TAG, ""), SUMMARY_TAG: NO_SUMMARY})
    return status, tally([one[STATUS_TAG] for one in tags])
