"""Time and peak memory of GPT-2 124M and ResNet-50 on a GPU: `python -m benchmarks.accelerator`."""

import os
import tempfile
import time
from collections.abc import Callable

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_GRADHEALTH_STRICT": "1"}

import click
import mlflow
import pandas as pd
import torch
import transformers

import mlflow_gradhealth

WARM_UP = 5


def gpt2(small: bool):
    sizes = {"n_layer": 2, "n_embd": 24, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0} if small else {}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
    batches = torch.randint(model.config.vocab_size, (64, 2, 16) if small else (64, 16, 1024))
    return model, [{"input_ids": tokens, "labels": tokens} for tokens in batches]


def resnet50(small: bool):
    sizes = {"depths": [1], "hidden_sizes": [8], "embedding_size": 8} if small else {}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    images = torch.randn((4, 2, 3, 16, 16) if small else (4, 256, 3, 224, 224))
    batches = [x.to(memory_format=torch.channels_last) for x in images]
    return model.to(memory_format=torch.channels_last), [
        {"pixel_values": x, "labels": torch.randint(1000, (len(x),))} for x in batches
    ]


def train(build: Callable, device: str, steps: int) -> tuple[float, float, float]:
    """Milliseconds a step, in all and in the second half, and the peak memory in MB."""
    torch.manual_seed(0)
    with torch.device(device):
        model, batches = build(small=device == "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    backend, times, half = torch.get_device_module(device), {}, WARM_UP + steps // 2
    getattr(backend, "reset_peak_memory_stats", bool)()
    for step in range(WARM_UP + steps + 1):
        if step in (WARM_UP, half, WARM_UP + steps):
            backend.synchronize()
            times[step] = 1000 * time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batches[step % len(batches)]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    end, peak = times[WARM_UP + steps], getattr(backend, "max_memory_allocated", lambda: float("nan"))()
    return (end - times[WARM_UP]) / steps, (end - times[half]) / (WARM_UP + steps - half), peak / 2**20


def measure(device: str, steps: int) -> pd.DataFrame:
    table = {}
    for name, build in (("GPT-2 124M", gpt2), ("ResNet-50", resnet50)):
        before = train(build, device, max(2, steps // 12))
        mlflow_gradhealth.autolog(silent=True)
        with mlflow.start_run(run_name=name):
            whole, later, peak = train(build, device, steps)
        mlflow_gradhealth.autolog(disable=True)
        after = train(build, device, max(2, steps // 12))
        bare = (before[1] + after[1]) / 2
        table[name] = {
            "bare step, ms": bare,
            "bare after over bare before": after[1] / before[1],
            f"time, {steps} steps from step {WARM_UP}": whole / bare,
            "time, the second half of them": later / bare,
            "bare peak memory, MB": before[2],
            "peak memory": peak / before[2],
        }
    return pd.DataFrame(table)


@click.command()
@click.option("--device", default="cuda", show_default=True, help="On `cpu` the models are tiny.")
@click.option("--steps", default=1200, show_default=True, type=click.IntRange(2))
def main(device, steps):
    """The goal is 1.01 times bare training."""
    if device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("PyTorch finds no CUDA device.")
    print(torch.cuda.get_device_name() if device == "cuda" else device, "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("accelerator", folder))
        print(measure(device, steps).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
