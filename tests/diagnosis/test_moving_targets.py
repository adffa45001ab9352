"""The loss of a policy, a critic or a GAN chases a moving target, so no rule takes its level for harm."""

import pytest

from mlflow_gradhealth.analytics import features
from mlflow_gradhealth.analytics.findings import INFO
from mlflow_gradhealth.records import ACTIVATIONS, PARAMETERS, STEPS, Event
from tests.diagnosis.histories import network, raised_at_150, told

HEALTHY = network()


@pytest.fixture
def economies():
    """Nothing here needs a store."""


@pytest.fixture
def workspace():
    """Nor an MLflow database."""


def warnings_of(*runs):
    return [row["rule"] for row in told(*runs) if row["severity"] != INFO]


def beside(**options):
    return network(model="other", **options).alter(STEPS, loss=lambda step: 0.7 + 1 / (3 + step))


@pytest.mark.parametrize("text", ["policy", "critic"])
def test_a_reinforcement_loss_that_rises_is_no_harm(text):
    run = raised_at_150(HEALTHY).alter(STEPS, since=151, loss=1.5)
    assert warnings_of(run) == ["lr-too-high"]
    assert warnings_of(run.event(Event.REINFORCEMENT, text=text)) == []


def test_a_level_loss_is_no_harm_beside_an_adversary():
    run = HEALTHY.alter(PARAMETERS, update_ratio=0.08).stuck()
    assert warnings_of(run) == ["lr-too-high"]
    assert warnings_of(run, beside(width=32)) == []


@pytest.mark.parametrize(
    "other",
    [beside(), network(model="other", width=32), beside(width=32, began=1000.0)],
    ids=["an ensemble", "two models on one loss", "a model that trains afterwards"],
)
def test_not_every_other_model_is_an_adversary(other):
    history = HEALTHY.history()
    history.others = [other.history()]
    assert features.loss_is_progress(history)


def test_a_loss_that_drifts_up_under_small_updates_is_no_harm():
    run = HEALTHY.alter(ACTIVATIONS, "act1", dead_fraction=0.8).alter(STEPS, loss=lambda step: 1 + step / 100)
    assert warnings_of(run) == []
    assert warnings_of(run.alter(PARAMETERS, update_ratio=0.02)) == ["dead-units"]


def test_a_policy_whose_output_ignores_its_input_still_struggles():
    policy = HEALTHY.event(Event.REINFORCEMENT, text="policy").stuck()
    assert not features.struggling(policy.history())
    assert features.struggling(policy.alter(ACTIVATIONS, "fc3", unit_range=0).history())


def test_a_loss_that_leaps_once_and_stays_up_is_harm():
    set_back = network().spike(150).alter(STEPS, since=151, loss=1.5)
    assert [(row["rule"], row["severity"]) for row in told(set_back)] == [("gradient-spike", "warning")]
