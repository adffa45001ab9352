"""Our own scripts and styles, and Plotly's from its installed package."""

import contextlib
import gzip
import importlib.util
import os
import tempfile
import zlib
from functools import cache
from pathlib import Path

from ..config import cache_dir, resource
from ..errors import GradHealthError


def static(name: str) -> str:
    return (resource("dashboards") / "static" / name).read_text(encoding="utf-8")


def plotly_file() -> Path:
    spec = importlib.util.find_spec("plotly")  # without importing it, which is slow
    file = Path(spec.origin).parent / "package_data" / "plotly.min.js" if spec and spec.origin else None
    if file is None or not file.is_file():
        raise GradHealthError("Plotly's script is missing, so nothing can be drawn. Install it: pip install plotly")
    return file


@cache
def plotly_gzip() -> bytes:
    """Kept on disk, since compressing it would cost a short run more than all the rest of its report."""
    script = plotly_file().read_bytes()
    checksum = zlib.crc32(script)
    kept = cache_dir() / f"plotly-{checksum:08x}.js.gz"
    with contextlib.suppress(OSError):
        if (packed := kept.read_bytes())[-8:-4] == checksum.to_bytes(4, "little"):  # gzip ends with it
            return packed
    packed = gzip.compress(script, 6, mtime=0)
    with contextlib.suppress(OSError):  # the cache may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            (partial := Path(folder, kept.name)).write_bytes(packed)
            os.replace(partial, kept)
    return packed
