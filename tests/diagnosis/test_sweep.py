"""`sweep`: the recipes of an experiment, best first."""

import json
import random

import pytest

from mlflow_gradhealth import GradHealthError, sweep
from tests.diagnosis.experiments import Experiment
from tests.support import gradhealth

RUNS = [(1e-3, 0.8), (1e-3, 0.9), (0.01, 0.30), (0.01, 0.32), (0.1, 0.6)]


def notes(name="test", **options):
    return " ".join(sweep(name, **options).attrs["notes"])


def test_recipes_are_ranked_alike_in_any_order_with_seeds_pooled():
    tables = []
    for name in ("one", "other"):
        experiment = Experiment(name)
        for lr, loss in random.Random(name).sample(RUNS, len(RUNS)):
            experiment.add(lr=lr, name=str(loss), metrics={"val_loss": [2.0, loss]})
        experiment.add(lr=0.01, steps=10, pace=60, state="FAILED", metrics={"val_loss": [2.0]})
        tables.append(sweep(name).drop(columns=["best_run_id", "url"]))
    assert tables[0].equals(tables[1])
    table = tables[0]
    assert table[["peak_lr", "runs", "best_run_name"]].to_numpy().tolist() == [
        [0.01, 2, "0.3"],
        [0.1, 1, "0.6"],
        [0.001, 2, "0.8"],
    ]
    assert table["mean"].tolist() == pytest.approx([0.31, 0.6, 0.85])
    assert table["gap"].tolist() == pytest.approx([0, 0.29, 0.54])
    assert table["spread"][0] == pytest.approx(0.01414, abs=1e-5)
    assert table["reason"][2] == "lower learning rate (1/10 of the best's)"
    assert table.attrs["notes"] == [
        "The best recipe is SGD, peak learning rate 0.01, batch size 32, "
        "with a validation loss (val_loss) of 0.31 over 2 runs."
    ]


def test_it_says_when_the_best_is_tied_has_one_seed_or_lies_at_the_edge():
    experiment = Experiment()
    assert sweep("test").empty
    experiment.add(0.9, lr=1e-3), experiment.add(0.3)
    assert "rests on one seed" in notes()
    assert "it is the highest tried, so try a higher one" in notes()
    assert "tied" not in notes()
    experiment.add(0.36), experiment.add(0.34, lr=0.03)
    assert "It is tied with (SGD, peak learning rate 0.03, batch size 32)" in notes()
    assert "one seed" not in notes()
    assert "edge" not in notes()


def test_the_command_and_the_users_metric():
    experiment = Experiment()
    experiment.add(0.3, name="[red]<b>", metrics={"accuracy": [0.8]})
    experiment.add(0.9, lr=1e-3, metrics={"accuracy": [0.9]})
    assert "Its best run is [red]<b>" in gradhealth("sweep", "test").stdout
    rows = json.loads(gradhealth("sweep", "test", "--metric", "accuracy", "--format", "json").stdout)
    assert [(row["peak_lr"], row["mean"]) for row in rows] == [(0.001, 0.9), (0.01, 0.8)]
    with pytest.raises(GradHealthError, match="Its metrics are accuracy"):
        sweep("test", metric="val_acc")
