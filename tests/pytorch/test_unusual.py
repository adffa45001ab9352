"""Odd tensors, very many of them, models that change, and threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pytest
import torch
from torch import nn

from mlflow_gradhealth import autolog, history
from tests.pytorch.checks import Reference, assert_true, close_to, cross_entropy, layers_seen, loop, unchanged
from tests.support import digits, mlp, record, warnings_of


def test_empty_scalar_complex_integer_and_meta_tensors():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.empty, self.scalar = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.tensor(0.5))
            self.table = nn.Parameter(torch.arange(10), requires_grad=False)
            self.rotate, self.lazy, self.idle = nn.Linear(64, 8, dtype=torch.cfloat), nn.LazyLinear(10), nn.Identity()

        def forward(self, x):
            self.idle(x[:0]), self.idle(x.long()), self.idle(x.to("meta")), self.idle(x.sum()), self.idle(None)
            return self.lazy(self.rotate(x.cfloat()).abs()) * self.scalar + self.empty.sum() + self.table / 10

    def training(reference):
        model = Net()
        model.offloaded, model.unused = nn.Linear(2, 2, device="meta").requires_grad_(False), nn.LazyLinear(2)
        loop(reference, model)
        del model.offloaded, model.unused

    run_id, reference = unchanged(training)
    assert history(run_id)["grad_norm"].tolist() == close_to(reference.totals)
    rows = history(run_id, "parameters", steps=0).set_index("parameter")
    for name in ("scalar", "rotate.weight", "lazy.weight"):
        assert rows["grad_norm"][name] == close_to(reference.norms[0][name])
    assert rows["weight_mean"][["scalar", "table"]].tolist() == [0.5, 4.5]
    assert rows["grad_state"][["table", "unused.weight"]].tolist() == ["frozen", "none"]
    assert set(rows["weight_state"][["empty", "offloaded.weight", "unused.weight"]]) == {"unavailable"}


def test_memory_that_we_have_read_can_still_be_freed():
    def training():
        model, x = mlp(), digits()[0][:8].clone()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        output = model(x)
        output.sum().backward()
        optimizer.step()
        for tensor in (x, output, model[0].weight, model[0].weight.grad):
            assert tensor.untyped_storage().resize_(0).size() == 0

    assert len(history(record(training), "activations")) == 6


def test_a_model_with_no_values_at_all():
    def training():
        model = mlp().to("meta")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.empty(4, 64, device="meta")).sum().backward()
            optimizer.step()

    run_id = record(training)
    assert history(run_id)["grad_state"].tolist() == ["unavailable"] * 2
    assert warnings_of(run_id).empty


@pytest.mark.parametrize("size", [8, 100_000])
def test_float16_values_whose_squares_overflow(size):
    def training(reference):
        model = nn.ParameterDict({"weight": torch.full([size], 300.0, dtype=torch.float16)})
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        loss = (model["weight"].float() * 60_000).sum()
        loss.backward()
        reference.note(model, loss)
        optimizer.step()

    run_id, reference = unchanged(training)
    assert_true(run_id, reference)
    row = history(run_id, "parameters").iloc[0]
    assert [row["weight_norm"], row["grad_mean"], row["grad_std"]] == close_to([300 * size**0.5, 60_000, 0])


def many_parameters(count):
    """Half in one model, and half in modules that belong to none. Saved, loaded, and joined by one more."""
    model, apart = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count // 4))), []
    apart += [nn.Linear(2, 2) for _ in range(count // 4)]
    optimizer = torch.optim.SGD([p for module in (model, *apart) for p in module.parameters()], 0.01)
    for step in range(2):
        x = torch.ones(3, 2)
        for layer in (model, *apart):
            x = layer(x)
        x.sum().backward()
        optimizer.step()
        if not step:
            torch.save(model.state_dict(), "many.pt")
            model.load_state_dict(torch.load("many.pt"))
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def test_work_grows_in_step_with_the_number_of_parameters():
    def lines_run(count):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += 1
            return trace if "mlflow_gradhealth" in frame.f_code.co_filename else None

        def training():
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                many_parameters(count)
            finally:
                sys.settrace(before)

        record(training)
        return lines

    # Differences, since finding the model reads the whole heap, whatever the model's size.
    lines_run(8)
    small, middle, large = map(lines_run, (8, 108, 308))
    assert (large - middle) / 200 < 1.2 * (middle - small) / 100


def test_ten_thousand_parameters():
    def training():
        model = nn.ParameterList(torch.full([2], float(index)) for index in range(10_000))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.stack(list(model)).square().sum().div(2).backward()
        optimizer.step()

    rows = history(record(training), "parameters")
    assert rows["grad_norm"].tolist() == close_to([index * 2**0.5 for index in range(10_000)])


def test_a_model_that_is_thawed_grown_and_cast_part_way():
    def training(reference):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loop(reference, model, optimizer, 2)
        model[0].requires_grad_(True)
        loop(reference, model, optimizer, 2)
        optimizer.add_param_group({"params": model.append(nn.Linear(10, 10))[5].parameters()})
        loop(reference, model, optimizer, 2)
        model[2] = nn.Linear(32, 32)
        optimizer.add_param_group({"params": model[2].parameters()})
        loop(reference, model, optimizer, 2)
        model.double()
        loop(reference, model, optimizer, 2, forward=lambda x: model(x.double()))

    run_id, reference = unchanged(training, log_every_n_steps=1)
    assert_true(run_id, reference)
    assert layers_seen(run_id, step=9) == ["(input)", *"012345"]


@pytest.mark.parametrize("own_runs", [False, True])
def test_training_in_threads(own_runs):
    together = threading.Barrier(2, timeout=120)

    def training(model, offset, own_run=False):
        reference, (inputs, targets) = Reference(), digits()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = mlflow.start_run() if own_run else None
        for step in range(5):
            rows = slice(offset + 16 * step, offset + 16 * step + 16)
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs[rows]), targets[rows])
            if offset:  # this backward pass comes when the other thread has a gradient and has not stepped
                together.wait()
            loss.backward()
            reference.note(model, loss)
            together.wait()
            if not offset:
                together.wait()
            optimizer.step()
        if run:
            mlflow.end_run()
        return run and run.info.run_id, reference.close()

    def both(own_run):
        models = [type(name, (nn.Sequential,), {})(*mlp(seed)) for seed, name in enumerate(("First", "Second"))]
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(training, models, (0, 500), [own_run] * 2))

    bare = both(False)
    autolog()
    shared = None if own_runs else mlflow.start_run().info.run_id
    results = both(own_runs)
    mlflow.end_run()
    for (run_id, reference), (_, expected), name in zip(results, bare, ("First", "Second"), strict=True):
        assert reference.losses == expected.losses
        assert all(map(torch.equal, reference.weights, expected.weights))
        assert_true(run_id or shared, reference, model=name)
        assert not history(run_id or shared, "parameters")["carried_grad_norm"].fillna(0).any()
