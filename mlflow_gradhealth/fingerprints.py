"""Tells whether a file is a checkpoint that was seen saved, and where that is now. It unpickles nothing.

A fingerprint reads a few blocks, so it can only rule a file out: checkpoints with a frozen backbone share theirs. It
takes the hash of the whole file, or an unchanged modification time, to say that a file is the one.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from .records import Row

PRESENT, OVERWRITTEN, DELETED = "present", "overwritten", "deleted"
SMALL = 4 * 2**20  # bytes, which take a few milliseconds to hash
_BLOCK, _BLOCKS = 16_384, 16
_CLOCK_SKEW = 2.0  # seconds between a file server and the trainer


def describe(source: Path | BinaryIO) -> Row:
    """The columns of `SAVES` that are quick to get: the whole hash is among them only for a small file."""
    if isinstance(source, Path):
        with source.open("rb") as file:
            return describe(file) | {"modified": os.fstat(file.fileno()).st_mtime_ns}
    position = source.tell()
    size = source.seek(0, os.SEEK_END)
    digest = hashlib.blake2b(str(size).encode(), digest_size=12)
    for block in range(_BLOCKS):
        source.seek(max(0, size - _BLOCK) * block // (_BLOCKS - 1))
        digest.update(source.read(_BLOCK))
    whole = sha256(source) if size <= SMALL else None
    source.seek(position)
    return {"fingerprint": digest.hexdigest(), "size": size, "sha256": whole, "modified": None}


def sha256(source: Path | BinaryIO) -> str:
    if isinstance(source, Path):
        with source.open("rb") as file:
            return sha256(file)
    # Not `hashlib.file_digest`: it makes a `BytesIO` that shares its bytes copy them, and takes the GIL 16x as often.
    digest = hashlib.sha256()
    source.seek(0)
    while block := source.read(SMALL):
        digest.update(block)
    return digest.hexdigest()


# Live diagnosis asks about every checkpoint at each review. `version` changes when the file does.
@lru_cache(maxsize=4096)
def _described(file: Path, version: tuple[int, ...]) -> Row:
    return describe(file) | {"version": version}


@lru_cache(maxsize=4096)
def _hashed(file: Path, version: tuple[int, ...]) -> str:
    return sha256(file)


class Finder:
    """Looks on this machine's disk for the files of a run's checkpoints, given as rows of `SAVES`."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._alike: dict[str, list[Row]] = {}
        self._sizes: set[int] = set()
        for row in rows:
            self._alike.setdefault(row["fingerprint"], []).append(row)
            self._sizes.add(row["size"])
        self._folders: dict[tuple[Path, Path], dict[str, list[Path]]] = {}

    def find(self, row: Row, replaced: bool = False) -> Row:
        """Its `state`, `path` and `file`. `replaced` says that a later checkpoint was written to its place."""
        path, file = Path(row["path"]), Path(row["file"])
        if not replaced and self._is(file, row):
            return {"state": PRESENT, "path": row["path"], "file": row["file"]}
        # Careful scripts write to a temporary file or folder and rename it, or rename the last one before a save.
        if file.is_relative_to(path):  # else `path` is a prefix
            for renamed in (path, path.parent) if row["modified"] else (path,):
                inside = file.relative_to(renamed)
                for other in self._beside(renamed.parent, inside).get(row["fingerprint"], ()):
                    # Beside its folder lie other runs' folders, so there only the very file will do, and no copy.
                    wanted = row if renamed == path else row | {"sha256": None}
                    if other != renamed and self._is(other / inside, wanted):
                        return {
                            "state": PRESENT,
                            "path": str(other / path.relative_to(renamed)),
                            "file": str(other / inside),
                        }
        state = OVERWRITTEN if replaced or os.path.isfile(file) else DELETED
        return {"state": state, "path": row["path"], "file": row["file"]}

    def _is(self, file: Path, row: Row) -> bool:
        found = self._look(file)
        if found is None or found["fingerprint"] != row["fingerprint"]:
            return False
        in_place, alike = str(file) == row["file"], self._alike[row["fingerprint"]]
        if row["modified"] is None:  # an old record, which has nothing but the fingerprint and the time of the save
            unique = in_place or all(other["step"] == row["step"] for other in alike)
            older = found["modified"] / 1e9 <= row["time"] + _CLOCK_SKEW * in_place
            return bool(unique and (older or row["size"] <= _BLOCK * _BLOCKS))
        untouched = found["modified"] == row["modified"]
        owners = [o for o in alike if o["modified"] == found["modified"] and o["checkpoint"] != row["checkpoint"]]
        if not in_place and any(not untouched or owner["file"] == str(file) for owner in owners):
            return False  # it is another checkpoint, even if its bytes are the same
        if found["sha256"] and row["sha256"]:
            return bool(found["sha256"] == row["sha256"])
        if untouched and (in_place or not owners):
            return True
        with contextlib.suppress(OSError):
            return bool(row["sha256"] and _hashed(file, found["version"]) == row["sha256"])
        return False

    def _look(self, file: Path) -> Row | None:
        with contextlib.suppress(OSError):
            if file.is_file() and (status := file.stat()).st_size in self._sizes:
                return _described(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return None

    def _beside(self, folder: Path, inside: Path) -> dict[str, list[Path]]:
        """What lies in a folder, by the fingerprint of its weights file."""
        if (folder, inside) not in self._folders:
            by_fingerprint = self._folders[folder, inside] = {}
            with contextlib.suppress(OSError):
                for other in sorted(folder.iterdir()):
                    if found := self._look(other / inside):
                        by_fingerprint.setdefault(found["fingerprint"], []).append(other)
        return self._folders[folder, inside]
