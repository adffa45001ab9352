"""Writes rows to the store and reads them back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ..chunks import SCHEMAS, Tables
from ..records import STREAMS, Record, Row
from . import bulk
from .locks import writing
from .tables import CHUNKS, RUNS, TABLES

_BATCH = 500  # ids in one IN list


class Store:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self._insert = postgresql.insert if engine.dialect.name == "postgresql" else sqlite.insert

    def ingest(self, run_id: str, chunk: str, tables: Tables) -> None:
        """Add a chunk's rows to one run, all or none. Rows that are here already are left as they are."""
        runs = TABLES[RUNS.name]
        with writing(self.engine, run_id) as connection:
            entry = self._insert(TABLES[CHUNKS.name]).values(run_id=run_id, name=chunk).on_conflict_do_nothing()
            if not connection.execute(entry.returning(TABLES[CHUNKS.name].c.name)).all():
                return
            for name, rows in tables.items():
                bulk.load(connection, TABLES[name].name, run_id, rows)
            connection.execute(runs.update().where(runs.c.run_id == run_id).values(profile=None, verdict_key=None))

    def chunk_names(self, run_id: str) -> set[str]:
        return {row["name"] for row in self.rows(CHUNKS, [run_id])}

    def update_runs(self, runs: Sequence[Row]) -> None:
        """Set the given columns of these runs, adding runs that are new. All must give the same columns."""
        if not runs:
            return
        insert = self._insert(TABLES[RUNS.name])
        changes = {name: insert.excluded[name] for name in runs[0] if name != "run_id"}
        ordered = sorted(map(_storable, runs), key=lambda run: run["run_id"])  # or two writers could deadlock
        with writing(self.engine) as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["run_id"], set_=changes), ordered)

    def replace(self, run_id: str, rows: Mapping[Record, Sequence[Row]], **run_columns: Any) -> None:
        """Replace a run's rows of some kinds, and set columns of the run, in one transaction."""
        runs = TABLES[RUNS.name]
        with writing(self.engine, run_id) as connection:
            own = runs.update().where(runs.c.run_id == run_id)
            connection.execute(own.values(_storable(run_columns) or {"run_id": run_id}))
            for record, new in rows.items():
                table = TABLES[record.name]
                connection.execute(table.delete().where(table.c.run_id == run_id))
                if new:
                    values = [_storable({"run_id": run_id} | {c: row.get(c) for c in record.columns}) for row in new]
                    connection.execute(table.insert(), values)

    def rows(self, record: Record, run_ids: Collection[str]) -> list[Row]:
        table, ids, found = TABLES[record.name], list(run_ids), []
        with self.engine.connect() as connection:
            for start in range(0, len(ids), _BATCH):
                query = table.select().where(table.c.run_id.in_(ids[start : start + _BATCH]))
                found += [dict(row) for row in connection.execute(query.order_by(*table.primary_key)).mappings()]
        return found

    def runs_where(self, **equal: Any) -> list[Row]:
        runs = TABLES[RUNS.name]
        with self.engine.connect() as connection:
            query = runs.select().filter_by(**equal).order_by(runs.c.start_time, runs.c.run_id)
            return [dict(row) for row in connection.execute(query).mappings()]

    def run_ids(self, **equal: Any) -> list[str]:
        runs = TABLES[RUNS.name]
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.select(runs.c.run_id).filter_by(**equal)))

    def stream_keys(self, run_id: str) -> set[str]:
        return {row["stream"] for row in self.rows(STREAMS, [run_id])}

    def frame(
        self,
        record: Record,
        run_id: str,
        *,
        columns: Sequence[str] | None = None,
        stream: str | None = None,
        steps: Collection[int] | None = None,
        layers: Collection[str] | None = None,
    ) -> pd.DataFrame:
        """A run's rows of one kind, in no set order. NULL comes back as NaN."""
        table, names = TABLES[record.name], list(columns or record.columns)
        query = sa.select(*(table.c[name] for name in names)).where(table.c.run_id == run_id)
        if stream is not None:
            query = query.where(table.c.stream == stream)
        elif steps is not None:  # the key is (run, stream, step), so it finds steps only within named streams
            query = query.where(table.c.stream.in_(sorted(self.stream_keys(run_id))))
        if isinstance(steps, range) and steps.step > 0:
            query = query.where(table.c.step.between(steps.start, steps.stop - 1))
            query = query.where((table.c.step - steps.start) % steps.step == 0)
        elif steps is not None:
            query = query.where(table.c.step.in_(sa.bindparam("steps", [*map(int, steps)], literal_execute=True)))
        if layers is not None:
            query = query.where(table.c.layer.in_(list(layers)))
        schema = pa.schema([SCHEMAS[record.name].field(name) for name in names])
        with self.engine.connect() as connection:
            return bulk.fetch(connection, query, schema).to_pandas(use_threads=False)


def _storable(row: Row) -> Row:
    """NaN as NULL, so that both databases hold the same; no NUL in text, which PostgreSQL refuses."""
    return {
        name: None if value != value else value.replace("\0", "\ufffd") if isinstance(value, str) else value
        for name, value in row.items()
    }
