"""A record that is not whole is never healthy, and no gate passes it."""

import time
from pathlib import Path

import mlflow
import pytest

from mlflow_gradhealth import GradHealthError, chunks, compare, diagnose, history, scan
from mlflow_gradhealth.analytics.rules import RULES
from mlflow_gradhealth.tracking.server import Server
from tests.reports.support import configure, sent
from tests.store.support import make_run, training, upload
from tests.support import gradhealth

NAMES = [f"writer-{number:08d}-{number:08d}" for number in (1, 2, 3)]


def send(run_id, parts, nan_at=None):
    """Some of the three chunks of 30 steps."""
    for part in parts:
        steps = range(10 * part, 10 * part + 10)
        upload(run_id, NAMES[part], training(steps, began=1e9, nan_at=nan_at, ended=part == 2))


def partial_run(parts, tags=(), **options):
    run_id = make_run("partial", steps=0, **options)
    send(run_id, parts)
    for key, value in dict(tags).items():
        mlflow.MlflowClient().set_tag(run_id, key, value)
    return run_id


def damaged():
    run_id = partial_run([0, 1, 2])
    next(Path("artifacts").rglob(f"{NAMES[1]}.parquet")).write_bytes(b"cut")
    return run_id


def with_dropped_rows():
    run_id, rows = make_run("partial", steps=0), training(range(30), began=1e9)
    rows["event"].append({"stream": "s", "step": 0, "number": 1, "kind": "dropped", "value": 7, "text": "no room"})
    upload(run_id, "all", rows)
    return run_id


CASES = {
    "1 chunk of it cannot be read": damaged,
    "some of its chunks have not arrived": lambda: partial_run([0, 2]),
    "or were removed": lambda: partial_run([0, 1, 2], {f"{chunks.LATEST_TAG}.b": "b-00000001-00000004.parquet"}),
    "its last rows have not arrived": lambda: partial_run([0, 1]),
    "or its trainer was killed": lambda: partial_run([0, 1], ended=False),
    "none of its chunks has arrived": lambda: partial_run([], {"gradhealth.status": "healthy"}),
    "7 rows were dropped: no room": with_dropped_rows,
}


@pytest.mark.parametrize("reason", CASES)
def test_it_is_unknown_with_the_reason(reason, monkeypatch):
    make_run("baseline", age=600)
    run_id = CASES[reason]()
    for command in (["diagnose", run_id], ["compare", run_id], ["scan", "test"]):
        assert gradhealth(*command, "--fail-on", "critical").exit_code == 2
    assert reason in " ".join(gradhealth("scan", "test").stdout.split())
    assert compare(run_id).status == "unknown"
    for online in (True, False):
        monkeypatch.setattr(Server, "answers", lambda _, online=online: online)
        assert diagnose(run_id).attrs["status"] == "unknown"
        assert reason in diagnose(run_id).attrs["notes"][0]
        assert scan("test")["status"].tolist() == ["healthy", "unknown"]


def test_it_is_healthy_once_the_rest_has_come_and_no_baseline_until_then():
    run_id = partial_run([0, 2], age=600)
    later = make_run("later")
    assert (diagnose(run_id).attrs["status"], list(compare(later).baselines)) == ("unknown", [])
    send(run_id, [1])
    assert (diagnose(run_id).attrs["status"], list(compare(later).baselines)) == ("healthy", [run_id])


def test_what_is_found_in_a_part_still_counts():
    run_id = make_run("partial", steps=0)
    send(run_id, [0, 1], nan_at=15)
    assert gradhealth("diagnose", run_id, "--fail-on", "critical").exit_code == 1
    assert "not whole" in diagnose(run_id).attrs["notes"][0]


@pytest.mark.parametrize("model, status", [("Net", "healthy"), ("Probe", "unknown")])
def test_an_attempt_that_was_killed_needs_no_end_if_its_model_was_trained_again(model, status):
    run_id, rows = partial_run([0]), training(range(30), began=2e9)
    rows["stream"][0]["model"] = model
    upload(run_id, "resumed", {name: [row | {"stream": "t"} for row in given] for name, given in rows.items()})
    assert diagnose(run_id).attrs["status"] == status


def test_a_rule_that_fails_leaves_the_run_unknown(monkeypatch):
    monkeypatch.delenv("MLFLOW_GRADHEALTH_STRICT")
    monkeypatch.setitem(vars(RULES["non-finite"]), "check", lambda _: 1 / 0)
    found = diagnose(make_run("run")).attrs
    assert (found["status"], "the rule non-finite met an internal error" in found["notes"][0]) == ("unknown", True)


def test_a_run_whose_chunks_come_late_is_listed_before_and_after(store):
    def digest():
        time.sleep(1)  # files are named by the second
        assert gradhealth("report", "run", "digest").exit_code == 0
        return [(row["run_name"], row["status"]) for row in sent()[-1]]

    configure({"name": "digest", "formats": ["json"], "send_when_empty": True, "destinations": [{"folder": "out"}]})
    run_id = partial_run([], {"gradhealth.status": "critical", "gradhealth.finding": "non-finite"}, age=86400)
    result = gradhealth("sync")
    assert (result.exit_code, run_id in result.stderr, "tagged critical (non-finite)" in result.stderr) == (
        2,
        True,
        True,
    )
    assert mlflow.get_run(run_id).data.tags["gradhealth.status"] == "critical"
    with pytest.raises(GradHealthError, match="none of its chunks has arrived"):
        history(run_id)
    assert digest() == [("partial", "unknown")]
    assert digest() == []
    send(run_id, [0, 1, 2], nan_at=15)
    assert run_id not in gradhealth("report", "run", "digest", "--since", "1h", "--format", "csv").stdout
    assert digest() == [("partial", "critical")]
    assert digest() == []
