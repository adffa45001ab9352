"""What this machine knows of the checkpoints saved on it, so that a later process can resume at the right step."""

import contextlib
import json
from pathlib import Path

from ..config import cache_dir, private_cache_dir
from ..fingerprints import sha256
from ..records import Row

_KEPT = ("run_id", "origin", "uri", "checkpoint", "stream", "step", "weights_time", "has_nan", "sha256")
_FOLDER = "saves"


def remember(row: Row) -> None:
    """One note is on this very file, and one on its content, for a copy."""
    with contextlib.suppress(OSError):
        folder = private_cache_dir() / _FOLDER / row["fingerprint"]
        folder.mkdir(parents=True, exist_ok=True)
        for name in filter(None, (row["modified"], row["sha256"])):
            (folder / str(name)).write_text(json.dumps({key: row.get(key) for key in _KEPT}))


def recall(row: Row) -> Row:
    """Empty for a file that was not saved here."""
    folder = cache_dir() / _FOLDER / row["fingerprint"]
    if (note := _read(folder / str(row["modified"]))) and row["sha256"] in (None, note["sha256"] or row["sha256"]):
        return note
    if row["file"] and not row["sha256"] and not row["shard"] and folder.is_dir():
        # Most likely a copy of one of ours. The step to resume at depends on which, so this cannot be left for later.
        return _read(folder / sha256(Path(row["file"])))
    return _read(folder / str(row["sha256"]))


def _read(note: Path) -> Row:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(note.read_text()))
    return {}
