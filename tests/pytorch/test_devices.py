"""Whole trainings take one path on every device."""

import copy
import math
import threading

import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_

from benchmarks import accelerator
from mlflow_gradhealth import checkpoints, diagnose, history
from mlflow_gradhealth.frameworks.pytorch import kernels
from tests.pytorch.checks import assert_true, batch, close_to, cross_entropy, unchanged
from tests.pytorch.devices import cuda_only, device, devices, kernels_too, needs_gpu
from tests.support import mlp, python, record, warnings_of

__all__ = ["device"]


def loop(reference, model, device, steps=8, optimizer=None, forward=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        x, y = (tensor.to(device) for tensor in batch())
        loss = cross_entropy((forward or model)(x), y)
        optimizer.zero_grad()
        loss.backward()
        reference.note(model, loss)
        optimizer.step()


@kernels_too
def test_training_keeps_its_bits_and_has_the_statistics_of_a_cpu(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def training(reference, device=device, dropout=0.1):
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 24, 3, bias=False), nn.BatchNorm2d(24), nn.Tanh()]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(864, 40), nn.Linear(40, 10))
        loop(reference, model.to(device), device, 40, torch.optim.SGD(model.parameters(), 0.01))

    assert_true(*unchanged(training))
    here = unchanged(lambda reference: training(reference, device, 0))[0]
    monkeypatch.setattr(kernels, "on_host", lambda tensor: tensor.is_cpu)
    on_cpu = unchanged(lambda reference: training(reference, "cpu", 0))[0]
    for kind in ("steps", "parameters", "activations"):
        ours, theirs = (history(run_id, kind).select_dtypes("number") for run_id in (here, on_cpu))
        apart = ["time", "step_time", "graph_size", "stalled_fraction"]
        ours, theirs = (frame.drop(columns=apart, errors="ignore") for frame in (ours, theirs))
        pd.testing.assert_frame_equal(ours, theirs, rtol=2e-3, atol=2e-5)


NAN_ON_AN_ORDINARY_STEP = """
    import torch, mlflow, mlflow_gradhealth as gh
    from torch import nn

    class Root(nn.Module):
        def forward(self, x):
            return (x + shift).sqrt()

    if (device := {device!r}) == "lazy":
        import torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
    gh.autolog(log_every_n_steps=1000, silent=True)
    torch.manual_seed(0)
    for fault in ("input", "layer", "target", "backward", "masked"):
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), Root(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)
        with mlflow.start_run(experiment_id=mlflow.create_experiment(fault)) as run:
            for step in range(9):
                x, y, now = torch.randn(32, 8), torch.randn(32, 1), fault if step == 6 else None
                x[0, 0], y[0, 0] = torch.nan if now in ("input", "masked") else 0, torch.nan if now == "target" else 0
                shift = -9.0 if now == "layer" else 1.0
                hidden = model[:4](x.to(device)) if now == "backward" else None
                out = model[4:](hidden + (hidden * 0).sqrt()) if now == "backward" else model(x.to(device))
                optimizer.zero_grad()
                (out - y.to(device))[int(now == "masked") :].square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if device == "lazy":
                    torch._lazy.mark_step()
        found = gh.diagnose(run.info.run_id).fillna("").iloc[0]
        print(fault, found.rule, found.step, found.layer, "in the loss" in found.message, sep=",")
"""


@pytest.mark.parametrize("device", ["cpu", "lazy", pytest.param("cuda", marks=needs_gpu)])
def test_a_nan_born_on_an_ordinary_step_is_placed(device, capsys):
    source = NAN_ON_AN_ORDINARY_STEP.format(device=device)
    if device == "lazy":  # it must be set up before the process's first backward pass
        said = python(source).stdout
    else:
        exec("if True:" + source, {})
        said = capsys.readouterr().out
    assert [line for line in said.splitlines() if "," in line] == [
        "input,non-finite,6,(input),False",
        "layer,non-finite,6,2,False",
        "target,non-finite,6,,True",
        "backward,non-finite,6,3,False",
        "masked,non-finite,6,5,False",
    ]


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@devices
@pytest.mark.parametrize(
    ("sharded", "fused", "clip"),
    [(False, False, False), (False, False, True), (False, True, False), (False, True, True), (True, False, True)],
)
def test_a_loss_scaler(device, sharded, fused, clip, request):
    skipped = []
    if sharded:
        request.getfixturevalue("process_group")

    def training(reference):
        model = mlp().to(device)
        scaler = (ShardedGradScaler if sharded else torch.amp.GradScaler)(device, init_scale=2.0**22)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        skipped.clear()
        for _ in range(9):
            x, y = (tensor.to(device) for tensor in batch())
            with torch.autocast(device, torch.float16):
                loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scale = scaler.get_scale()
            reference.note(model, loss, scale)
            if clip:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            skipped.append(scaler.get_scale() < scale)

    run_id, reference = unchanged(training, log_every_n_steps=2, stop_on="critical", save_on_failure=not clip)
    steps = history(run_id)
    assert steps["skipped"].tolist() == skipped
    assert skipped[0] and not skipped[-1]
    assert steps["loss"].tolist() == close_to(reference.losses)
    taken = steps[~steps["skipped"]]
    assert taken["grad_norm"].tolist() == close_to([reference.totals[step] for step in taken["step"]])
    last = history(run_id, "parameters", steps=8).set_index("parameter")["grad_norm"]
    assert math.hypot(*last) == close_to(0.05 if clip else reference.totals[8])
    logits = history(run_id, "activations", layers="4", steps=8)
    assert 0.1 < logits["grad_norm"][0] < 2**0.5 / 4  # the bound for a mean cross-entropy over 16 samples
    assert warnings_of(run_id).empty
    assert checkpoints(run_id).empty


