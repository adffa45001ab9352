"""The package as a user gets it: a wheel built from the sdist, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import mlflow
import torch

from mlflow_gradhealth import demo
from tests.support import ROOT, digits, gradhealth, python

SHIPPED = ("mlflow_gradhealth", "migrations", "dashboards")


def accuracy(uri):
    (model := demo.build_model()).load_state_dict(torch.load(mlflow.artifacts.download_artifacts(uri)))
    x, y = digits()
    return (model(x).argmax(1) == y).float().mean()


def test_the_wheel_is_whole_and_runs_the_demo(workspace, monkeypatch):
    source, site = workspace / "source", workspace / "site"
    for name in SHIPPED:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source) for name in SHIPPED for path in (source / name).rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    inside = {name.removeprefix("mlflow_gradhealth/") for name in zipfile.ZipFile(wheel).namelist()}
    assert {path.as_posix().removeprefix("mlflow_gradhealth/") for path in expected} <= inside
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)

    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_TRACK", "MLFLOW_EXP"))
    }
    environment["PYTHONPATH"] = str(site)
    where = [sys.executable, "-c", "import mlflow_gradhealth as m; print(m.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(site))
    said = subprocess.check_output([sys.executable, site / "bin" / "gradhealth", "demo"], env=environment, text=True)
    assert len(re.findall(r"baseline-\d +healthy", said)) == 3
    assert re.search(r"new-schedule +critical +lr-regression +400", said)
    assert re.search(r"new-init +critical +init-regression +0", said)

    uri = re.search(r"MLFLOW_TRACKING_URI=(\S+)", said)[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    assert "The best learning rate is 0.002." in said
    good, bad = re.search(r"last good +(runs:/\S+).*?first bad +(runs:/\S+)", said, re.S).groups()
    assert [uri.rpartition("/")[2] for uri in (good, bad)] == ["step-400.pt", "step-450.pt"]
    assert accuracy(good) > 0.95
    assert accuracy(bad) < 0.5
    digest = gradhealth("report", "run", "digest", "--format", "csv").stdout
    assert [name in digest for name in ("new-schedule", "new-init", good, "baseline-1")] == [True, True, True, False]


def test_importing_loads_neither_mlflow_nor_a_framework():
    result = python("""
        import sys, mlflow_gradhealth
        print(sorted({"mlflow", "pandas"} & set(sys.modules)))
        mlflow_gradhealth.autolog()
        print(sorted({"torch", "tensorflow", "keras", "plotly"} & set(sys.modules)))
    """)
    assert result.stdout.split() == ["[]", "[]"]
