"""`autolog()` on a plain loop: its runs, its options, and leaving no trace."""

import copy
import gc
import io
import pickle
import weakref

import mlflow
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlflow_gradhealth
from mlflow_gradhealth import GradHealthError, autolog, history
from tests.pytorch.checks import assert_true, batch, close_to, cross_entropy, layers_seen, loop, unchanged
from tests.support import digits, mlp, train


def metric(run_id, key):
    return {point.step: point.value for point in mlflow.MlflowClient().get_metric_history(run_id, key)}


def test_a_convolutional_network_with_in_place_relu_batch_norm_and_attention():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(8, 10)  # defined first, run last
            self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
            self.mix = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.ReLU(inplace=True))
            self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def forward(self, x):
            return self.head(self.block(self.mix(self.stem(x.view(-1, 1, 8, 8)).flatten(2).mT)).mean(1))

    run_id, reference = unchanged(lambda reference: loop(reference, Net()))
    assert_true(run_id, reference)
    rows = history(run_id, "activations", steps=0).set_index("layer")
    assert rows.index[:6].tolist() == ["(input)", "stem.0", "stem.1", "stem.2", "mix.0", "mix.1"]
    assert rows.index[-1] == "head"
    assert rows["zero_fraction"]["mix.0"] == 0 < rows["zero_fraction"]["mix.1"]  # read before it was overwritten
    assert 0 < rows["grad_norm"]["mix.0"] < rows["grad_norm"]["mix.1"]
    assert rows["units"]["stem.2"] == 8


def test_copies_and_pickles_are_byte_for_byte_the_same():
    files = []

    def training(reference):
        model = loop(reference, mlp(), steps=2)
        buffer = io.BytesIO()
        torch.save(model, buffer)
        twin = copy.deepcopy(model)
        x = batch()[0]
        for other in (
            twin,
            pickle.loads(pickle.dumps(model)),
            torch.jit.trace(model, x),
            torch.fx.symbolic_trace(model),
        ):
            assert torch.equal(other(x), model(x))
        files.append((buffer.getvalue(), sorted(vars(twin[0])), [vars(p) for p in model.parameters()]))

    assert_true(*unchanged(training))
    assert files[0] == files[1]


def test_forked_loader_workers_record_nothing():
    augment = nn.Dropout(0.1)

    class Rows(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return augment(x), y

    def training(reference):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rows = Rows(*(tensor[:48] for tensor in digits()))
        for _ in range(2):  # the second epoch forks with a recording open
            for x, y in DataLoader(rows, 16, shuffle=True, num_workers=2, multiprocessing_context="fork"):
                loss = cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                reference.note(model, loss)
                optimizer.step()

    assert_true(*unchanged(training))
    assert len(mlflow.search_runs()) == 1


@pytest.mark.parametrize("steps", [1, 9])
def test_no_model_is_kept_alive(steps):
    autolog()
    with mlflow.start_run():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, steps)
        torch.save(model.state_dict(), "weights.pt")
        model.load_state_dict(torch.load("weights.pt"))
        references = [weakref.ref(item) for item in (model, model[0], model[0].weight, optimizer)]
        del model, optimizer
        gc.collect()
        assert [reference() for reference in references] == [None] * 4


def test_disable_removes_every_hook():
    import safetensors.torch
    import torch.distributed.checkpoint as dcp
    import urllib3

    owners = [torch.autograd, torch.serialization, torch.nn.utils, torch.nn.utils.clip_grad, torch.amp.GradScaler]
    owners += [torch.optim.Optimizer, nn.modules.module, torch.distributed.distributed_c10d, safetensors.torch]
    owners += [dcp.state_dict_saver, dcp.state_dict_loader, mlflow.MlflowClient, mlflow.tracking.fluent]
    owners += [torch._dynamo.eval_frame._TorchDynamoContext, nn.Module, mlflow.utils.rest_utils, urllib3.util.retry]

    def state():
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

        registries = (
            _global_optimizer_pre_hooks,
            _global_optimizer_post_hooks,
            nn.modules.module._global_forward_hooks,
        )
        functions = [
            {name: item for name, item in vars(owner).items() if callable(item) or name == "random"} for owner in owners
        ]
        return functions, [dict(found) for found in registries], nn.utils.clip_grad_value_.__closure__[0].cell_contents

    before = state()
    autolog()
    autolog()
    assert state() != before
    with mlflow.start_run() as run:
        train(mlp(), steps=3)
        autolog(disable=True)
        assert state() == before
        train(mlp(), steps=3)
    assert history(run.info.run_id)["step"].tolist() == [0, 1, 2]


