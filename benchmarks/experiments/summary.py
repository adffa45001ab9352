"""Prints the experiments' scores, and every miss."""

import pandas as pd

from .labels import EITHER, HEALTHY


def show(rows: pd.DataFrame) -> None:
    groups = dict(list(rows.groupby("experiment", sort=False))) | {"all": rows}
    print(pd.DataFrame({name: _score(group) for name, group in groups.items()}).T.to_string())
    for row in rows.itertuples():
        if row.kind == "ranking" and not row.right:
            print(
                f"{row.experiment}, {row.order}: sweep put the recipe of {row.said} first (mean {row.error:.4g}), "
                f"not that of {row.wanted} (mean {row.best:.4g})"
            )
        elif row.kind == "run" and (row.wrong_blame or not row.right):
            wanted = " or ".join(row.blames) if row.wrong_blame else row.wanted
            best = "none" if pd.isna(row.best) else f"{row.best:.4g}"
            print(
                f"{row.run}, {row.order}: wanted {wanted}, said {row.said}; "
                f"ended at {row.error:.4g}, best before {best}. {row.message}".rstrip()
            )


def _score(rows: pd.DataFrame) -> pd.Series:
    runs, rankings = rows[rows["kind"] == "run"], rows[rows["kind"] == "ranking"]
    decided, harmless = runs[runs["wanted"] != EITHER], runs[runs["wanted"] == HEALTHY]
    return pd.Series(
        {
            "decided": len(decided),
            "right": f"{decided['right'].mean():.1%}",
            "harmless": len(harmless),
            "false alarms": f"{harmless['flagged'].mean():.1%}",
            "undecided": len(runs) - len(decided),
            "wrong blame": int(runs["wrong_blame"].sum()),
            "best first": f"{rankings['right'].sum():.0f} of {len(rankings)} orders" if len(rankings) else "-",
        }
    )
