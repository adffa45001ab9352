"""Every recorded number against a slow, obvious reference."""

import json
import math

import mlflow
import pytest
import torch
from torch import nn

from mlflow_gradhealth import history
from mlflow_gradhealth.frameworks.pytorch import internals
from tests.pytorch.checks import assert_true, batch, close_to, cross_entropy, loop, norm, unchanged
from tests.support import mlp, record, train


def histogram(values):
    counts = [0] * 34
    for value in values.flatten().tolist():
        if value:
            counts[min(max(math.floor(2 * (math.log10(abs(value)) + 12)) + 1, 0), 33)] += 1
    return counts


def summary(values, prefix=""):
    values = values.double()
    found = {"mean": values.mean(), "std": values.std(correction=0), "max": values.abs().max()}
    return {prefix + name: float(value) for name, value in found.items()}


def share(mask):
    return float(mask.double().mean())


def test_every_statistic_equals_the_one_computed_by_hand():
    parameters, activations = {}, {}

    def training(reference):
        model = nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 10))
        with torch.no_grad():
            model[0].bias[:5] = -9
            model[2].weight *= 15
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(3):
            x, y = batch()
            outputs = [x]
            for layer in model:
                outputs.append(layer(outputs[-1]))
                outputs[-1].retain_grad()
            loss = cross_entropy(outputs[-1], y)
            optimizer.zero_grad()
            loss.backward()
            reference.note(model, loss)
            before = {name: (p.detach().clone(), p.grad.clone()) for name, p in model.named_parameters()}
            optimizer.step()
            parameters.update({(step, n): (*before[n], p.detach().clone()) for n, p in model.named_parameters()})
            activations.update({(step, str(i)): (out.detach(), out.grad) for i, out in enumerate(outputs[1:])})
            activations[step, "(input)"] = (x, None)

    run_id, reference = unchanged(training)
    steps = assert_true(run_id, reference)
    assert steps["lr"].tolist() == [0.01] * 3
    assert steps["backward_passes"].tolist() == [1] * 3
    assert steps["clipped_grad_norm"].isna().all()

    rows = history(run_id, "parameters").to_dict("records")
    assert len(rows) == len(parameters)
    for row in rows:
        weight, grad, after = parameters[row["step"], row["parameter"]]
        expected = summary(grad, "grad_") | summary(weight, "weight_")
        expected |= {
            "grad_zero_fraction": share(grad == 0),
            "grad_zero_units": share((grad.reshape(len(grad), -1) == 0).all(1)),
            "grad_non_finite": 0,
            "weight_norm": norm(weight),
            "update_norm": norm(after - weight),
            "update_ratio": norm(after - weight) / norm(weight),
            "stalled_fraction": share((after == weight)[grad != 0]),
        }
        assert {name: row[name] for name in expected} == close_to(expected)
        assert json.loads(row["grad_histogram"]) == histogram(grad)
        assert json.loads(row["weight_histogram"]) == histogram(weight)
        assert row["layer"] == row["parameter"].partition(".")[0]

    rows = history(run_id, "activations").to_dict("records")
    assert [row["layer"] for row in rows] == ["(input)", *"01234"] * 3
    for row in rows:
        output, grad = activations[row["step"], row["layer"]]
        expected = summary(output) | {"zero_fraction": share(output == 0), "units": output.shape[1], "samples": 16}
        expected["unit_range"] = float((output.amax(0) - output.amin(0)).mean())
        if grad is not None:
            expected["grad_norm"] = norm(grad)
        if row["layer"] == "1":
            so_far = torch.cat([activations[step, "1"][0] for step in range(row["step"] + 1)])
            expected["dead_fraction"] = share((so_far == 0).all(0))
            assert expected["dead_fraction"] >= 5 / 24
        if row["layer"] == "3":
            expected["saturated_fraction"] = share(1 - output**2 < 0.02)
        assert {name: row[name] for name in expected} == close_to(expected)
        assert json.loads(row["histogram"]) == histogram(output)