def test_several_runs_and_nested_ones():
    autolog()
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with mlflow.start_run() as outer:
        outer_losses = train(model, optimizer, 3)
        with mlflow.start_run(nested=True) as inner:
            inner_losses = train(mlp(1), steps=4)
        assert history(inner.info.run_id)["loss"].tolist() == inner_losses
        outer_losses += train(model, optimizer, 2)
    with mlflow.start_run() as later:
        later_losses = train(model, optimizer, 2)
    for run, losses in ((outer, outer_losses), (later, later_losses)):
        steps = history(run.info.run_id)
        assert steps["loss"].tolist() == losses
        assert steps["step"].tolist() == list(range(len(losses)))
        assert layers_seen(run.info.run_id) == ["(input)", *"01234"]


def test_a_script_with_no_run_gets_one_and_may_start_its_own():
    autolog()
    train(mlp(), steps=2)
    ours = mlflow.active_run().info.run_id
    mlflow.log_metric("accuracy", 0.5)
    with mlflow.start_run() as own:
        train(mlp(), steps=3)
    assert mlflow.get_run(ours).data.metrics["accuracy"] == 0.5
    assert mlflow.get_run(ours).info.status == "FINISHED"
    assert (len(history(ours)), len(history(own.info.run_id))) == (2, 3)


def test_a_run_that_fails_is_readable():
    def fail(step, *_):
        assert step < 5

    autolog()
    with pytest.raises(AssertionError), mlflow.start_run() as run:
        train(mlp(), before=fail)
    assert len(history(run.info.run_id)) == 5


def test_include_exclude_and_log_activations():
    def training(reference):
        loop(reference, nn.Sequential(mlp(), nn.Linear(10, 10)))

    run_id, reference = unchanged(training, include="0", exclude=["0.[34]"])
    assert set(history(run_id, "parameters")["layer"]) == {"0.0", "0.2"}
    assert layers_seen(run_id) == ["0.0", "0.1", "0.2"]
    assert history(run_id)["grad_norm"].tolist() == close_to(reference.totals)

    run_id, reference = unchanged(training, log_activations=False)
    assert_true(run_id, reference)
    assert history(run_id, "activations").empty


@pytest.mark.parametrize("every", [1, 5])
def test_log_every_n_steps(every):
    def training(reference):
        model = mlp()
        loop(reference, model, torch.optim.SGD(model.parameters(), 0.01), steps=16)

    run_id, reference = unchanged(training, log_every_n_steps=every)
    steps, wanted = assert_true(run_id, reference), list(range(0, 16, every))
    assert steps["step"][steps["detail"]].tolist() == wanted
    assert history(run_id, "activations", layers="4")["step"].tolist() == wanted
    assert metric(run_id, "gradhealth/grad_norm") == close_to(dict(enumerate(reference.totals)))
    assert sorted(metric(run_id, "gradhealth/layer_grad_norm/4")) == wanted


def test_watch_names_a_model_that_discovery_cannot_find():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(64, 10)

        def logits(self, x):
            return nn.functional.linear(x, self.body.weight, self.body.bias)

    def training(reference):
        model = Net()
        if mlflow.active_run():
            mlflow_gradhealth.watch(model)
        gc.freeze()
        loop(reference, model, forward=model.logits)

    assert set(assert_true(*unchanged(training))["model"]) == {"Net"}
    with pytest.raises(GradHealthError, match="not str"):
        mlflow_gradhealth.watch("model")


def test_odd_layer_names_get_keys_of_their_own():
    names = ["a[0]", "a(0)", "a=b", "a//b", "a/", "层", "'; DROP TABLE x;--", "x" * 300, "x" * 301]

    def training(reference):
        model = nn.Sequential()
        for name in names:
            model.add_module(name, nn.Linear(64, 64))
        loop(reference, model, steps=2)

    run_id, reference = unchanged(training)
    assert_true(run_id, reference)
    assert layers_seen(run_id) == ["(input)", *names]
    assert sum("/layer_grad_norm/" in key for key in mlflow.get_run(run_id).data.metrics) == len(names)
