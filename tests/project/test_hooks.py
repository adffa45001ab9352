"""No code of ours runs inside a training without a guard, and none of it walks the heap."""

import ast
import re
import types

import pytest

from mlflow_gradhealth import TrainingStopped, errors
from mlflow_gradhealth.hooks import Hooks, register
from tests.support import ROOT, python

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "mlflow_gradhealth").rglob("*.py")}
REGISTERS = re.compile(r"register_\w*hook|add_done_callback|numpy_function|py_function|queue_callback|setattr")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("MLFLOW_GRADHEALTH_STRICT")


def test_only_the_hooks_module_registers_a_hook():
    calls = [
        (path.name, name)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and REGISTERS.fullmatch(name := getattr(node.func, "attr", None) or getattr(node.func, "id", ""))
    ]
    assert set(calls) == {("hooks.py", "setattr")}


def test_nothing_imports_gc():
    imports = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.Import)]
    assert "gc" not in {alias.name for node in imports for alias in node.names}


def fails_before(original, value):
    raise ValueError("ours")
    yield


def fails_after(original, value):
    yield
    raise ValueError("ours")


def has_another_signature(original):
    yield


@pytest.mark.parametrize("hook", [fails_before, fails_after, has_another_signature])
def test_the_call_is_made_once_whatever_the_hook_does(hook, lenient, caplog):
    calls = []
    library = types.SimpleNamespace(step=lambda value: calls.append(value) or "result")
    Hooks().wrap(library, "step", hook, "A feature")
    assert [library.step(1), library.step(2)] == ["result", "result"]
    assert calls == [1, 2]
    assert len([record for record in caplog.records if "internal error" in record.message]) == 1


@pytest.mark.parametrize("error", [ValueError("theirs"), StopIteration(), KeyboardInterrupt()])
def test_the_users_error_passes_and_the_hook_cleans_up(error):
    def step():
        raise error

    def hook(original):
        try:
            yield
        finally:
            cleaned.append(True)

    cleaned = []
    with pytest.raises(type(error)) as caught:
        Hooks().around(step, hook)()
    assert (caught.value, cleaned, errors.swallowed) == (error, [True], [])


def test_only_a_stop_that_the_user_asked_for_gets_through(lenient):
    def stop():
        raise TrainingStopped("asked for")

    assert register(lambda callback: callback(), lambda: 1 / 0) is None
    with pytest.raises(TrainingStopped):
        register(lambda callback: callback(), stop)


@pytest.mark.parametrize("order", ["gh.autolog(); import torch", "import torch; gh.autolog()"])
def test_warnings_as_errors(order):
    source = f"""
        import warnings, mlflow, mlflow_gradhealth as gh
        warnings.simplefilter("error")
        {order}
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    """
    assert "gradhealth" not in python(source).stderr