class Rounds(nn.Module):
    def forward(self, x):
        x.data.round_()  # as binary networks do, unseen by autograd
        return x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layers_that_hand_on_the_same_large_tensor_each_get_its_true_numbers(layout):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Identity(), nn.ReLU(inplace=True), nn.Dropout(0), Rounds()
    model, outputs = nn.Sequential(*layers).to(memory_format=layout), []
    for layer in layers:
        layer.register_forward_hook(lambda module, args, output: outputs.append(output.detach().double()))

    def training():
        model(torch.randn(4, 3, 32, 32)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()

    rows = history(record(training), "activations").set_index("layer")
    for name, output in zip("01234", outputs, strict=True):
        spans = output.amax((0, 2, 3)) - output.amin((0, 2, 3))
        expected = [output.std(correction=0), (output == 0).double().mean(), spans.mean()]
        assert rows.loc[name, ["std", "zero_fraction", "unit_range"]].tolist() == close_to(list(map(float, expected)))


def test_a_pytorch_that_lacks_a_private_part_trains_on_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(internals, "missing", [])
    assert internals._find("_C._gone") is None
    run_id = record(lambda: train(mlp(), steps=3))
    assert [entry.message for entry in caplog.records if entry.name == "mlflow_gradhealth"] == [
        f"gradhealth: PyTorch training is not recorded: version {torch.__version__} has no torch._C._gone."
    ]
    assert not mlflow.get_run(run_id).data.metrics


def test_a_large_tensor_has_exact_norms_and_a_close_update():
    changes = []

    def training(reference):
        model = nn.Sequential(nn.Linear(64, 3000), nn.GELU(), nn.Linear(3000, 10))
        before = model[0].weight.detach().clone()
        loop(reference, model, steps=1)
        changes.append(norm(model[0].weight - before))

    run_id, reference = unchanged(training)
    assert_true(run_id, reference)
    assert history(run_id, "parameters")["update_norm"][0] == close_to(changes[0], rel=0.02)


def test_the_steps_before_a_failure_have_their_norms():
    def training(reference):
        model = mlp()
        loop(reference, model, steps=64, forward=lambda x: model(x * math.nan if len(reference.norms) == 61 else x))

    run_id, reference = unchanged(training, log_every_n_steps=1000)
    steps = assert_true(run_id, reference)
    assert steps["grad_state"].tolist()[60:] == ["finite", "nan", "nan", "nan"]
    assert steps.loc[61, ["input_non_finite", "output_non_finite"]].tolist() == [True, True]
    rows = history(run_id, "parameters", layers="2")
    assert set(rows["step"]) >= set(range(30, 62))
    assert rows[rows["step"] == 61]["weight_state"].tolist() == ["finite"] * 2


def test_none_zero_tiny_and_infinite_gradients_differ():
    def training():
        named = nn.ParameterDict({name: torch.ones(3) for name in ("none", "zero", "tiny", "huge", "inf")})
        optimizer = torch.optim.SGD(named.parameters(), 0.0)
        factors = {"zero": 0.0, "tiny": 1e-30, "huge": 1e30, "inf": math.inf}
        sum((named[name] * factor).sum() for name, factor in factors.items()).backward()
        optimizer.step()

    rows = history(record(training), "parameters").set_index("parameter")
    assert rows["grad_state"].to_dict() == {
        "none": "none",
        "zero": "zero",
        "tiny": "finite",
        "huge": "finite",
        "inf": "inf",
    }
    assert rows["grad_norm"][["tiny", "huge"]].tolist() == pytest.approx(
        [3**0.5 * 1e-30, 3**0.5 * 1e30], rel=1e-5, abs=0
    )
    assert rows["grad_non_finite"]["inf"] == 3


def test_dropout_keeps_its_mask_and_the_gradient_is_the_real_steps():
    """Founding case K."""
    dropped = []

    def training(reference):
        policy = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.5), nn.Linear(32, 10))
        policy[1].register_forward_hook(lambda module, inputs, output: dropped.append(share(output == 0)))
        optimizer = torch.optim.SGD(policy.parameters(), 0.1)
        for _ in range(8):
            x, y = batch()
            choice = torch.distributions.Categorical(logits=policy(x))
            action = choice.sample()
            loss = -(choice.log_prob(action) * ((action == y).float() - 0.1)).mean()
            optimizer.zero_grad()
            loss.backward()
            reference.note(policy, loss)
            optimizer.step()

    run_id, reference = unchanged(training, log_every_n_steps=1)
    assert_true(run_id, reference)
    assert len(dropped) == 16  # no extra forward pass
    assert history(run_id, "activations", layers="1")["zero_fraction"].tolist() == close_to(dropped[8:])
