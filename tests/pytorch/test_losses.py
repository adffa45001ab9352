"""The recorded loss is that of the update, in loops with other backward passes too."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from mlflow_gradhealth import diagnose, history, log_loss
from tests.pytorch.checks import Reference, assert_true, batch, close_to, cross_entropy, said, unchanged
from tests.support import mlp, record, train, warnings_of


@pytest.mark.parametrize("way", ["inputs", "frozen", "cleared", "zeroed"])
def test_passes_for_the_gradient_of_the_input_do_not_count(way):
    def training(reference):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(7):
            x, y = batch()
            nudge = torch.zeros_like(x, requires_grad=True)
            model.requires_grad_(way != "frozen")
            for _ in range(3):
                cross_entropy(model(x + nudge), y).backward(inputs=[nudge] if way == "inputs" else None)
            model.requires_grad_(True)
            loss = cross_entropy(model(x + 0.01 * nudge.grad.sign()), y)
            model.zero_grad(set_to_none=way != "zeroed")
            loss.backward()
            reference.note(model, loss)
            optimizer.step()

    run_id, reference = unchanged(training, log_every_n_steps=3)
    assert assert_true(run_id, reference)["backward_passes"].eq(1).all()
    assert warnings_of(run_id).empty


@pytest.mark.parametrize("way", ["product", "dot", "gradient", "temperature", "copy"])
def test_gradient_caching_has_the_real_loss_or_none(way):
    def training(reference):
        model = mlp()
        model.scale = nn.Parameter(torch.ones(()), requires_grad=way == "temperature")
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(7):
            optimizer.zero_grad()
            x, y = batch()
            cached = model(x).detach().requires_grad_()
            (loss := cross_entropy(cached * model.scale, y)).backward()
            for part, grad in zip(x.chunk(2), cached.grad.chunk(2), strict=True):
                if way == "gradient":
                    model(part).backward(grad)
                elif way == "dot":
                    model(part).flatten().dot(grad.flatten()).backward()
                else:
                    (model(part) * (grad.clone() if way == "copy" else grad)).sum().backward()
            reference.note(model, None if way == "copy" else loss)
            optimizer.step()

    run_id, reference = unchanged(training, log_every_n_steps=3)
    assert assert_true(run_id, reference)["loss"].isna().all() == (way == "copy")


@pytest.mark.parametrize("logged", [False, True])
def test_a_loop_with_no_backward_call_has_no_loss_of_another_model(logged, caplog):
    def training():
        train(mlp(), steps=3)
        model = nn.Sequential(nn.Linear(64, 10))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            x, y = batch()
            losses.append((loss := cross_entropy(model(x), y)).item())
            model[0].weight.grad, model[0].bias.grad = torch.autograd.grad(loss, list(model.parameters()))
            if logged:
                log_loss(loss)
            optimizer.step()

    losses = []
    recorded = history(record(training))["loss"][3:]
    assert recorded.tolist() == losses if logged else recorded.isna().all()
    assert any("log_loss" in message for message in said(caplog)) != logged


def test_an_optimizer_of_copies_has_the_loss_of_the_originals():
    def training():
        model = mlp()
        masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
        optimizer = torch.optim.SGD(masters, 0.1)
        for _ in range(8):
            x, y = batch()
            (loss := cross_entropy(model(x), y)).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad, parameter.data = parameter.grad, None, master.data
            optimizer.step()
            losses.append(loss.item())

    losses = []
    assert history(record(training))["loss"].tolist() == losses


@pytest.mark.parametrize("one_by_one", [False, True])
def test_clipping_before_an_update_by_hand(one_by_one):
    after = Reference()

    def training(reference):
        model = mlp()
        for _ in range(7):
            x, y = batch()
            model.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            reference.note(model, loss)
            for part in model.parameters() if one_by_one else [model.parameters()]:
                nn.utils.clip_grad_norm_(part, 0.05)
            after.note(model)
            for parameter in model.parameters():
                parameter.data -= parameter.grad

    run_id, reference = unchanged(training, log_every_n_steps=3)
    steps, rows = history(run_id), history(run_id, "parameters", steps=3)
    assert steps["grad_norm"].tolist() == close_to(reference.totals)
    assert steps["clipped_grad_norm"].tolist() == close_to(after.totals[7:])
    assert rows["update_norm"].tolist() == close_to(rows["grad_norm"].tolist(), rel=1e-3)


@pytest.mark.parametrize("forgetful", [False, True])
def test_other_models_passes_neither_count_nor_hide_whether_gradients_are_cleared(forgetful):
    def training():
        slow, busy = mlp(), mlp(1)
        optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (slow, busy)]
        for _ in range(5):
            x, y = batch()
            for parameter in slow.parameters():
                if parameter.grad is not None and not forgetful:
                    parameter.grad.data.zero_()
            (loss := cross_entropy(slow(x), y)).backward()
            losses.append(loss.item())
            train(busy, optimizers[1], 1)
            optimizers[0].step()
            train(busy, optimizers[1], 20)

    losses = []
    run_id = record(training)
    assert history(run_id).query("model == 'slow'")["loss"].tolist() == losses
    assert warnings_of(run_id)[["model", "rule"]].to_numpy().tolist() == [["slow", "stale-gradient"]] * forgetful


@pytest.mark.parametrize("fresh", [False, True])
def test_short_rounds_on_the_same_weights_share_a_stream(fresh):
    def training():
        shared = mlp()
        for number in range(6):
            model = mlp(number) if fresh else copy.deepcopy(shared)
            losses.extend(train(model, torch.optim.SGD(model.parameters(), 0.1), 5))
            shared.load_state_dict(model.state_dict())

    losses = []
    run_id = record(training)
    steps = history(run_id)
    assert steps["loss"].tolist() == losses
    assert steps.groupby(["model", "optimizer"], sort=False).size().tolist() == ([5] * 6 if fresh else [5, 25])
    assert diagnose(run_id).attrs["status"] == "healthy"


@pytest.mark.parametrize("ending", ["raises", "left over", "by hand"])
def test_a_pass_that_no_update_follows_keeps_nothing_alive(ending):
    def attempt():
        model, x = mlp(), torch.randn(32, 64)
        optimizer = None if ending == "by hand" else torch.optim.SGD(model.parameters(), 0.1)
        if ending == "left over":
            train(model, optimizer, 2)
        loss = model[2:](hidden := model[:2](x)).square().mean()
        if ending == "raises":
            loss.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss.backward()
        else:
            loss.backward()
        kept = [x, hidden, *model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
        return [StorageWeakRef(tensor.untyped_storage()) for tensor in kept]

    def training():
        references = attempt()
        gc.collect()
        assert all(reference.expired() for reference in references)

    record(training)


def test_an_actor_that_starts_after_its_critic_has_its_first_loss():
    losses = []

    def training():
        actor, critic, x = torch.nn.Linear(4, 2), torch.nn.Linear(2, 1), torch.ones(8, 4)
        acts, judges = (torch.optim.SGD(model.parameters(), 0.01) for model in (actor, critic))
        for step in range(40):
            judges.zero_grad()
            critic(x[:, :2]).square().mean().backward()
            judges.step()
            if step >= 37:
                acts.zero_grad()
                (loss := -critic(actor(x)).mean()).backward()
                acts.step()
                losses.append(loss.item())

    steps = history(record(training))
    assert steps["loss"][steps["model"] == steps["model"].iloc[-1]].tolist() == pytest.approx(losses)
