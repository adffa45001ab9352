"""The Parquet format that carries rows in the spool and among a run's artifacts.

One file holds every kind of row: the `record` column says which, and the columns of other kinds are null.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .criterion import Criterion
from .errors import GradHealthError, OptionError, redact
from .records import FILES, HISTOGRAM_BINS, RECORDS, SAVES, STREAMS, Event, Record, Row

FORMAT = 1
FOLDER = "gradhealth/chunks"
MAX_BYTES = 256 * 2**20
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_ROWS = 1_000_000
# Begins one tag for each writer, which names its latest chunk. MLflow's UI hides tags that begin with `mlflow.`.
LATEST_TAG = "mlflow.gradhealth.chunk"

Tables = dict[str, pa.Table]  # by record name

_MARK = b"gradhealth.format"
_BATCH_ROWS = 65_536
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY"}  # others can hide how large their text is
_MAX_STEP, _MAX_TIME = 2**53, 4e9
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
SCHEMAS = {name: pa.schema([(f.name, _TYPES[f.type]) for f in record.fields]) for name, record in RECORDS.items()}
_COLUMNS = {field.name: field.type for schema in SCHEMAS.values() for field in schema} | {"record": pa.string()}
_NO_ROWS = pa.schema(_COLUMNS).empty_table()  # so that every chunk has the same columns
_UNPACKED = {"compression": "none", "use_dictionary": False, "write_statistics": False}

# Besides its key, what a row cannot be read without.
_REQUIRED = {
    "stream": ("attempt_started", "time", "model", "optimizer", "first_step", "metric_prefix", "options"),
    "step": ("time", "loss_state", "grad_state", "skipped", "detail"),
    "parameter": ("layer", "detail"),
    "weight": ("layer", "shape"),
    "event": ("kind",),
    "save": ("time", "action", "fingerprint"),
    "file": ("state", "path", "file"),
}
_HISTOGRAM = rf"^\[\d{{1,15}}(, ?\d{{1,15}}){{{HISTOGRAM_BINS - 1}}}\]$"
_PATTERNS = {"shape": r"^(\d{1,15}(x\d{1,15})*)?$"} | {name: _HISTOGRAM for name in _COLUMNS if "histogram" in name}


class BadChunk(GradHealthError):
    pass


class LaterFormat(BadChunk):
    pass


def table(record: Record, rows: list[Row]) -> pa.Table:
    try:
        return pa.Table.from_struct_array(pa.array(rows, pa.struct(SCHEMAS[record.name])))
    except UnicodeError:  # a file name that is not UTF-8
        return table(record, [{name: _encodable(value) for name, value in row.items()} for row in rows])


def _encodable(value: Any) -> Any:
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def count(tables: Tables) -> int:
    """Rows, without the streams that every chunk repeats."""
    return sum(len(rows) for name, rows in tables.items() if name != STREAMS.name)


def merge(parts: Iterable[Tables]) -> Tables:
    pieces: dict[str, list[pa.Table]] = {}
    for part in parts:
        for name, rows in part.items():
            pieces.setdefault(name, []).append(rows)
    return {name: pa.concat_tables(rows) for name, rows in pieces.items()}


def of_run(tables: Tables, run_id: str) -> Tables:
    """A failure checkpoint that was saved before the server had made the run has a made-up id in its URI."""
    if (saves := tables.get(SAVES.name)) is None:
        return tables
    own = pc.is_in(saves["action"], pa.array(["rescued", "uploaded"]))
    for name in ("uri", "fingerprint"):
        renamed = pc.replace_substring_regex(saves[name], "^runs:/pending-[0-9a-f]+/", f"runs:/{run_id}/")
        saves = saves.set_column(saves.schema.get_field_index(name), name, pc.if_else(own, renamed, saves[name]))
    return tables | {SAVES.name: saves}


def write(tables: Tables, path: Path, draft: bool = False) -> None:
    """Write the file whole or not at all.

    A `draft` is quick to write: it is not packed, has only the columns that it needs, and may not outlive a power cut.
    """
    labelled = [rows.append_column("record", pa.repeat(name, len(rows))) for name, rows in tables.items()]
    wide = pa.concat_tables(labelled if draft else [_NO_ROWS, *labelled], promote_options="default")
    packing: dict[str, Any] = _UNPACKED if draft else {"compression": "zstd"}
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            buffer = pa.BufferOutputStream()  # writing to a Python file would take the GIL for each column
            pq.write_table(wide.replace_schema_metadata({_MARK: str(FORMAT)}), buffer, **packing)
            file.write(buffer.getvalue())
            if not draft:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, trusted: bool = False) -> Tables:
    """The rows in a chunk. Anything that is not a sound chunk raises `BadChunk`, naming the file.

    The values in a `trusted` one, which this machine wrote, are not checked.
    """
    with path.open("rb") as source:
        try:
            check_size(path.name, os.fstat(source.fileno()).st_size)
            tables = _unpack(source, path.name)
            if not trusted:
                _check_values(tables)
        except (pa.ArrowException, OSError, KeyError, ValueError, RecursionError) as error:
            raise BadChunk(f"Chunk {path.name} is damaged: {redact(error)[:200].rstrip('.')}.") from error
    return tables


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise _too_large(name)


def _too_large(name: str) -> BadChunk:
    limits = f"{MAX_BYTES >> 20} MiB, {MAX_UNPACKED_BYTES >> 20} MiB unpacked and {MAX_ROWS:,} rows"
    return BadChunk(f"Chunk {name} is too large: the limits are {limits}.")


def _unpack(source: Any, name: str) -> Tables:
    metadata = pq.read_metadata(source)
    present = _check_footer(metadata, name)
    # Text stays in dictionaries until its size is known: one long value, repeated, takes no room in the file.
    text = [column for column in present if _COLUMNS[column] == pa.string()]
    file = pq.ParquetFile(source, metadata=metadata, read_dictionary=text)
    parts, rows, size = [], 0, 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=present, use_threads=False):
        rows += len(batch)
        size += sum(map(_unpacked_size, batch.columns))
        if rows > MAX_ROWS or size > MAX_UNPACKED_BYTES:
            raise _too_large(name)
        kinds = batch["record"].cast(pa.string())
        found = pc.unique(kinds).to_pylist()
        parts.append({kind: _extract(batch, pc.equal(kinds, kind), kind) for kind in RECORDS if kind in found})
    return merge(parts)


def _check_footer(metadata: pq.FileMetaData, name: str) -> list[str]:
    """Gives the columns that we know. A later version may add others, and an earlier one may lack some."""
    mark = (metadata.metadata or {}).get(_MARK, b"")
    if not mark.isdigit():
        raise BadChunk(f"Chunk {name} was not written by mlflow-gradhealth.")
    if int(mark) > FORMAT:
        raise LaterFormat(
            f"Chunk {name} has format {int(mark)}, and this version reads up to {FORMAT}. Upgrade mlflow-gradhealth."
        )
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if metadata.num_rows > MAX_ROWS or sum(group.total_byte_size for group in groups) > MAX_UNPACKED_BYTES:
        raise _too_large(name)
    known = [field for field in metadata.schema.to_arrow_schema() if field.name in _COLUMNS]
    for field in known:
        if field.type not in (_COLUMNS[field.name], pa.large_string() if _COLUMNS[field.name] == pa.string() else None):
            raise ValueError(f"its column {field.name} holds {field.type}")
    if any(not _ENCODINGS.issuperset(g.column(i).encodings) for g in groups for i in range(g.num_columns)):
        raise ValueError("it has an encoding that the format does not use")
    return [field.name for field in known]


def _unpacked_size(column: pa.Array) -> int:
    size = 8 * (len(column) - column.null_count)
    if pa.types.is_dictionary(column.type):
        return size + int(pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py())
    return size if pa.types.is_primitive(column.type) else int(column.nbytes)


def _extract(batch: pa.RecordBatch, wanted: pa.Array, kind: str) -> pa.Table:
    schema, names = SCHEMAS[kind], set(batch.schema.names)
    rows = batch.select([name for name in schema.names if name in names]).filter(wanted)
    columns = [rows[f.name].cast(f.type) if f.name in names else pa.nulls(len(rows), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _check_values(tables: Tables) -> None:
    """Raises ValueError for what would trip a reader later, when the rows are in its store."""
    streams = tables.get(STREAMS.name, SCHEMAS[STREAMS.name].empty_table())
    for kind, rows in tables.items():
        rows.validate(full=True)
        for name in (*RECORDS[kind].key, *_REQUIRED.get(kind, ())):
            _require(pc.is_valid(rows[name]), f"a row of {kind}s has no {name}")
        for name in set(rows.column_names) & set(_PATTERNS):
            _require(pc.match_substring_regex(rows[name], _PATTERNS[name]), f"a {name} is malformed")
        for name in set(rows.column_names) & {"step", "first_step", "time"}:
            most = _MAX_TIME if name == "time" else _MAX_STEP
            within = pc.and_(pc.greater_equal(rows[name], 0), pc.less_equal(rows[name], most))
            _require(within, f"a {name} is out of range")
        if kind not in (SAVES.name, FILES.name):  # a checkpoint may be older than the first step, or another run's
            _require(pc.is_in(rows["stream"], streams["stream"]), f"a row of {kind}s belongs to no stream")
    for text in streams["options"].to_pylist():
        options = json.loads(text)
        if not (isinstance(options, dict) and all(_is_texts(options.get(name)) for name in ("ignore", "baseline"))):
            raise ValueError("a stream's options are malformed")
        try:
            Criterion.checked(*map(options.get, Criterion.NAMES))
        except OptionError as error:
            raise ValueError(f"a stream's {error}".rstrip(".")) from None
    if (events := tables.get("event")) is not None:
        dropped = events.filter(pc.equal(events["kind"], Event.DROPPED.value))
        _require(pc.is_valid(dropped["value"]), "a count of dropped rows is missing")
        for row in events.filter(pc.equal(events["kind"], Event.PLATEAU.value)).to_pylist():
            if row["value"] is None or not (row["text"] or "").isdecimal():
                raise ValueError("a plateau scheduler's settings are malformed")
    for row in tables[SAVES.name].to_pylist() if SAVES.name in tables else ():
        on_disk = row["path"] and row["file"] and row["action"] != "uploaded"
        if not (on_disk or row["uri"]) or (row["path"] and not row["file"]):
            raise ValueError("a checkpoint has no place")
        if row["step"] is None and row["action"] != "loaded":
            raise ValueError("a checkpoint has no step")
        holds = json.loads(row["holds"] or "{}")
        if not (isinstance(holds, dict) and all(isinstance(step, int) for step in holds.values())):
            raise ValueError("a checkpoint's list of models is malformed")


def _require(holds: pa.ChunkedArray, complaint: str) -> None:
    if not pc.all(holds, min_count=0).as_py():
        raise ValueError(complaint)


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
