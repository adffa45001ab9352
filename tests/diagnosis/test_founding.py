"""The founding cases in PyTorch give the answers that their authors needed."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.corpus.tuning import torch_founding as cases
from mlflow_gradhealth import diagnose, explain, history
from tests.support import mlp, record, train, warnings_of


def test_a_one_step_shows_the_max_that_starves_both_convolutions():
    def one_step():
        torch.manual_seed(0)
        model = cases.ConvLSTM(pool=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        x = torch.arange(1.0, 9.0).reshape(1, 4, 2).repeat(2, 1, 1)
        F.cross_entropy(model(x), torch.tensor([1, 1])).backward()
        optimizer.step()

    (finding,) = warnings_of(record(one_step)).itertuples()
    assert finding.rule == "gradient-bottleneck"
    assert "features.0 and features.3" in finding.message
    assert "The max after it" in finding.message
    assert "of the 2,000 entries" in finding.message


def test_b_a_zero_kernel_is_stuck_only_when_applied_twice():
    (finding,) = warnings_of(record(partial(cases.case_b_zero_kernel_applied_twice, 0, True))).itertuples()
    assert (finding.rule, finding.severity) == ("init-symmetric", "critical")
    assert "0 of its 9 entries" in finding.message
    once = record(partial(cases.case_b_zero_kernel_applied_twice, 0, False))
    assert diagnose(once).empty
    assert history(once, "parameters", steps=0)["grad_zero_fraction"].tolist() == [0]


def test_c_a_slice_of_the_target_is_downstream_and_a_slice_on_the_path_is_fine():
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    c = torch.cat([a, b])
    for source in (c[:], c[0]):
        (answer,) = explain(c, source).itertuples()
        assert answer.gradient == "none"
        assert "computed from the target" in answer.reason
    assert "slice the gradient" in explain((a * b).sum(), a[0])["reason"][0]
    part = c[:3]
    assert list(explain(part.square().sum(), [part, a])["gradient"]) == ["fine", "fine"]


def test_d_the_rate_comes_first_and_the_detach_is_innocent():
    found = diagnose(record(partial(cases.case_d_pair_scorer, 0, True)))
    serious = list(found["rule"][found["severity"] != "info"])
    assert serious[0] == "lr-too-high"
    assert set(serious[1:]) == {"saturated-units", "squashed-logits"}
    assert "never called" in found["message"][found["rule"] == "disconnected"].item()


def test_d_at_a_sound_rate_the_softmax_comes_first():
    found = warnings_of(record(partial(cases.case_d_pair_scorer_at_a_sound_rate, 0, True)))
    assert found["rule"].iloc[0] == "squashed-logits"


def test_e_unit_variance_shows_in_the_activations():
    (finding,) = warnings_of(record(partial(cases.case_e_unit_variance_conv3d, 0, True))).itertuples()
    assert finding.rule == "init-too-large"
    assert "grow layer by layer" in finding.message


@pytest.mark.parametrize("slip", ["initialised again", "restored into another model"])
def test_f_a_lost_restore_links_the_checkpoint_that_was_loaded(slip, workspace):
    trained = mlp()
    train(trained, steps=60)
    torch.save(trained.state_dict(), "trained.pt")

    def resume():
        model, other = mlp(1), mlp(2)
        (model if slip == "initialised again" else other).load_state_dict(torch.load("trained.pt"))
        for layer in model[::2]:
            layer.reset_parameters()
        train(model, steps=5)

    (finding,) = warnings_of(record(resume)).itertuples()
    assert (finding.rule, finding.last_good_checkpoint) == ("weights-reset", str(workspace / "trained.pt"))


def test_f_weights_initialised_again_inside_the_loop():
    model = mlp()

    def reset(step, optimizer, x):
        for layer in model[::2] if step == 150 else ():
            layer.reset_parameters()

    found = warnings_of(record(lambda: train(model, steps=200, before=reset)))
    assert (found["rule"].iloc[0], found["step"].iloc[0]) == ("weights-reset", 150)


def test_g_a_graph_that_grows_with_each_step():
    def growing():
        model, total = nn.Linear(4, 1), torch.zeros(())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(60):
            total = 0.5 * total + model(torch.randn(8, 4)).mean()
            optimizer.zero_grad()
            total.backward(retain_graph=True)
            optimizer.step()

    found = warnings_of(record(growing))
    assert "The graph grows" in found["message"][found["rule"] == "step-slowdown"].item()


def test_h_a_gradient_computed_once():
    (finding,) = warnings_of(record(partial(cases.case_h_gradient_computed_once, 0, True))).itertuples()
    assert finding.rule == "stale-gradient"
    assert "of norm 8," in finding.message


def test_i_the_binarizer_is_named_and_explain_shows_the_estimator_working():
    (finding,) = warnings_of(record(partial(cases.case_i_hard_binarizer, 0, True))).itertuples()
    assert finding.rule == "disconnected"
    assert "cut between" in finding.message
    for straight_through, expected in ((False, "none"), (True, "fine")):
        model = nn.Sequential(nn.Linear(4, 4), cases.Binarizer(straight_through), nn.Linear(4, 4))
        loss = model(torch.randn(8, 4)).square().mean()
        assert list(explain(loss, model)["gradient"]) == [expected, expected, "fine", "fine"]
