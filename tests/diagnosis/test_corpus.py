"""A quick part of the published score: faults that take special recording, their twins, and healthy look-alikes."""

from functools import partial

import pytest

from benchmarks import corpus
from tests.support import record, warnings_of

CASES = {case.name: case for case in corpus.load("torch", ("tuning",))}
FIRST_OF_RULE = {case.causes[0]: case for case in reversed(CASES.values()) if case.causes}
# Their evidence is the autograd graph, clipping or the count of backward passes, which a hand-built history assumes.
SPECIALLY_RECORDED = ["zero-gradient", "squashed-logits", "gradient-bottleneck", "over-clipped", "stale-gradient"]
HEALTHY = [case for case in CASES.values() if "healthy" in case.name][::6]  # the benchmark trains them all


def short(case):
    return case.name.rpartition("/")[2]


@pytest.mark.parametrize("case", [FIRST_OF_RULE[rule] for rule in SPECIALLY_RECORDED], ids=short)
def test_the_cause_comes_first_and_the_twin_is_silent(case):
    found = warnings_of(record(partial(case.train, 0), silent=True))
    assert found["rule"].iloc[0] in case.causes
    assert len(found) <= 4
    assert "nan" not in found["message"].iloc[0].split()
    twin = warnings_of(record(partial(CASES[f"{case.name}:twin"].train, 0)))
    assert list(twin["message"]) == []


@pytest.mark.parametrize("case", HEALTHY, ids=short)
def test_a_healthy_run_gets_no_warning_live_or_at_the_end(case):
    live = []
    run_id = record(partial(case.train, 0), on_finding=live.append)
    assert [finding.message for finding in live if finding.severity != "info"] == []
    assert list(warnings_of(run_id)["message"]) == []
