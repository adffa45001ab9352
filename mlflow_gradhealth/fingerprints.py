"""Recognises a checkpoint file, wherever it is copied, without reading all of it or unpickling any of it."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO

_BLOCK, _BLOCKS = 16_384, 16


def fingerprint(source: Path | BinaryIO) -> tuple[str, int]:
    """A hash of the size and of blocks spread over the content, and the size."""
    if isinstance(source, Path):
        with source.open("rb") as file:
            return fingerprint(file)
    position = source.tell()
    size = source.seek(0, os.SEEK_END)
    digest = hashlib.blake2b(str(size).encode(), digest_size=12)
    for block in range(_BLOCKS):
        source.seek(max(0, size - _BLOCK) * block // (_BLOCKS - 1))
        digest.update(source.read(_BLOCK))
    source.seek(position)
    return digest.hexdigest(), size
