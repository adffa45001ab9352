"""Lists a run's checkpoints, tells which still exist, and finds those on either side of a finding."""

import contextlib
import socket
from collections.abc import Container, Sequence
from functools import lru_cache
from pathlib import Path

from ..errors import GradHealthError
from ..fingerprints import fingerprint
from ..records import Row
from ..tracking import links
from ..tracking.server import Server
from .findings import INFO

GOOD, BAD, OVERWRITTEN, DELETED = "good", "bad", "overwritten", "deleted"
Found = tuple[str, bool]  # a status, and whether it was seen to be so


def _content(file: Path, sizes: Container[int] | None = None) -> tuple[str, int] | None:
    """The file's fingerprint and size, if it is there and has one of these sizes."""
    with contextlib.suppress(OSError):
        if file.is_file() and (status := file.stat()) and (sizes is None or status.st_size in sizes):
            return _fingerprint(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return None


@lru_cache(maxsize=4096)  # live diagnosis asks about every checkpoint at each review
def _fingerprint(file: Path, version: tuple[int, ...]) -> tuple[str, int]:
    return fingerprint(file)


class Shelf:
    """`entries` holds rows of `CHECKPOINTS`. Without `server`, those in MLflow are unverified."""

    def __init__(
        self,
        saves: Sequence[Row],
        streams: Sequence[Row],
        findings: Sequence[Row],
        *,
        server: Server | None = None,
        ui_base: str = "",
        experiment_id: str | None = None,
    ) -> None:
        self._server, self._streams = server, {stream["stream"]: stream for stream in streams}
        self._saves = sorted(saves, key=lambda row: (row["time"], row["save"]))
        self._listings: dict[tuple[str, str], dict[str, int | None] | None] = {}
        self._folders: dict[tuple[Path, Path], dict[tuple[str, int], Path]] = {}
        self._latest = {(row["host"], row["file"]): row for row in self._saves if row["action"] == "saved"}
        self._latest |= {(None, row["uri"]): row for row in self._saves if row["action"] == "uploaded"}
        self._sizes = {row["size"] for row in self._saves}
        self._groups = self._grouped()
        self.entries = [self._entry(position, rows) for position, rows in enumerate(self._groups)]
        faults = [row for row in findings if row["severity"] != INFO]
        spoiled = set()
        for entry, rows in zip(self.entries, self._groups, strict=True):
            entry["url"] = links.artifact_url(ui_base, experiment_id, entry["uri"]) if experiment_id else None
            content = (rows[0]["fingerprint"], rows[0]["step"])
            # Loading a bad checkpoint does not make it good.
            if any(self._follows(entry, f) for f in faults) or (entry["action"] == "loaded" and content in spoiled):
                spoiled.add(content)
                entry["status"] = BAD if entry["status"] == GOOD else entry["status"]

    def around(self, finding: Row) -> Row:
        """The finding's checkpoint columns."""
        earlier = [e for e in self.entries if e["status"] == GOOD and self._precedes(e, finding)]
        later = [e for e in self.entries if e["status"] in (GOOD, BAD) and self._follows(e, finding)]
        good, bad = earlier[-1] if earlier else {}, later[0] if later else {}
        return {
            "last_good_checkpoint": good.get("uri"),
            "first_bad_checkpoint": bad.get("uri"),
            "last_good_url": good.get("url"),
            "first_bad_url": bad.get("url"),
        }

    def _grouped(self) -> list[list[Row]]:
        """Each checkpoint's rows: how it was first met, then its uploads."""
        groups: list[list[Row]] = []
        by_content: dict[tuple[str, int | None], list[Row]] = {}
        for row in self._saves:
            same = by_content.get((row["fingerprint"], row["step"]))
            if same and row["action"] == "uploaded":
                same.append(row)
            elif same and row["action"] == "loaded":  # it stays where it is, but it is this run's own
                groups.append([row, *same])
            else:
                groups.append([row])
                by_content[row["fingerprint"], row["step"]] = groups[-1]
        return groups

    def _entry(self, position: int, rows: list[Row]) -> Row:
        first = rows[0]
        places = [(row["uri"], self._in_mlflow(row)) for row in reversed(rows) if row["uri"]]
        places += [self._on_disk(row) for row in reversed(rows) if row["path"] and row["action"] != "uploaded"]
        uri, (status, verified) = next((place for place in places if place[1][0] == GOOD), places[0])
        stream = self._streams.get(first["stream"])
        if first["action"] == "loaded":  # it belongs to the stream that began from it
            began = [s for s in self._streams.values() if s["resumed_from"] == first["fingerprint"]]
            stream = next((s for s in began if s["time"] >= first["time"]), None)
        return {
            "position": position,
            "step": first["step"],
            "uri": uri,
            "status": status,
            "verified": verified,
            "action": "loaded" if first["action"] == "loaded" else "saved",
            "host": first["host"],
            "path": first["path"],
            "time": first["time"],
            "attempt": stream["attempt"] if stream else 0,
            "stream": stream["stream"] if stream else None,
        }

    def _replaced(self, row: Row, place: tuple[str | None, str]) -> bool:
        last = self._latest.get(place, row)
        return last["time"] > row["time"] and (last["fingerprint"], last["step"]) != (row["fingerprint"], row["step"])

    def _on_disk(self, row: Row) -> tuple[str, Found]:
        file, wanted = Path(row["file"]), (row["fingerprint"], row["size"])
        replaced = self._replaced(row, (row["host"], row["file"]))
        if row["host"] != socket.gethostname():
            return row["path"], (OVERWRITTEN, True) if replaced else (GOOD, False)
        present = _content(file)
        if present == wanted and not replaced:
            return row["path"], (GOOD, True)
        # Careful scripts write under a temporary name and rename, or rename the last one before they save again.
        if (other := self._neighbours(row).get(wanted)) and str(other) != row["path"]:
            return str(other), (GOOD, True)
        return row["path"], (OVERWRITTEN if replaced or present else DELETED, True)

    def _neighbours(self, row: Row) -> dict[tuple[str, int], Path]:
        """What lies beside a checkpoint, by the content of its weights file."""
        path, file = Path(row["path"]), Path(row["file"])
        if not file.is_relative_to(path):
            return {}  # a prefix
        key = folder, inside = path.parent, file.relative_to(path)
        if key not in self._folders:
            found = self._folders[key] = {}
            with contextlib.suppress(OSError):
                for other in sorted(folder.iterdir(), reverse=True):
                    if content := _content(other / inside, self._sizes):
                        found[content] = other
        return self._folders[key]

    def _in_mlflow(self, row: Row) -> Found:
        if self._replaced(row, (None, row["uri"])):
            return OVERWRITTEN, True
        scheme, _, rest = row["uri"].partition(":/")
        owner, _, path = rest.partition("/")
        if self._server is None:
            return GOOD, False
        if scheme == "models":
            exists = self._server.has_model(owner)
            return DELETED if exists is False else GOOD, exists is not None
        folder, _, name = path.rpartition("/")
        if (listing := self._listing(owner, folder)) is None:
            return GOOD, False
        if name not in listing:
            return DELETED, True
        resized = None not in (listing[name], row["size"]) and listing[name] != row["size"]
        return OVERWRITTEN if resized and row["path"] in (None, row["file"]) else GOOD, True

    def _listing(self, run_id: str, folder: str) -> dict[str, int | None] | None:
        if self._server and (run_id, folder) not in self._listings:
            try:
                self._listings[run_id, folder] = self._server.files(run_id, folder)
            except GradHealthError:
                self._listings[run_id, folder] = None
        return self._listings[run_id, folder]

    def _follows(self, entry: Row, finding: Row) -> bool:
        # Weights saved after `step` updates are the ones that the step with that number ran on.
        if entry["action"] == "loaded" or entry["attempt"] != finding["attempt"]:
            return False
        if entry["stream"] in (finding["stream"], None):
            # Those that `save_on_failure` kept from a NaN gradient, and found finite, are unharmed by it.
            kept = self._groups[entry["position"]][0]["action"] == "rescued" and finding["rule"] == "non-finite"
            return bool(entry["step"] >= finding["step"] + kept)
        return self._overlaps(entry, finding) and entry["time"] > finding["time"]

    def _precedes(self, entry: Row, finding: Row) -> bool:
        if entry["action"] == "loaded":
            return entry["stream"] is None or entry["attempt"] == finding["attempt"]
        if entry["attempt"] != finding["attempt"]:
            resumed_at = self._streams[finding["stream"]]["first_step"]
            return bool(entry["attempt"] < finding["attempt"] and entry["step"] <= resumed_at)
        return not self._follows(entry, finding) and self._overlaps(entry, finding)

    def _overlaps(self, entry: Row, finding: Row) -> bool:
        """Whether it may hold the finding's model: another model's does only if the two train side by side."""
        own, other = self._streams[finding["stream"]], self._streams.get(entry["stream"])
        if other is None or other["model"] == own["model"]:
            return True
        return bool(own["time"] <= other["last_time"] and other["time"] <= own["last_time"])
