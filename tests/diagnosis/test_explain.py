import pytest
import torch
from torch import nn

from mlflow_gradhealth import GradHealthError, explain
from tests.support import mlp


def only(target, source):
    (answer,) = explain(target, source).itertuples()
    return answer


def test_names_the_operation_where_the_gradient_dies():
    w = torch.tensor([0.3, 1.2], requires_grad=True)
    answer = only((w * 2).round().sum(), w)
    assert (answer.gradient, answer.operation) == ("zero", "round")


def test_names_the_operation_where_it_turns_non_finite():
    w = torch.zeros(2, requires_grad=True)
    answer = only(w.square().sum().sqrt(), w)
    assert (answer.gradient, answer.operation) == ("non-finite", "sqrt")


def test_names_the_max_that_makes_it_sparse():
    w = torch.arange(100.0, requires_grad=True)
    answer = only(w.max(0).values, w)
    assert (answer.gradient, answer.operation, answer.non_zero, answer.size) == ("sparse", "max", 1, 100)


def test_sparse_embedding_counts_duplicate_rows_once():
    table = nn.Embedding(100, 2, sparse=True)
    answer = only(table(torch.tensor([1, 1, 5])).sum(), table)
    assert (answer.gradient, answer.non_zero) == ("sparse", 4)
    assert answer.norm == pytest.approx(10**0.5)


def test_says_why_there_is_none():
    w, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    sources = {"unused": unused, "constant": torch.ones(2), "whole": torch.arange(2)}
    reasons = explain(w.sum(), sources).set_index("source")["reason"]
    assert "No differentiable path" in reasons["unused"]
    assert "requires_grad is False" in reasons["constant"]
    assert "int64" in reasons["whole"]
    assert "not connected to anything" in only(w.sum().detach(), w).reason


def test_leaves_gradients_and_the_graph_as_they_were():
    model, x = mlp(), torch.rand(4, 64)
    model(x).sum().backward()
    before = [parameter.grad.clone() for parameter in model.parameters()]
    hidden = model[0](x)
    hidden.retain_grad()
    loss = model[1:](hidden).sum()
    answers = explain(loss, [model, hidden])
    assert answers["norm"][0] == pytest.approx(before[0].norm().item())
    assert hidden.grad is None
    assert all(torch.equal(p.grad, old) for p, old in zip(model.parameters(), before, strict=True))
    loss.backward()
    assert all(torch.equal(p.grad, 2 * old) for p, old in zip(model.parameters(), before, strict=True))


def test_prints_whole_reasons_and_stays_short_for_a_deep_model():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))
    text = repr(explain(model[99](model[:99](torch.ones(2)).detach()).sum(), model))
    assert "198 sources (from 0.weight to 98.bias)" in text
    assert "or a new tensor." in text
    assert len(text.splitlines()) < 8


def test_wrong_use_is_named():
    w = torch.ones(2, requires_grad=True)
    loss = w.square().sum()
    with pytest.raises(GradHealthError, match="target must be"):
        explain(loss.item(), w)
    with pytest.raises(GradHealthError, match="sources must hold"):
        explain(loss, "w")
    with pytest.raises(GradHealthError, match="holds no tensor"):
        explain(loss, [])
    loss.backward()
    with pytest.raises(GradHealthError, match="before backward"):
        explain(loss, w)
