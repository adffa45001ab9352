"""A side store that is kept in step with a tracking server. It only reads from the server."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import chunks
from ..errors import GradHealthError, Unreachable, logger, redact
from ..recording.delivery import deliver_abandoned
from ..records import EVENTS, Event, Row
from ..store import Store, open_store
from ..store.tables import RUNS
from ..tracking import links
from ..tracking.server import Server

STATUS_TAG, FINDING_TAG, BASELINE_TAG = "gradhealth.status", "gradhealth.finding", "gradhealth.baseline"
_VALIDATION_LOSS = re.compile(
    r"(val|valid|validation|eval|dev)[_/. -]?loss(_epoch)?|loss[_/. -](val|valid|validation|eval)", re.I
)
_VALIDATION_POINTS = 400


class Reader:
    """Asks the server about each run once, so make a new one for each question."""

    def __init__(self, server: Server | None = None, store_uri: str | None = None) -> None:
        self.server, self.offline = server or Server(), False
        self.notes: list[str] = []  # what a person should know about the answers
        self._listed: dict[str, list[Row]] = {}
        self._described: dict[str, Row] = {}
        self._filled: set[str] = set()
        self._experiments: dict[str, Any] = {}
        try:
            self.server.check_reachable()
        except Unreachable as error:
            self.offline = True
            self.note(f"{error} This answer comes from the side store, and may be out of date.")
        self.store: Store = open_store(self.server.uri, store_uri)
        self.ui_base = links.ui_base(self.server.uri)
        if not self.offline:
            deliver_abandoned(self.server, store_uri)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self) -> None:
        for text in self.notes:
            logger.warning("gradhealth: %s", text)

    def run(self, run_id: str) -> Row:
        """The run's row of `RUNS`, with all of its record that the server has now in the store."""
        if not isinstance(run_id, str) or not run_id:
            raise GradHealthError(f"A run id must be a string, such as run.info.run_id, not {run_id!r:.80}.")
        if self.offline:
            stored = self.store.rows(RUNS, [run_id])
            if not stored:
                raise Unreachable(f"{redact(self.server.uri)} does not answer, and the side store has no run {run_id}.")
            return stored[0]
        row = self._described.get(run_id) or self._describe([self.server.run(run_id)])[0]
        return self.filled(row, by_id=True)

    def experiment(self, name_or_id: str) -> tuple[str, str]:
        """Its id and name."""
        if not self.offline:
            found = self.server.experiment(name_or_id)
            self._experiments[found.experiment_id] = found
            return found.experiment_id, found.name
        for column in ("experiment_name", "experiment_id"):
            for row in self.store.runs_where(**{column: name_or_id}):
                return row["experiment_id"], row["experiment_name"]
        raise Unreachable(f"{redact(self.server.uri)} does not answer, and the side store has no {name_or_id!r}.")

    def runs(self, experiment_id: str) -> list[Row]:
        """The experiment's runs that are not deleted, oldest first. Pass one to `filled` before reading its rows."""
        if experiment_id not in self._listed:
            if self.offline:
                rows = self.store.runs_where(experiment_id=experiment_id, deleted=False)
            else:
                rows = self._describe(self.server.runs(experiment_id))
                live = {row["run_id"] for row in rows}
                stored = self.store.run_ids(experiment_id=experiment_id, deleted=False)
                self.store.update_runs([{"run_id": run_id, "deleted": True} for run_id in stored if run_id not in live])
            self._listed[experiment_id] = sorted(rows, key=lambda row: (row["start_time"], row["run_id"]))
        return self._listed[experiment_id]

    def filled(self, row: Row, by_id: bool = False) -> Row:
        """Fetch the chunks that the store lacks, and update `row`. One that `gc` aged out returns only `by_id`."""
        run_id = row["run_id"]
        if self.offline or run_id in self._filled or (row["aged_out"] and not by_id):
            return row
        self._filled.add(run_id)
        if row["whole"] and not row["aged_out"]:
            return row
        complete = self._fetch(run_id)
        events = self.store.frame(EVENTS, run_id, columns=["stream", "kind"])
        closed = set(events["stream"][events["kind"] == Event.ENDED]) >= self.store.stream_keys(run_id)
        # A trainer that died may still have rows in a spool, so such a run is asked about every time.
        whole = complete and closed and len(events) > 0 and row["end_time"] is not None
        validation = {key: self._validation(run_id, key) for key in json.loads(row["validation_keys"])}
        self.store.update_runs(
            [{"run_id": run_id, "whole": whole, "aged_out": False, "validation": json.dumps(validation)}]
        )
        row.update(self.store.rows(RUNS, [run_id])[0])
        return row

    def _fetch(self, run_id: str) -> bool:
        known, complete = self.store.chunk_names(run_id), True
        with tempfile.TemporaryDirectory(prefix="gradhealth-") as folder:
            for name, size in sorted(self.server.files(run_id, chunks.FOLDER).items()):
                if name in known or not name.endswith(".parquet"):
                    continue
                target = Path(folder, name)
                try:
                    if (size or 0) > chunks.MAX_BYTES:
                        raise chunks.BadChunk(f"Chunk {name} is too large: the limit is {chunks.MAX_BYTES >> 20} MiB.")
                    self.server.download(run_id, f"{chunks.FOLDER}/{name}", target)
                    self.store.ingest(run_id, name, chunks.read(target))
                except chunks.BadChunk as error:
                    complete = False
                    self.note(f"Run {run_id}: {error} Its rows are left out.")
                target.unlink(missing_ok=True)
        return complete

    def _validation(self, run_id: str, key: str) -> list[tuple[int, float]]:
        points = self.server.metric_history(run_id, key)
        if len({step for step, _ in points}) == 1:  # logged without a step
            points = list(enumerate(value for _, value in points))
        stride = 2 ** max(0, (len(points) // _VALIDATION_POINTS).bit_length())  # so that two runs keep common steps
        return points[::stride]

    def _describe(self, runs: Iterable[Any]) -> list[Row]:
        told = [self._told(run) for run in runs]
        stored = {row["run_id"]: row for row in self.store.rows(RUNS, [row["run_id"] for row in told])}
        changed = []
        for new in told:
            old = stored.get(new["run_id"]) or dict.fromkeys(RUNS.columns)
            same_record = all(old[name] == new[name] for name in ("end_time", "run_state", "validation_keys"))
            new |= {"whole": bool(old["whole"] and same_record), "aged_out": bool(old["aged_out"])}
            if any(old.get(name) != value for name, value in new.items()):
                changed.append(new)
            self._described.setdefault(new["run_id"], {}).update(old | new)
        self.store.update_runs(changed)
        return [self._described[row["run_id"]] for row in told]

    def _told(self, run: Any) -> Row:
        info, tags = run.info, run.data.tags
        if info.experiment_id not in self._experiments:
            self._experiments[info.experiment_id] = self.server.experiment_by_id(info.experiment_id)
        last_validation = {
            key: repr(value) for key, value in run.data.metrics.items() if _VALIDATION_LOSS.fullmatch(key)
        }
        return {
            "run_id": info.run_id,
            "run_name": info.run_name,
            "experiment_id": info.experiment_id,
            "experiment_name": self._experiments[info.experiment_id].name,
            "run_state": info.status,
            "start_time": (info.start_time or 0) / 1000,
            "end_time": info.end_time / 1000 if info.end_time and info.status != "RUNNING" else None,
            "url": links.run_url(self.ui_base, info.experiment_id, info.run_id),
            "deleted": info.lifecycle_stage != "active",
            "is_baseline": tags.get(BASELINE_TAG, "").strip().lower() == "true",
            "tagged_status": tags.get(STATUS_TAG),
            "tagged_finding": tags.get(FINDING_TAG),
            "params": json.dumps(run.data.params, sort_keys=True),
            "source_commit": tags.get("mlflow.source.git.commit"),
            "validation_keys": json.dumps(last_validation, sort_keys=True),
        }


Progress = Callable[[list[Row]], Iterable[Row]]  # wraps a list of runs, as `rich.progress.track` does
