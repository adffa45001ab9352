"""The built-in reports say the right thing, on both databases."""

import json

import mlflow
import requests

from mlflow_gradhealth.store.tables import CHECKPOINTS, FINDINGS
from tests.store.support import DAY, make_run, tables
from tests.support import gradhealth


def rows(name, *columns, options=("--no-sync",)):
    result = gradhealth("report", "run", name, "--format", "json", *options)
    assert result.exit_code == 0, result.output
    return [tuple(row[column] for column in columns) for row in json.loads(result.stdout)]


def judged(store, name, status, *findings, lr=0.01, loss=1.0, day=1, experiment="a", checkpoints=()):
    store.ingest(name, "chunk", tables(stream=[{"stream": "s"}]))
    run = {"run_id": name, "run_name": name, "experiment_name": experiment, "experiment_id": str(ord(experiment))}
    run |= {"start_time": day * DAY, "end_time": day * DAY + 1, "deleted": False}
    store.update_runs([run | {"status": status, "peak_lr": lr, "final_loss": loss}])
    found = [dict(zip(("rule", "severity", "layer"), one.split(" "), strict=True)) for one in findings]
    found = [row | {"position": i, "attempt": 0, "last_good_checkpoint": "good.pt"} for i, row in enumerate(found)]
    saved = [{"position": i, "uri": f"{i}.pt", "status": state, "attempt": 0} for i, state in enumerate(checkpoints)]
    store.replace(name, {FINDINGS: found, CHECKPOINTS: saved})


def test_each_builtin(store):
    judged(store, "fine", "healthy", "gradient-spike info head", lr=0.009999999776, loss=0.2, checkpoints=["good"])
    judged(store, "short", "unknown")
    judged(store, "dead", "warning", "dead-units warning body", lr=0.019, day=9)
    shelf = ["good", "bad", "deleted", "bad"]
    judged(
        store, "hot", "critical", "lr-regression critical body", "dead-units warning body", lr=0.5, checkpoints=shelf
    )
    judged(store, "nan", "critical", "non-finite critical body", lr=None, day=5, experiment="b")
    judged(store, "slow", "warning", "gradient-spike info head", "init-regression warning ", lr=2e-5, day=2)

    digest = [("nan", "non-finite"), ("hot", "lr-regression"), ("dead", "dead-units"), ("slow", "init-regression")]
    assert rows("digest", "run_name", "rule") == digest
    assert rows("digest", "run_name", options=("--no-sync", "--since", "1970-01-05")) == [("nan",), ("dead",)]
    for experiment in ("b", "98"):
        assert rows("digest", "run_name", options=("--no-sync", "--param", f"experiment={experiment}")) == [("nan",)]
    assert rows("regressions", "run_name", "rule") == [("slow", "init-regression"), ("hot", "lr-regression")]
    assert rows("checkpoints", "run_name", "checkpoint", "rule", "last_good_checkpoint") == [
        ("hot", uri, "lr-regression", "good.pt") for uri in ("1.pt", "3.pt")
    ]
    assert rows("layers", "experiment_name", "layer", "runs", "critical", "commonest_rule") == [
        ("a", "body", 2, 1, "dead-units"),
        ("b", "body", 1, 1, "non-finite"),
    ]
    assert rows(
        "learning-rates", "lr_from", "lr_below", "runs", "healthy", "warning", "critical", "best_final_loss"
    ) == [
        (2e-5, 5e-5, 1, 0, 1, 0, 1.0),
        (0.01, 0.02, 2, 1, 1, 0, 0.2),
        (0.5, 1.0, 1, 0, 0, 1, 1.0),
        (None, None, 1, 0, 0, 1, 1.0),
    ]


def test_the_digest_syncs_first_and_its_links_lead_to_what_they_name(server, workspace):
    make_run("fine", experiment=workspace.name)
    run_id = make_run("broken", experiment=workspace.name, nan_at=15, saves=[10, 20])
    only = ("--param", f"experiment={workspace.name}")
    ((name, *links),) = rows("digest", "run_name", "url", "last_good_url", "first_bad_url", options=only)
    page = f"{server}/#/experiments/{mlflow.get_run(run_id).info.experiment_id}/runs/{run_id}"
    assert (name, links) == ("broken", [page, *(f"{page}/artifacts/checkpoints/step-{n}.pt" for n in (10, 20))])
    for link in links[1:]:
        asked = {"run_uuid": run_id, "path": link.partition("/artifacts/")[2]}
        assert requests.get(f"{server}/get-artifact", asked, timeout=60).text == "weights"
    shown = gradhealth("report", "run", "digest", *only).output
    assert "broken  critical" in shown and all(f"  {link}\n" in shown for link in links)


def test_an_empty_store_has_nothing_to_report(store):
    names = [row["name"] for row in json.loads(gradhealth("report", "list", "--format", "json").stdout)]
    assert names == ["checkpoints", "digest", "layers", "learning-rates", "regressions"]
    for name in names:
        assert "Nothing to report" in gradhealth("report", "run", name).stdout
    assert gradhealth("report", "run", "digest", "--format", "csv").stdout.startswith("run_name,status,rule,")


def test_a_mistaken_name_is_no_clean_bill_of_health():
    for arguments, cause in [
        ("digets", "Did you mean digest?"),
        ("digest --param experiment=nope", "no experiment with the name or id 'nope'"),
        ("digest --param experimnet=test", "Did you mean experiment?"),
        ("digest --param experiment", "NAME=VALUE"),
    ]:
        result = gradhealth("report", "run", *arguments.split())
        assert result.exit_code == 2 and cause in result.stderr and not result.stdout
