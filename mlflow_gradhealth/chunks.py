"""The Parquet format that carries rows in the spool and among a run's artifacts.

One file holds every kind of row: the `record` column says which, and the columns of other kinds are null.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .errors import GradHealthError, redact
from .records import RECORDS, Record, Row

FORMAT = 1
FOLDER = "gradhealth/chunks"
MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000

Tables = dict[str, pa.Table]  # by record name

_MARK = b"gradhealth.format"
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
SCHEMAS = {name: pa.schema([(f.name, _TYPES[f.type]) for f in record.fields]) for name, record in RECORDS.items()}


class BadChunk(GradHealthError):
    pass


def table(record: Record, rows: list[Row]) -> pa.Table:
    return pa.Table.from_pylist(rows, schema=SCHEMAS[record.name])


def merge(parts: Iterable[Tables]) -> Tables:
    pieces: dict[str, list[pa.Table]] = {}
    for part in parts:
        for name, rows in part.items():
            pieces.setdefault(name, []).append(rows)
    return {name: pa.concat_tables(rows) for name, rows in pieces.items()}


def write(tables: Tables, path: Path) -> None:
    """Write the file whole or not at all."""
    labelled = [rows.append_column("record", pa.repeat(name, len(rows))) for name, rows in tables.items()]
    empty = [schema.empty_table() for schema in SCHEMAS.values()]  # so that every file has the same columns
    wide = pa.concat_tables([*empty, *labelled], promote_options="default")
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            pq.write_table(wide.replace_schema_metadata({_MARK: str(FORMAT)}), file, compression="zstd")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Tables:
    """The rows in a chunk. Anything that is not a sound chunk raises `BadChunk`, naming the file."""
    try:
        with path.open("rb") as source:
            file = pq.ParquetFile(source)
            _check(file, path.name)
            wide = file.read(use_threads=False)
        names = pc.unique(wide["record"]).to_pylist()
        return {name: _extract(wide, RECORDS[name]) for name in RECORDS if name in names}
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise BadChunk(f"Chunk {path.name} is damaged: {redact(error)}") from error


def _check(file: pq.ParquetFile, name: str) -> None:
    mark = (file.metadata.metadata or {}).get(_MARK, b"")
    if not mark.isdigit():
        raise BadChunk(f"Chunk {name} was not written by mlflow-gradhealth.")
    if int(mark) > FORMAT:
        raise BadChunk(
            f"Chunk {name} has format {int(mark)}, and this version reads up to {FORMAT}. Upgrade mlflow-gradhealth."
        )
    size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.metadata.num_row_groups))
    if file.metadata.num_rows > MAX_ROWS or size > 2 * MAX_BYTES:
        raise BadChunk(f"Chunk {name} is too large: the limit is {MAX_ROWS:,} rows and 512 MiB unpacked.")


def _extract(wide: pa.Table, record: Record) -> pa.Table:
    rows = wide.select(record.columns).filter(pc.equal(wide["record"], record.name))
    if any(rows[key].null_count for key in record.key):
        raise ValueError(f"a {record.name} row has no key")
    return rows.replace_schema_metadata().cast(SCHEMAS[record.name])
