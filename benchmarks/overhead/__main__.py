"""Each tool has a live process. They take turns in short blocks, and all but one are suspended, threads and all."""

import os
import random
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
MODELS = {"transformer": 3, "cnn": 9, "mlp": 450, "keras-transformer": 3, "keras-cnn": 6, "keras-mlp": 200}
# Whether glibc hands freed tensors back to the system at each step differs by process, and moves a time by 15%.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Worker:
    def __init__(self, model: str, tool: str, device: str, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", model, tool, device],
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


def measure(model: str, tools: list[str], rounds: int, skip: int, device: str) -> pd.Series:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        workers, seconds = {}, dict.fromkeys(tools, 0.0)
        try:
            for tool in tools:
                workers[tool] = Worker(model, tool, device, tempfile.mkdtemp(dir=root))
            for worker in workers.values():
                worker.time(skip)
            for _ in range(rounds):
                for tool in random.sample(tools, len(tools)):
                    seconds[tool] += workers[tool].time(MODELS[model])
        finally:
            for worker in workers.values():
                worker.end()
    step = {"ms a step": 1000 * seconds["bare"] / rounds / MODELS[model]}
    return pd.Series(step | {tool: total / seconds["bare"] for tool, total in seconds.items() if tool != "bare"})


@click.command()
@click.option("--model", "models", multiple=True, default=list(MODELS), type=click.Choice(list(MODELS)))
@click.option("--tool", "tools", multiple=True, default=list(TORCH_TOOLS), type=click.Choice(list(TORCH_TOOLS)))
@click.option("--rounds", default=100, show_default=True)
@click.option("--skip", default=5, show_default=True, help="Steps before the timing starts.")
@click.option("--device", default="cpu", show_default=True, help="For PyTorch. Keras picks its own.")
def main(models, tools, rounds, skip, device):
    """The peers need `pip install wandb trainscope==1.8.1`, and run offline."""
    table = {}
    for model in models:
        known = KERAS_TOOLS if model.startswith("keras") else TORCH_TOOLS
        chosen = [tool for tool in known if tool in (*tools, "bare", "bare-again")]
        table[model] = measure(model, chosen, rounds, skip, device)
        print(f"{model} is done", file=sys.stderr)
    print(pd.DataFrame(table).reindex(["ms a step", *TORCH_TOOLS]).dropna(how="all").round(3).to_string(na_rep=""))


main()
