"""One training beside its baselines, aligned by step and by parameter."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from .history import History
from .matching import match
from .rows import FindingRow


class Alignment:
    def __init__(self, history: History, baselines: Sequence[History], own: Sequence[FindingRow] = ()) -> None:
        """`own` are the faults that the history shows apart from any baseline."""
        self.history, self.baselines, self.own = history, baselines, own
        self.pairs = [match(history.weights, other.weights) for other in baselines]
        self.until = min(other.last_step for other in (history, *baselines))
        self.since = max(other.first_step for other in (history, *baselines))

    def theirs(self, column: str) -> list[pd.DataFrame]:
        """Each baseline's `parameter(column)`, under our names."""
        paired = zip(self.baselines, self.pairs, strict=True)
        return [self._renamed(other.parameter(column).T, pairs).T for other, pairs in paired]

    def their_initial(self, column: str) -> pd.DataFrame:
        """A column of `initial` under our names, one column for each baseline."""
        return self.renamed([other.initial[column] for other in self.baselines])

    def renamed(self, values: Sequence[pd.Series]) -> pd.DataFrame:
        """One series by parameter for each baseline, under our names."""
        return pd.concat(
            [self._renamed(v, p) for v, p in zip(values, self.pairs, strict=True)], axis=1, ignore_index=True
        )

    def ratio(self, column: str) -> pd.DataFrame:
        """By our detail step and parameter: our statistic over the baselines' geometric mean at that step."""
        ours = self.history.parameter(column).loc[self.since : self.until]
        with np.errstate(all="ignore"):
            logs = [np.log(_at(grid, ours.index)) for grid in self.theirs(column)]
            return ours / np.exp(np.mean(logs, axis=0))

    def _renamed(self, values: pd.DataFrame | pd.Series, pairs: dict[str, str]) -> pd.DataFrame | pd.Series:
        names = self.history.weights.index
        return values.reindex([pairs.get(name) for name in names]).set_axis(names)


def _at(grid: pd.DataFrame, steps: pd.Index) -> np.ndarray:
    """The rows nearest to these steps."""
    if grid.empty:
        return np.full((len(steps), grid.shape[1]), np.nan)
    return grid.reindex(steps, method="nearest").to_numpy(float)
