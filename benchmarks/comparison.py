"""Scores comparison with baselines: `python -m benchmarks.comparison`. See docs/benchmarks.md.

It has two parts: single changes against given baselines, and whole experiments with none given.
"""

from functools import partial

import click
import pandas as pd

import mlflow_gradhealth

from . import experiments, regressions, workers
from .experiments import scoring, summary
from .recording import RESULTS, Archive

BASELINE_SEEDS, FIRST_SEED = (0, 1, 2), 10
PARTS = ("changes", "experiments")


def change_rows(framework: str, seeds: int, held_out: bool) -> list[dict]:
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


def show_changes(rows: pd.DataFrame, misses: bool) -> None:
    groups = {"all": rows, "tuning": rows[~rows["held_out"]], "held out": rows[rows["held_out"]]}
    groups |= {f"{count} baseline(s)": group for count, group in rows.groupby("baselines")}
    print(pd.DataFrame({name: score(group) for name, group in groups.items() if len(group)}).T.to_string())
    wrong = rows[(rows["wanted"] != rows["said"]) & (misses | ~rows["held_out"])]
    for change, group in wrong.groupby("change"):
        print(f"{change}: said {list(group['said'])}, not {group['wanted'].iloc[0]}")


@click.command()
@click.option("--only", type=click.Choice(PARTS), help="Run one part.")
@click.option(
    "--experiment",
    "names",
    multiple=True,
    type=click.Choice(list(experiments.CATALOGUE)),
    help="Run only this experiment, and no changes. May be repeated.",
)
@click.option("--seeds", default=2, help="Runs of each change.")
@click.option("--held-out/--no-held-out", default=True)
@workers.options
def main(frameworks, only, names, seeds, held_out, misses, worker):
    if names and only == "changes":
        raise click.UsageError("--experiment does not go with --only changes.")
    parts = {
        "changes": (partial(change_rows, seeds=seeds, held_out=held_out), partial(show_changes, misses=misses)),
        "experiments": (partial(scoring.rows_of, names=dict.fromkeys(names or experiments.CATALOGUE)), summary.show),
    }
    if only := "experiments" if names else only:
        parts = {only: parts[only]}

    def rows_of(framework: str) -> list[dict]:
        # Nested, so that the parts' columns stay apart and keep their types.
        return [{"part": part, "row": row} for part, (rows, _) in parts.items() for row in rows(framework)]

    gathered = workers.gather("comparison", rows_of, frameworks, worker)
    if gathered.empty:
        raise click.UsageError("None of these experiments is in this framework.")
    for part, group in gathered.groupby("part"):
        print(f"\n{part.capitalize()}")
        _, show = parts[part]
        show(pd.DataFrame(list(group["row"])))


if __name__ == "__main__":
    main()
