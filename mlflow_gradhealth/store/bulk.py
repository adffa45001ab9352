"""Moves many rows between Arrow and a table, as fast as each database allows."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import sqlalchemy as sa

_SLICE = 2_000  # rows that are Python objects, or text, at one time
_FEW = 100  # rows for which COPY does not pay


def fetch(connection: sa.Connection, query: sa.Select, schema: pa.Schema) -> pa.Table:
    fields = list(schema)
    if connection.dialect.name == "sqlite":  # which has no booleans
        fields = [field.with_type(pa.int8()) if pa.types.is_boolean(field.type) else field for field in fields]
    else:
        sa.event.listen(connection, "before_cursor_execute", _in_binary, once=True)
    cursor = connection.execute(query).cursor  # SQLAlchemy's row objects would double the time
    parts = [pa.array(rows, pa.struct(fields)) for rows in iter(lambda: cursor.fetchmany(_SLICE), [])]
    return pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, parts), pa.schema(fields)).cast(schema)


def _in_binary(_: sa.Connection, cursor: Any, *statement: Any) -> None:
    """Numbers as text take half as long again, and a server's `extra_float_digits` can round them."""
    from psycopg.pq import Format

    cursor.format = Format.BINARY


def load(connection: sa.Connection, table: str, run_id: str, rows: pa.Table) -> None:
    """A row whose key is there already is skipped."""
    try:
        if len(rows):
            _load(connection, table, run_id, rows)
    except connection.dialect.loaded_dbapi.Error as error:  # callers know only SQLAlchemy's errors
        raise sa.exc.DBAPIError(None, None, error) from error


def _load(connection: sa.Connection, table: str, run_id: str, rows: pa.Table) -> None:
    filled = {name: _storable(rows[name]) for name in rows.column_names if rows[name].null_count < len(rows)}
    rows = pa.table({"run_id": pa.repeat(run_id, len(rows)), **filled})
    columns = ", ".join(f'"{name}"' for name in rows.column_names)
    if connection.dialect.name == "sqlite":
        statement = f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({', '.join('?' * rows.num_columns)})"
        for part in _slices(rows):  # the driver's own cursor, since SQLAlchemy wants every row as a tuple in a list
            connection.connection.cursor().executemany(statement, _lazily(part))
    elif len(rows) <= _FEW:
        marks = ", ".join(["%s"] * rows.num_columns)
        values = list(zip(*(column.to_pylist() for column in rows.columns), strict=True))
        connection.exec_driver_sql(f"INSERT INTO {table} ({columns}) VALUES ({marks}) ON CONFLICT DO NOTHING", values)
    else:
        _copy_new(connection, table, columns, rows)


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """NaN as NULL, so that both databases hold the same; no NUL in text, which PostgreSQL refuses."""
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    return pc.replace_substring(column, "\0", "\ufffd") if pa.types.is_string(column.type) else column


def _slices(rows: pa.Table) -> Iterator[pa.Table]:
    return (rows.slice(start, _SLICE) for start in range(0, len(rows), _SLICE))


def _lazily(rows: pa.Table) -> Any:
    return zip(*map(_for_sqlite, rows.columns), strict=True)


def _for_sqlite(column: pa.ChunkedArray) -> list:
    # Python binds None and bool several times slower than other values. SQLite stores NaN as NULL.
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    elif pa.types.is_integer(column.type) and column.null_count:
        return list(column.to_pylist())  # as floats, large ones would be rounded
    return list(column.to_numpy().tolist())


def _copy_new(connection: sa.Connection, table: str, columns: str, rows: pa.Table) -> None:
    import psycopg

    try:
        with connection.begin_nested():
            _copy(connection, table, columns, rows)
    except psycopg.errors.UniqueViolation:  # COPY cannot skip rows, so these take the slower way
        connection.exec_driver_sql(f"CREATE TEMPORARY TABLE gradhealth_incoming (LIKE {table})")
        _copy(connection, "gradhealth_incoming", columns, rows)
        connection.exec_driver_sql(f"INSERT INTO {table} SELECT * FROM gradhealth_incoming ON CONFLICT DO NOTHING")
        connection.exec_driver_sql("DROP TABLE gradhealth_incoming")


def _copy(connection: sa.Connection, table: str, columns: str, rows: pa.Table) -> None:
    with connection.connection.cursor().copy(f"COPY {table} ({columns}) FROM STDIN (FORMAT csv)") as copy:
        for part in _slices(rows):
            text = io.BytesIO()  # Arrow quotes every string, so an empty one differs from NULL
            pyarrow.csv.write_csv(part, text, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(text.getvalue())
