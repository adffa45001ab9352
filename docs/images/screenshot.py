"""Remakes run.png from the demo. From the repository's root: `python -m docs.images.screenshot`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlflow
from playwright.sync_api import expect, sync_playwright

from tests import servers
from tests.ui.looking import CHROMIUM_FLAGS, QUIET_ASSISTANT, drawn


def main() -> None:
    expect.set_options(timeout=120_000)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        demo = [sys.executable, "-m", "mlflow_gradhealth", "demo", "--folder", name]
        subprocess.run(
            demo, env=servers.server_environment(folder, OMP_NUM_THREADS="1", GIT_PYTHON_REFRESH="quiet"), check=True
        )
        with servers.mlflow_server(folder, "--app-name", "gradhealth") as url:
            client = mlflow.MlflowClient(url)
            experiment = client.get_experiment_by_name("gradhealth-demo").experiment_id
            (run,) = client.search_runs([experiment], "run_name = 'new-schedule'")
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.add_init_script(QUIET_ASSISTANT)
            query = "workflowType=machine_learning&gradhealth=run"
            page.goto(f"{url}/#/experiments/{experiment}/runs/{run.info.run_id}?{query}")
            page.locator("#gradhealth-frame").wait_for()
            for chart in ("heatmap", "timeline"):
                drawn(page.frame_locator("#gradhealth-frame"), chart)
            page.screenshot(path=Path(__file__).with_name("run.png"))


if __name__ == "__main__":
    main()
