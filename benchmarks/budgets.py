"""The fixed costs of recording, each in a process of its own: `python -m benchmarks.budgets [NAME…]`."""

import copy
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


def wide_logits() -> str:
    """Peak memory of a detail step with 2,048 by 50,000 bfloat16 logits, against that of the same step without us."""
    import torch

    train, _ = small_training()
    train(3)
    import mlflow_gradhealth

    before, peaks, tokens = megabytes("VmRSS"), [], torch.randint(100, (2048,))
    for recorded in (False, True):
        mlflow_gradhealth.autolog(disable=not recorded, silent=True)
        model = torch.nn.Sequential(torch.nn.Embedding(100, 4), torch.nn.Linear(4, 50_000)).bfloat16()
        torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        peaks.append(megabytes("VmHWM") - before)
    return f"wide logits: {peaks[0]:.0f} MB at the peak, and {peaks[1] / peaks[0] - 1:.1%} more with us"


def small_steps(pairs: list, steps: int) -> None:
    import torch

    for _ in range(steps):
        for model, optimizer in pairs:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x := torch.randn(32, 16)), x[:, :4].argmax(1)).backward()
            optimizer.step()


def cpu_seconds(work, **options) -> float:
    """Of all threads, in a run of its own, until every step has been made into rows."""
    import mlflow

    import mlflow_gradhealth

    mlflow_gradhealth.autolog(silent=True, **options)
    with mlflow.start_run():
        began = time.process_time()
        work()
        time.sleep(3)
        return time.process_time() - began


def small_model():
    import torch

    torch.set_num_threads(1)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))


def federated_rounds() -> str:
    import torch

    def rounds() -> None:
        for client in (copy.deepcopy(shared) for _ in range(100)):
            small_steps([(client, torch.optim.SGD(client.parameters(), 0.1))], 5)
            shared.load_state_dict(client.state_dict())

    shared = small_model()
    times = [cpu_seconds(rounds, disable=off) for _ in range(4) for off in (True, False)][2:]
    return (
        f"100 rounds of 5 steps: {sum(times[::2]) / 3:.2f} s of CPU, and {sum(times[1::2]) / sum(times[::2]):.1f}x that"
    )


def ensemble() -> str:
    import torch

    def train(count: int) -> float:
        pairs = [(model, torch.optim.Adam(model.parameters(), 0.01)) for model in (small_model() for _ in range(count))]
        return cpu_seconds(lambda: small_steps(pairs, 10), stop_on="warning")

    times = [train(count) for count in (1, *[2, 8] * 3)][1:]
    two, eight = sum(times[::2]), sum(times[1::2])
    return f"ten steps under stop_on: 2 models take {two / 3:.1f} s of CPU, and 8 take {eight / two:.1f}x that"


def uploader_process() -> str:
    """What a process of its own would spend before it has sent anything."""
    from mlflow_gradhealth.export import uploader

    assert uploader.Server("http://127.0.0.1:9").client  # nothing is asked of it
    return f"an uploader process: {time.process_time():.1f} s of CPU and {megabytes('VmRSS'):.0f} MB to start"


MEASURES = (importing, start_and_end, large_model, wide_logits, federated_rounds, ensemble, uploader_process, long_run)
BUDGETS = {measure.__name__: measure for measure in MEASURES}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(BUDGETS[sys.argv[2]](), flush=True)
    else:
        for name in sys.argv[1:] or BUDGETS:
            with tempfile.TemporaryDirectory() as folder:
                env = {"PYTHONPATH": str(Path(__file__).parents[1]), "XDG_CACHE_HOME": folder}
                env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
                env |= {"MALLOC_MMAP_THRESHOLD_": "131072"} if name in ("large_model", "wide_logits") else {}
                command = [sys.executable, "-m", __spec__.name, "--worker", name]
                subprocess.run(command, cwd=folder, env=os.environ | env, check=True)
