"""`gradhealth ui`."""

import os
import signal
import socket
import subprocess
import sys

import mlflow
import requests

from mlflow_gradhealth.views.app import remote
from tests import servers
from tests.support import gradhealth
from tests.ui import trainings


def test_it_serves_the_database_of_the_tracking_uri_and_its_local_artifacts(workspace):
    run_id, port, log = trainings.rate_jumps(), servers.free_port(), workspace / "ui.log"
    for file in workspace.glob("gradhealth.db*"):
        file.unlink()
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow_gradhealth", "ui", "--port", str(port)],
        env=servers.server_environment(workspace, MLFLOW_TRACKING_URI=mlflow.get_tracking_uri()),
        cwd=workspace / "artifacts",
        stdout=log.open("w"),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        servers.wait_for(f"{(url := f'http://127.0.0.1:{port}')}/health", process, log)
        assert url in log.read_text()
        assert "gradhealth/assets/tab.js" in requests.get(url).text
        assert "checkpoints/step=50.pt" in requests.get(f"{url}/gradhealth/api/run?run_id={run_id}").json()["html"]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_for_a_server_elsewhere_it_serves_our_pages_with_links_into_that_server(server):
    run_id, client = trainings.rate_jumps(), remote.create_app(server).test_client()
    assert f'href="{server}/#/experiments/' in client.get(f"/gradhealth/api/run?run_id={run_id}").json["html"]
    assert client.get("/gradhealth/", headers={"Host": "elsewhere.invalid"}).status_code == 403
    mlflow.delete_run(run_id)
    assert client.get(f"/gradhealth/api/run/figure?run_id={run_id}&name=timeline").status_code == 404


def test_a_taken_port_and_a_missing_database_are_named(workspace):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = gradhealth("ui", "--port", taken.getsockname()[1])
        assert result.exit_code == 2 and "Choose another with --port" in result.output
        mlflow.set_tracking_uri(f"sqlite:///{workspace}/absent.db")
        result = gradhealth("ui", "--port", taken.getsockname()[1])
    assert result.exit_code == 2 and "absent.db" in result.output and not (workspace / "absent.db").exists()