@devices
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bfloat16(device, weights):
    def training(reference):
        model = mlp().to(device, weights)
        loop(reference, model, device, forward=torch.autocast(device, torch.bfloat16)(lambda x: model(x)))

    assert_true(*unchanged(training))


@devices
def test_data_parallel_has_the_whole_gradient_and_the_first_replicas_activations(device):
    means = []

    def in_threads(model, x):
        """What `nn.DataParallel` does, which without a GPU only calls the model."""
        replicas, outputs = [model._replicate_for_data_parallel() for _ in range(2)], {}
        for replica in replicas:
            for name, layer in model.named_children():
                replica._modules[name] = twin = layer._replicate_for_data_parallel()
                vars(twin).update({name: parameter.clone() for name, parameter in layer._parameters.items()})
        jobs = [lambda at=at: outputs.update({at: replicas[at](x.chunk(2)[at])}) for at in range(2)]
        for thread in [threading.Thread(target=job) for job in reversed(jobs)]:
            thread.start()
            thread.join()
        return torch.cat([outputs[0], outputs[1]])

    def training(reference):
        model = mlp().to(device)
        wrapped = nn.DataParallel(model, [0, 0]) if device == "cuda" else lambda x: in_threads(model, x)

        def forward(x):
            means.append((out := wrapped(x))[:8].mean().item())
            return out

        loop(reference, model, device, forward=forward)

    run_id, reference = unchanged(training, log_every_n_steps=2)
    assert_true(run_id, reference)
    assert history(run_id, "activations", layers="4")["mean"].tolist() == close_to(means[8::2])
    assert warnings_of(run_id).empty


@cuda_only
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiled(device, mode):
    def training(reference):
        torch._dynamo.reset()
        loop(reference, torch.compile(mlp().to(device), mode=mode, fullgraph=True), device)

    assert_true(*unchanged(training))


@cuda_only
def test_a_step_that_is_captured_whole_is_unharmed_and_not_called_healthy(device):
    def training(reference):
        model, (x, y) = mlp().to(device), (tensor.to(device) for tensor in batch())
        optimizer, stream = torch.optim.Adam(model.parameters(), 0.01, capturable=True), torch.cuda.Stream()

        def step():
            cross_entropy(model(x), y).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(4):
                step()
                optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(5):
            graph.replay()
        reference.note(model)

    run_id, _ = unchanged(training)
    assert (len(history(run_id)), diagnose(run_id).attrs["status"]) == (4, "unknown")


@cuda_only
def test_a_detail_step_needs_little_memory_for_wide_logits(device):
    def peak():
        model = nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 50_000)).to(device, torch.bfloat16)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randint(100, (8192,), device=device)
        torch.cuda.reset_peak_memory_stats()
        cross_entropy(model(x), x).backward()
        optimizer.step()
        peaks.append(torch.cuda.max_memory_allocated())

    peaks = []
    peak()
    record(peak)
    assert peaks[1] <= 1.05 * peaks[0]


@devices
def test_a_checkpoint_of_kept_weights_has_their_step(device):
    def training(reference):
        model = mlp().to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loop(reference, model, device, 3, optimizer)
        best = copy.deepcopy(model.state_dict())
        loop(reference, model, device, 3, optimizer)
        torch.save({name: tensor.cpu() for name, tensor in best.items()}, "best.pt")

    assert checkpoints(unchanged(training)[0])["step"].tolist() == [3]


def test_the_benchmark_of_gpu_check_runs():
    table = accelerator.measure("cpu", 4)
    assert list(table) == ["GPT-2 124M", "ResNet-50"]
    assert table.loc["time, 4 steps from step 5"].gt(0).all()
