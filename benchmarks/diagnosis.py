"""Scores diagnosis on the corpus: `python -m benchmarks.diagnosis`. See docs/benchmarks.md."""

from functools import partial

import click
import pandas as pd

import mlflow_gradhealth

from . import corpus, peers, workers
from .recording import RESULTS, Archive


def rows_of(framework: str, parts: tuple[str, ...], seeds: int, tools: tuple[str, ...]) -> list[dict]:
    archive, rows = Archive(RESULTS / f"corpus-{framework}"), []
    for case in corpus.load(framework, parts):
        for seed in range(seeds):
            about = {"case": case.name, "part": case.part, "framework": framework, "causes": case.causes}
            findings = mlflow_gradhealth.diagnose(archive.run_id(f"{case.name}@{seed}", partial(case.train, seed)))
            rows.append(about | {"tool": "gradhealth", "rules": list(findings["rule"][findings["severity"] != "info"])})
            if framework == "torch":
                rows += [about | {"tool": tool, "rules": peers.warnings(tool, case, seed)} for tool in tools]
    return rows


def score(rows: pd.DataFrame) -> pd.Series:
    broken, healthy = rows[rows["causes"].map(bool)], rows[~rows["causes"].map(bool)]
    return pd.Series(
        {
            "broken": len(broken),
            "warned": f"{broken['rules'].map(bool).mean():.1%}",
            "cause first": f"{broken['right'].mean():.1%}" if (rows["tool"] == "gradhealth").all() else "",
            "healthy": len(healthy),
            "false alarms": f"{healthy['rules'].map(bool).mean():.1%}",
        }
    )


@click.command()
@click.option("--part", "parts", multiple=True, default=corpus.PARTS, type=click.Choice(corpus.PARTS))
@click.option("--seeds", default=3)
@click.option("--peer", "tools", multiple=True, type=click.Choice(peers.TOOLS), help="Also score this tool.")
@workers.options
def main(frameworks, parts, seeds, tools, misses, worker):
    rows = workers.gather("diagnosis", partial(rows_of, parts=parts, seeds=seeds, tools=tools), frameworks, worker)
    rows = rows[rows["rules"].notna()].copy()
    rows["right"] = [
        bool(rules) and rules[0] in causes if causes else not rules
        for rules, causes in zip(rows["rules"], rows["causes"], strict=True)
    ]
    ours = rows[rows["tool"] == "gradhealth"]
    groups = {"all": ours, **dict(list(ours.groupby("part"))), **dict(list(ours.groupby("framework")))}
    groups |= {f"{tool} on torch": rows[rows["tool"] == tool] for tool in tools}
    print(pd.DataFrame({name: score(group) for name, group in groups.items()}).T.to_string())
    wrong = ours[~ours["right"] & (misses | (ours["part"] == "tuning"))]
    for case, group in wrong.groupby("case"):
        said = sorted({rules[0] if rules else "nothing" for rules in group["rules"]})
        print(f"{case}: {len(group)} of {seeds} seeds said {', '.join(said)}, not {group['causes'].iloc[0]}")


if __name__ == "__main__":
    main()
