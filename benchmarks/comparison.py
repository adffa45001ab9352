"""Scores comparison with baselines: `python -m benchmarks.comparison`. See docs/benchmarks.md."""

from functools import partial

import click
import pandas as pd

import mlflow_gradhealth

from . import regressions, workers
from .recording import RESULTS, Archive

BASELINE_SEEDS, FIRST_SEED = (0, 1, 2), 10


def rows_of(framework: str, seeds: int, held_out: bool) -> list[dict]:
    archive, rows = Archive(RESULTS / f"regressions-{framework}"), []
    for subject in regressions.load(framework):
        subject.prepare()
        baselines = [
            archive.run_id(f"{subject.name}@{seed}", partial(subject.baseline, seed)) for seed in BASELINE_SEEDS
        ]
        for change in (change for change in subject.changes if held_out or not change.held_out):
            for seed in range(FIRST_SEED, FIRST_SEED + seeds):
                name = f"{subject.name}/{change.name}"
                run_id = archive.run_id(f"{name}@{seed}", partial(change.train, seed))
                for chosen in ([baselines[seed % len(baselines)]], baselines):
                    findings = mlflow_gradhealth.compare(run_id, chosen).findings
                    warned = findings[(findings["severity"] != "info") & findings["rule"].str.endswith("-regression")]
                    about = {"change": name, "held_out": change.held_out, "baselines": len(chosen)}
                    rows.append(about | {"wanted": sorted(change.verdict), "said": sorted(set(warned["rule"]))})
    return rows


def score(rows: pd.DataFrame) -> pd.Series:
    harmless = rows[~rows["wanted"].map(bool)]
    return pd.Series(
        {
            "comparisons": len(rows),
            "right": f"{(rows['wanted'] == rows['said']).mean():.1%}",
            "harmless": len(harmless),
            "false alarms": f"{harmless['said'].map(bool).mean():.1%}",
        }
    )


@click.command()
@click.option("--seeds", default=2)
@click.option("--held-out/--no-held-out", default=True)
@workers.options
def main(frameworks, seeds, held_out, misses, worker):
    rows = workers.gather("comparison", partial(rows_of, seeds=seeds, held_out=held_out), frameworks, worker)
    groups = {"all": rows, "tuning": rows[~rows["held_out"]], "held out": rows[rows["held_out"]]}
    groups |= {f"{count} baseline(s)": group for count, group in rows.groupby("baselines")}
    print(pd.DataFrame({name: score(group) for name, group in groups.items() if len(group)}).T.to_string())
    wrong = rows[(rows["wanted"] != rows["said"]) & (misses | ~rows["held_out"])]
    for change, group in wrong.groupby("change"):
        print(f"{change}: said {list(group['said'])}, not {group['wanted'].iloc[0]}")


if __name__ == "__main__":
    main()
