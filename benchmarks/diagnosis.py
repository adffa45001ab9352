"""Scores diagnosis on the corpus: `python -m benchmarks.diagnosis`. See docs/benchmarks.md."""

import json
import subprocess
import sys
from functools import partial

import click
import pandas as pd

from . import corpus, peers
from .recording import RESULTS, Archive


def rows_of(framework: str, parts: tuple[str, ...], seeds: int, tools: tuple[str, ...]) -> list[dict]:
    import mlflow_gradhealth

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
@click.option("--framework", "frameworks", multiple=True, default=["torch", "tf"], type=click.Choice(["torch", "tf"]))
@click.option("--part", "parts", multiple=True, default=corpus.PARTS, type=click.Choice(corpus.PARTS))
@click.option("--seeds", default=3)
@click.option("--peer", "tools", multiple=True, type=click.Choice(peers.TOOLS), help="Also score this tool.")
@click.option("--misses", is_flag=True, help="List the wrong verdicts of the held-out part too.")
@click.option("--worker", is_flag=True, hidden=True)
def main(frameworks, parts, seeds, tools, misses, worker):
    if worker:
        (RESULTS / f"diagnosis-{frameworks[0]}.json").write_text(
            json.dumps(rows_of(frameworks[0], parts, seeds, tools))
        )
        return
    shared = [*(f"--part={part}" for part in parts), f"--seeds={seeds}", *(f"--peer={tool}" for tool in tools)]
    command = [sys.executable, "-m", __spec__.name, "--worker", *shared]
    workers = [subprocess.Popen([*command, f"--framework={name}"], stdout=subprocess.DEVNULL) for name in frameworks]
    if [process for process in workers if process.wait()]:
        raise SystemExit("A worker failed.")
    rows = pd.concat([pd.read_json(RESULTS / f"diagnosis-{name}.json") for name in frameworks], ignore_index=True)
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
