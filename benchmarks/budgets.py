"""The fixed costs of recording, each in a process of its own: `python -m benchmarks.budgets [NAME…]`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def seconds(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def small_training():
    import mlflow

    import mlflow_gradhealth

    from .overhead.worker import torch_training

    mlflow.start_run()
    bare = torch_training("mlp", "bare")
    bare(3)
    turning_on = seconds(lambda: mlflow_gradhealth.autolog())
    return torch_training("mlp", "bare"), turning_on


def importing() -> str:
    return f"import mlflow_gradhealth: {1000 * seconds(lambda: __import__('mlflow_gradhealth')):.0f} ms"


def start_and_end() -> str:
    import mlflow

    train, turning_on = small_training()
    first = seconds(lambda: train(1))
    train(9999)
    ending = seconds(mlflow.end_run)
    return f"autolog(): {turning_on:.2f} s; first step: {first:.2f} s; end of 10,000 steps: {ending:.2f} s"


def long_run() -> str:
    train, _ = small_training()
    sizes = [(train(25_000), round(megabytes("VmRSS")))[1] for _ in range(8)]
    return f"resident MB after each 25,000 of 200,000 steps: {sizes}"


def large_model() -> str:
    """Peak memory of three steps with detail, over that of three steps without us, in the same process."""
    import torch

    train, _ = small_training()
    train(3)
    import mlflow_gradhealth

    mlflow_gradhealth.autolog(disable=True)
    model = torch.nn.Sequential(*(part for _ in range(24) for part in (torch.nn.Linear(2048, 2048), torch.nn.Tanh())))
    optimizer, peaks = torch.optim.SGD(model.parameters(), 1e-3), []
    for recorded in (False, True):
        mlflow_gradhealth.autolog(disable=not recorded, silent=True)
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(torch.randn(8, 2048)).square().mean().backward()
            optimizer.step()
        peaks.append(megabytes("VmHWM"))
    size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    return f"100M parameters ({size:.0f} MB): {peaks[1] - peaks[0]:.1f} MB more at the peak"


BUDGETS = {measure.__name__: measure for measure in (importing, start_and_end, large_model, long_run)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(BUDGETS[sys.argv[2]](), flush=True)
    else:
        for name in sys.argv[1:] or BUDGETS:
            with tempfile.TemporaryDirectory() as folder:
                env = {"PYTHONPATH": str(Path(__file__).parents[1]), "XDG_CACHE_HOME": folder}
                env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
                env |= {"MALLOC_MMAP_THRESHOLD_": "131072"} if name == "large_model" else {}  # freed at once
                command = [sys.executable, "-m", __spec__.name, "--worker", name]
                subprocess.run(command, cwd=folder, env=os.environ | env, check=True)
