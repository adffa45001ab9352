"""Which findings are told and in what order, on hand-built findings and histories."""

from itertools import permutations

import pytest

from mlflow_gradhealth.analytics import order, rules
from mlflow_gradhealth.analytics.findings import CRITICAL, INFO, TOGETHER, WARNING, Evidence, Finding, Harm, Stage
from mlflow_gradhealth.records import ACTIVATIONS, INPUT, PARAMETERS, STEPS
from tests.diagnosis.histories import network, told

HEALTHY = network()
CLOCK = HEALTHY.history()


@pytest.fixture
def economies():
    """Nothing here needs a store."""


@pytest.fixture
def workspace():
    """Nor an MLflow database."""


def finding(rule, stage, step=0, *, severity=WARNING, evidence=Evidence.INFERRED, layer="fc1", **more):
    return Finding(severity, layer, step, "", "", rule=rule, stage=stage, evidence=evidence, harm=Harm.UPDATE, **more)


def assert_order(*findings):
    """They come out in this order, whichever they go in."""
    rows = [one.row(CLOCK) for one in findings]
    for shuffled in permutations(rows):
        assert [row["rule"] for row in order.ordered(shuffled)] == [one.rule for one in findings]


def kept(*findings):
    return {one.rule: one.severity for one in order.folded(findings)}


def test_the_earlier_onset_comes_first_whatever_its_stage_or_severity():
    assert_order(
        finding("symptom", Stage.SYMPTOM, 10),
        finding("optimizer", Stage.OPTIMIZER, 11 + TOGETHER),
        finding("data", Stage.DATA, 200, severity=CRITICAL, evidence=Evidence.CERTAIN),
    )


def test_those_that_begin_together_go_by_stage():
    assert_order(*(finding(stage.name, stage, 10 + TOGETHER * (stage < Stage.SYMPTOM)) for stage in Stage))


def test_within_a_stage_a_certain_fault_comes_before_an_inferred_one():
    assert_order(
        finding("earlier stage", Stage.DATA, 20, evidence=Evidence.BY_EXCLUSION),
        finding("certain", Stage.GRAPH, 15, evidence=Evidence.CERTAIN),
        finding("inferred", Stage.GRAPH, 10),
        finding("by exclusion", Stage.GRAPH, 5, evidence=Evidence.BY_EXCLUSION),
    )


def test_info_comes_last():
    assert_order(finding("warning", Stage.SYMPTOM, 200), finding("info", Stage.DATA, 0, severity=INFO))


def test_a_regression_comes_after_a_fault_that_explains_it_and_not_after_a_symptom():
    worse = finding("worse", Stage.OPTIMIZER, 0, evidence=Evidence.BY_EXCLUSION).row(CLOCK)
    for stage, first in ((Stage.GRAPH, "own"), (Stage.SYMPTOM, "worse")):
        assert order.ordered([finding("own", stage, 200).row(CLOCK)], [worse])[0]["rule"] == first


@pytest.mark.parametrize(
    ("effect", "folds"),
    [
        pytest.param(finding("effect", Stage.SYMPTOM, 100), True, id="later stage"),
        pytest.param(finding("effect", Stage.GRAPH, 100), False, id="same stage"),
        pytest.param(finding("effect", Stage.GRAPH, 100, evidence=Evidence.BY_EXCLUSION), True, id="by exclusion"),
        pytest.param(finding("effect", Stage.SYMPTOM, 100, evidence=Evidence.CERTAIN), False, id="certain"),
        pytest.param(finding("effect", Stage.SYMPTOM, 200), True, id="soon after"),
        pytest.param(finding("effect", Stage.SYMPTOM, 201), False, id="long after"),
        pytest.param(finding("effect", Stage.SYMPTOM, 100 - TOGETHER), True, id="seen a little earlier"),
        pytest.param(finding("effect", Stage.SYMPTOM, 99 - TOGETHER), False, id="before"),
        pytest.param(finding("effect", Stage.SYMPTOM, 100, layer="fc3"), False, id="out of reach"),
        pytest.param(finding("effect", Stage.SYMPTOM, 100, layers=["fc1", "fc3"]), False, id="partly out of reach"),
    ],
)
def test_what_folds_into_a_cause(effect, folds):
    cause = finding("cause", Stage.GRAPH, 100, reach=["fc1", "fc2"])
    assert kept(cause, effect).keys() == kept(effect, cause).keys() == ({"cause"} if folds else {"cause", "effect"})


@pytest.mark.parametrize(("reach", "folds"), [(None, True), ((), False)])
def test_a_cause_reaches_every_layer_unless_it_says_otherwise(reach, folds):
    found = kept(finding("cause", Stage.DATA, reach=reach), finding("effect", Stage.SYMPTOM, layer=None))
    assert ("effect" not in found) == folds


@pytest.mark.parametrize(("cause", "effect"), [(WARNING, CRITICAL), (CRITICAL, WARNING), (CRITICAL, INFO)])
def test_the_one_that_stays_takes_the_graver_severity(cause, effect):
    found = kept(finding("cause", Stage.DATA, severity=cause), finding("effect", Stage.SYMPTOM, severity=effect))
    assert found == {"cause": CRITICAL}


def test_nothing_folds_into_info():
    found = kept(finding("cause", Stage.DATA, severity=INFO), finding("effect", Stage.SYMPTOM))
    assert found == {"cause": INFO, "effect": WARNING}


def test_a_finding_that_has_folded_hides_no_other():
    chain = finding("first", Stage.DATA, 0), finding("second", Stage.OPTIMIZER, 90), finding("last", Stage.SYMPTOM, 180)
    assert kept(*chain).keys() == {"first", "last"}


def three_faults():
    """Raw pixels that kill units at once, and an unrelated cut much later."""
    run = HEALTHY.alter(ACTIVATIONS, INPUT, mean=80, std=70, max=255).alter(ACTIVATIONS, "fc1", std=60)
    return run.alter(ACTIVATIONS, "act2", dead_fraction=0.98).cut_off("fc1", since=200)


@pytest.mark.parametrize(
    ("ignore", "expected"),
    [
        ([], ["input-scale", "disconnected"]),
        (["input-scale"], ["dead-units", "disconnected"]),
        (["disconnected"], ["input-scale"]),
        (["input-scale", "dead-units"], ["disconnected"]),
    ],
)
def test_silencing_a_rule_hides_nothing_else(ignore, expected):
    assert [row["rule"] for row in told(three_faults().ignoring(*ignore))] == expected


def test_a_nan_is_told_after_its_cause_and_is_never_folded():
    run = HEALTHY.spike(150).broken(since=160)
    assert [(row["rule"], row["step"]) for row in told(run)] == [("gradient-spike", 150), ("non-finite", 160)]
    assert [one.rule for one in rules.judge(run.history(), ["gradient-spike"])] == ["non-finite"]


def test_two_models_are_ordered_on_one_clock():
    generator = network(model="generator", width=32, began=0.5).broken(since=200)
    generator = generator.alter(PARAMETERS, "fc1", at=200, grad_state="nan")
    discriminator = network(model="discriminator").alter(STEPS, since=201, input_non_finite=True).broken(since=201)
    found = [(row["model"], row["layer"], row["step"]) for row in told(discriminator, generator)]
    assert found == [("generator", "fc1", 200), ("discriminator", INPUT, 201)]


def test_the_clock_is_time_and_not_each_model_s_count_of_steps():
    early, late = network(model="early").broken(since=200), network(model="late", began=180.0).broken(since=50)
    assert [row["model"] for row in told(early, late)] == ["early", "late"]
