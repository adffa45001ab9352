"""Each tool is timed beside one bare process. The two take turns in short blocks, and the other is suspended."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pandas as pd

from .tools import KERAS_TOOLS, TORCH_TOOLS

ROOT = Path(__file__).parents[2]
# Steps in a block, which takes about a third of a second.
MODELS = {"transformer": 3, "cnn": 12, "mlp": 450, "keras-transformer": 3, "keras-cnn": 6, "keras-mlp": 200}
# Whether glibc hands freed tensors back to the system at each step differs by process, and moves a time by 15%.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Worker:
    def __init__(self, model: str, tool: str, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", model, tool],
            cwd=folder,
            env=os.environ | KEEP_MEMORY | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=open(Path(folder, "log"), "w"),  # noqa: SIM115
            text=True,
            start_new_session=True,
        )
        self._log = Path(folder, "log")

    def time(self, steps: int) -> float:
        os.killpg(self._process.pid, signal.SIGCONT)
        print(steps, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds "):
                os.killpg(self._process.pid, signal.SIGSTOP)
                return float(line.split()[1])
        raise SystemExit(f"A worker failed:\n{self._log.read_text()[-2000:]}")

    def end(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def measure(model: str, tool: str, steps: int, skip: int) -> tuple[float, float]:
    """Seconds for a bare step, and the tool's ratio to that."""
    rounds, seconds, workers = max(1, steps // MODELS[model]), [0.0, 0.0], []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        try:
            workers += (Worker(model, name, tempfile.mkdtemp(dir=root)) for name in ("bare", tool))
            for worker in workers:
                worker.time(skip)
            for _ in range(rounds):
                for at, worker in enumerate(workers):
                    seconds[at] += worker.time(MODELS[model])
        finally:
            for worker in workers:
                worker.end()
    return seconds[0] / rounds / MODELS[model], seconds[1] / seconds[0]


@click.command()
@click.option("--model", "models", multiple=True, default=list(MODELS), type=click.Choice(list(MODELS)))
@click.option("--tool", "tools", multiple=True, default=list(TORCH_TOOLS), type=click.Choice(list(TORCH_TOOLS)))
@click.option("--steps", default=1200, show_default=True, help="Steps to time. An MLP gets 20 times as many.")
@click.option("--skip", default=5, show_default=True, help="Steps before the timing starts.")
def main(models, tools, steps, skip):
    """The peers need `pip install wandb trainscope==1.8.1`, and run offline."""
    table = {model: {} for model in models}
    for model in models:
        for tool in (tool for tool in tools if tool in (KERAS_TOOLS if model.startswith("keras") else TORCH_TOOLS)):
            bare, ratio = measure(model, tool, steps * (20 if model.endswith("mlp") else 1), skip)
            table[model] |= {"ms a step": 1000 * bare, tool: ratio}
            print(f"{model}, {tool}: {ratio:.3f}", file=sys.stderr)
    print(pd.DataFrame(table).round(3).to_string(na_rep=""))


main()
