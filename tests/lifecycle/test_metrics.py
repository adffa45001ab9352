"""What goes to MLflow metrics: few keys and few values, with every peak."""

import json
import math

import mlflow
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from mlflow_gradhealth.tracking import metrics
from tests.faults.script import Job
from tests.faults.support import charted
from tests.store.support import tables
from tests.support import record


def _chunk(steps, *, seconds, layers=(), norms=None, prefix="gradhealth", every=None):
    stream = {"stream": prefix, "first_step": 0, "metric_prefix": prefix}
    same = {"stream": prefix, "grad_state": "finite", "grad_norm": 1.0, "lr": 0.1, "skipped": False}
    common = [same | {"step": step} for step in steps]
    rows = [
        row | {"time": 1e9 + seconds * i / len(steps), "loss": 1 / (1 + i), "loss_state": "finite"}
        for i, row in enumerate(common)
    ]
    for row in rows:
        if (norm := (norms or {}).get(row["step"])) is not None:
            row |= {"grad_norm": norm, "grad_state": "finite" if math.isfinite(norm) else "nan"}
    detail = [
        row | {"layer": name, "parameter": name, "detail": True, "std": 1.0} for row in common[::100] for name in layers
    ]
    options = json.dumps({"log_every_n_steps": every})
    return tables(stream=[stream | {"options": options}], step=rows, parameter=detail, activation=detail)


def _series(found, key):
    return {metric.step: metric.value for metric in found if metric.key == f"gradhealth/{key}"}


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=300), st.integers(0, 40))
def test_thinning_keeps_both_ends_and_hides_nothing_that_is_higher_than_what_it_keeps_nearby(values, count):
    kept = metrics.peaks(np.array(values), count).tolist()
    assert kept == sorted(set(kept))
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert len(kept) <= max(count, 1) + 2
    stretch = math.ceil(len(values) / max(count, 1))
    for place, value in enumerate(values):
        assert any(values[other] >= value for other in kept if abs(other - place) <= stretch)


def test_a_fast_loop_is_thinned_and_its_spike_and_first_nan_are_there():
    chunk = _chunk(range(50_000, 70_000), seconds=10, norms={51_234: 500.0, 63_001: math.nan, 63_002: math.nan})
    found = metrics.of_chunk(chunk, {})
    assert len(found) < 70
    assert _series(found, "grad_norm")[51_234] == 500
    assert math.isnan(_series(found, "grad_norm")[63_001])
    assert _series(found, "non_finite")[63_001] == 1


def test_a_short_fast_run_has_a_chart_wherever_a_finding_cut_its_chunks():
    for cut, fewest in ((3, 200), (250, 35)):
        assert len(_series(metrics.of_chunk(_chunk(range(cut, 600), seconds=0.1), {}), "loss")) >= fewest


def test_a_flat_stretch_of_a_thinned_series_keeps_only_its_ends():
    found = _series(metrics.of_chunk(_chunk(range(2000), seconds=2, norms={1000: math.nan}), {}), "non_finite")
    assert [found[step] for step in sorted(found)] == [0, 0, 1, 0, 0]
    assert {0, 1000, 1999} <= set(found)


def test_a_chunk_of_five_minutes_gives_a_bounded_number_of_values():
    layers = [f"block.{index}" for index in range(40)]
    found = metrics.of_chunk(_chunk(range(2000, 32_000), seconds=300, layers=layers), {})
    assert len(found) <= 560
    assert {"gradhealth/layer_grad_norm/block.0", "gradhealth/layer_grad_norm/block.39"} <= {m.key for m in found}


def test_keys_stay_bounded_when_layers_and_models_keep_changing():
    known, keys = {}, set()
    for index in range(40):
        layers = [f"grown.{index}.{number}" for number in range(5)]
        for prefix in ("gradhealth", f"gradhealth/Net.{index}-SGD"):
            chunk = _chunk(range(index * 5, index * 5 + 5), seconds=1, layers=layers, prefix=prefix)
            first = metrics.of_chunk(chunk, known)
            assert metrics.of_chunk(chunk, json.loads(json.dumps(known))) == first  # as after a crash
            keys |= {metric.key for metric in first}
    assert sum(key.startswith("gradhealth/layer_grad_norm/") for key in keys) == metrics.MAX_LAYERS
    assert sum(key.endswith("/grad_norm") for key in keys) == metrics.MAX_STREAMS
    assert len(keys) <= 112


@given(st.lists(st.text(max_size=300) | st.from_regex(r"[a./ _]{0,5}", fullmatch=True), unique=True, max_size=8))
def test_any_layer_name_gives_a_valid_key_of_its_own(names):
    keys = [metrics.safe_key(name) for name in names]
    assert len(set(keys)) == len(names)
    for key in keys:
        _validate_metric_name(f"gradhealth/{key}/layer_grad_norm/{key}")
        assert "/" not in key


def test_with_log_every_n_steps_those_steps_are_all_in_mlflow():
    run_id = record(lambda: Job().train(700), log_every_n_steps=2, include="0", silent=True)
    assert set(range(0, 700, 2)) <= set(charted(run_id))
    assert set(range(0, 700, 2)) <= set(charted(run_id, "gradhealth/layer_grad_norm/0"))
    assert all(key.startswith("gradhealth/") for key in mlflow.get_run(run_id).data.metrics)
