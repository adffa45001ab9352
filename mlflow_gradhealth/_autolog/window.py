"""The part of a running record that live diagnosis keeps in memory. Its size is bounded, however long the run."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .. import chunks
from ..analytics import loading
from ..analytics.training import Training
from ..records import ACTIVATIONS, EVENTS, FILES, LAYERS, PARAMETERS, SAVES, STEPS, STREAMS, WEIGHTS, Event, Record, Row

_MOST_STEPS, _HEAD, _TAIL = 6000, 500, 1500
_MOST_EVENTS = 5000
_KEPT = (STEPS, PARAMETERS, ACTIVATIONS, LAYERS, WEIGHTS, EVENTS)


class Window:
    def __init__(self) -> None:
        self.saves: list[Row] = []
        self.files: list[Row] = []
        self._streams: list[Row] = []
        self._rows: dict[str, chunks.Tables] = {}  # by stream

    def add(self, tables: chunks.Tables) -> None:
        self._streams = loading.numbered(tables[STREAMS.name].to_pylist())
        for record, rows in ((SAVES, self.saves), (FILES, self.files)):
            rows += tables[record.name].to_pylist() if record.name in tables else []
        for stream in self._streams:
            key = stream["stream"]
            own = self._rows.setdefault(key, {r.name: _slim(r, chunks.SCHEMAS[r.name].empty_table()) for r in _KEPT})
            for record in _KEPT:
                if (new := tables.get(record.name)) is not None:
                    new = _slim(record, new if len(self._streams) == 1 else new.filter(pc.equal(new["stream"], key)))
                    own[record.name] = pa.concat_tables([own[record.name], new])
            _thin(own)

    def trainings(self) -> list[Training]:
        """Those of the latest attempt."""
        return [
            Training(stream, *(_frame(self._rows[stream["stream"]][record.name]) for record in _KEPT))
            for stream in self._streams
            if stream["attempt"] == self._streams[-1]["attempt"]
        ]


def _slim(record: Record, rows: pa.Table) -> pa.Table:
    return rows.select(loading.without_histograms(record))


def _frame(rows: pa.Table) -> pd.DataFrame:
    return rows.combine_chunks().to_pandas(use_threads=False)


def _thin(own: chunks.Tables) -> None:
    crowded = len(own[PARAMETERS.name]) + len(own[ACTIVATIONS.name]) > 2 * loading.ROW_BUDGET
    if not crowded and len(own[STEPS.name]) <= _MOST_STEPS:
        return
    steps = _frame(own[STEPS.name])
    chosen = loading.telling_steps(steps, len(pc.unique(own[WEIGHTS.name]["parameter"])))
    for name in (PARAMETERS.name, ACTIVATIONS.name):
        own[name] = own[name].filter(pc.is_in(own[name]["step"], pa.array(chosen, pa.int64()))).combine_chunks()
    numbers = steps["step"].to_numpy()
    keep = np.isin(numbers, chosen)
    keep[:_HEAD] = keep[-_TAIL:] = True
    keep[np.searchsorted(numbers, np.linspace(numbers[0], numbers[-1], _TAIL))] = True
    steps["detail"] &= np.isin(numbers, chosen)
    own[STEPS.name] = pa.Table.from_pandas(steps[keep], own[STEPS.name].schema, preserve_index=False, nthreads=1)
    if len(events := own[EVENTS.name]) > _MOST_EVENTS:
        routine = pc.is_in(events["kind"], pa.array([Event.SELECTION.value, Event.ZERO_GRADIENT.value]))
        own[EVENTS.name] = events.filter(pc.or_(pc.invert(routine), pc.is_in(events["step"], pa.array(chosen))))
